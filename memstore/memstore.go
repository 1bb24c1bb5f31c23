// Package memstore is a store for tests. It keeps its records in memory, so it protects
// nothing across a restart or between processes.
//
// It gives the same answers as the other stores, starts no goroutine, and works under
// testing/synctest. It is also the model for writing a store on package driver.
package memstore

import (
	"context"
	"crypto/rand"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// Options configures New. The zero value has the defaults of every store.
type Options = driver.Options

// A Store keeps records in memory. It is safe for concurrent use.
type Store struct {
	*driver.Store
	backend *backend
}

// New returns an empty store.
func New(opts Options) (*Store, error) {
	return open(&table{name: rand.Text(), rows: map[driver.ID]*driver.Row{}, bookmarks: map[string]string{}}, opts)
}

// Reopen closes s and returns a store with the same records, as a restart would.
func (s *Store) Reopen(opts Options) (*Store, error) {
	_ = s.Close() // never fails
	return open(s.backend.table, opts)
}

func open(t *table, opts Options) (*Store, error) {
	if _, err := opts.Resolve(); err != nil {
		return nil, err
	}
	b := &backend{table: t, now: opts.Now, retention: opts.Retention}
	if b.now == nil {
		b.now = time.Now
	}
	t.mu.Lock()
	if t.since.IsZero() {
		t.since = b.now()
	}
	t.mu.Unlock()
	store, err := driver.New(b, opts)
	if err != nil {
		return nil, err
	}
	return &Store{store, b}, nil
}

// Compact removes the expired records, which are absent either way. The store does
// that by itself whenever it has doubled.
func (s *Store) Compact(context.Context) error {
	s.backend.mu.Lock()
	defer s.backend.mu.Unlock()
	s.backend.sweepLocked()
	return nil
}

// A table is what outlives a Reopen. A row in it is never changed, only replaced.
type table struct {
	mu    sync.Mutex // also guards the backends' fields
	rows  map[driver.ID]*driver.Row
	since time.Time // no key that was used after this has been forgotten, by the last backend

	name      string
	bookmarks map[string]string
}

// A backend implements driver.Portable.
type backend struct {
	*table
	now       func() time.Time
	retention time.Duration
	sweepAt   int
	expired   uint64
}

func (b *backend) Load(_ context.Context, rows []*driver.Row) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, row := range rows {
		if stored := b.rows[row.ID()]; stored != nil {
			*row = *stored.Clone()
		}
		row.Now = b.now()
	}
	return nil
}

func (b *backend) Swap(_ context.Context, swaps []*driver.Swap) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, w := range swaps {
		id, now, revision := w.New.ID(), b.now(), int64(0)
		if stored := b.rows[id]; stored != nil {
			revision = stored.Revision
		}
		if !w.Fits(revision, now) {
			continue
		}
		if w.Stamp(now); w.New.State == idem.StateFree {
			delete(b.rows, id)
		} else {
			b.rows[id] = w.New.Clone()
		}
	}
	if len(b.rows) >= b.sweepAt {
		b.sweepLocked()
	}
	return nil
}

func (b *backend) sweepLocked() {
	before, now := len(b.rows), b.now()
	maps.DeleteFunc(b.rows, func(_ driver.ID, row *driver.Row) bool { return !row.Live(now) })
	b.expired, b.sweepAt = b.expired+uint64(before-len(b.rows)), 2*len(b.rows)+1
}

func (b *backend) Search(_ context.Context, q idem.Query) iter.Seq2[*driver.Row, error] {
	b.mu.Lock()
	defer b.mu.Unlock()
	rows, now := slices.Collect(maps.Values(b.rows)), b.now()
	return func(yield func(*driver.Row, error) bool) {
		for _, row := range rows {
			if _, matches := q.Select(&row.Stored, now); !matches {
				continue
			}
			own := row.Clone()
			if own.Now = now; !yield(own, nil) {
				return
			}
		}
	}
}

func (b *backend) Horizon(context.Context) (idem.Horizon, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if retained := b.now().Add(-b.retention); retained.After(b.since) {
		b.since = retained
	}
	return idem.Horizon{Since: b.since}, nil
}

func (b *backend) Gauges(_ context.Context, stats *idem.Stats) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	stats.Records, stats.Expired = int64(len(b.rows)), b.expired
	now := b.now()
	for _, row := range b.rows {
		stats.CountOpen(&row.Stored, now)
	}
	return nil
}

func (b *backend) Watermark(context.Context, bool) (driver.Watermark, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := b.now()
	return driver.Watermark{Store: b.name, Now: now, Durable: now}, nil
}

func (b *backend) Changed(_ context.Context, since time.Time, _ string) (keys []driver.ID, next string, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for id, row := range b.rows {
		if row.State.Settled() && (row.NoResult || !row.UpdatedAt.Before(since)) {
			keys = append(keys, id)
		}
	}
	return keys, "", nil
}

func (b *backend) Bookmark(_ context.Context, source string) (string, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.bookmarks[source], nil
}

func (b *backend) SetBookmark(_ context.Context, source, text string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.bookmarks[source], b.since = text, b.now()
	return nil
}

// Close notes the horizon, which a longer retention after Reopen must not move back.
func (b *backend) Close() error {
	_, err := b.Horizon(context.Background())
	return err
}
