package driver

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// A Portable is a Backend that idem.Copy can read and write. Its Swap must also take a new key
// in any state, and keep all times as they are if Restamp is not set.
type Portable interface {
	Backend
	// Watermark describes the store as it is now. For track, see idem.Exporter.
	Watermark(ctx context.Context, track bool) (Watermark, error)
	// Changed returns the next keys, some thousand at a time, of the settled records that have
	// NoResult, which is the only trace of an erasure, or whose UpdatedAt is not before since.
	// The first call has an empty after, and each further one gets next, which is empty at the end.
	Changed(ctx context.Context, since time.Time, after string) (keys []ID, next string, err error)
	// Bookmark and SetBookmark are those of idem.Portable. Bookmark must work on a store that is only read.
	Bookmark(ctx context.Context, source string) (string, error)
	SetBookmark(ctx context.Context, source, text string) error
}

// A Watermark is a point in the history of a Portable.
type Watermark struct {
	// Store is idem.Mark.Store.
	Store string
	// Server differs between a database and its clone or promoted replica, which share all else.
	Server string
	// All writes that were stamped before Durable have ended, and show in every later read.
	Now, Durable time.Time
}

var _ idem.Portable = (*Store)(nil)

func (s *Store) portable(ctx context.Context) (Portable, error) {
	backend, ok := s.backend.(Portable)
	if !ok {
		return nil, fmt.Errorf("idemkv: %w: the store's backend is not a driver.Portable", errors.ErrUnsupported)
	}
	return backend, s.usable(ctx)
}

// A point is an idem.Mark.Point.
type point struct {
	Durable time.Time `json:"durable"`
	// Lead is how far the backend's clock was ahead of this machine's.
	Lead time.Duration `json:"lead"`
	// Server is that of the Watermark, and Imports the bookmark importsMark.
	Server  string `json:"server"`
	Imports string `json:"imports,omitzero"`
}

// Imported records keep their earlier times, so an export cannot tell them from those that have not changed. The
// bookmark importsMark therefore says importing from before such a write, and gets a new random text afterwards.
const (
	importsMark = "imports"
	importing   = "under way"
)

func parsePoint(text string) (p point, err error) {
	if text != "" && json.Unmarshal([]byte(text), &p) != nil {
		return p, idem.ErrForeignSpan
	}
	return p, nil
}

// Mark implements idem.Exporter.
func (s *Store) Mark(ctx context.Context, track bool) (idem.Mark, error) {
	backend, err := s.portable(ctx)
	if err != nil {
		return idem.Mark{}, err
	}
	var stats idem.Stats
	if err := backend.Gauges(ctx, &stats); err != nil {
		return idem.Mark{}, err
	}
	present, mark, err := presentPoint(ctx, backend, track)
	text, _ := json.Marshal(present) // no field can fail
	return idem.Mark{Store: mark.Store, Point: string(text), Now: mark.Now, Shared: s.remote != nil, Records: stats.Records}, err
}

func presentPoint(ctx context.Context, backend Portable, track bool) (point, Watermark, error) {
	imports, err := backend.Bookmark(ctx, importsMark)
	if err != nil {
		return point{}, Watermark{}, err
	}
	mark, err := backend.Watermark(ctx, track)
	return point{mark.Durable.UTC(), time.Until(mark.Now), mark.Server, imports}, mark, err
}

// Export implements idem.Exporter.
func (s *Store) Export(ctx context.Context, span idem.Span) iter.Seq2[idem.Page, error] {
	return func(yield func(idem.Page, error) bool) {
		backend, err := s.portable(ctx)
		if err == nil && span.Open {
			err = s.exportOpen(ctx, yield)
		} else if err == nil {
			err = s.exportSettled(ctx, backend, span, yield)
		}
		if err != nil {
			yield(idem.Page{}, err)
		}
	}
}

func (s *Store) exportOpen(ctx context.Context, yield func(idem.Page, error) bool) error {
	var pager idem.Pager
	seen := map[ID]bool{}
	// In this order, so that a record whose lease ends meanwhile is not missed by both searches.
	for _, state := range []idem.State{idem.StateInFlight, idem.StateIndeterminate} {
		for row, err := range s.backend.Search(ctx, idem.Query{State: state, WithResults: true}) {
			if err == nil {
				err = row.Err
			}
			if err = cmp.Or(s.usable(ctx), err); err != nil {
				return err
			}
			if seen[row.ID()] || !row.Live(row.Now) || row.State.Settled() {
				continue
			}
			if seen[row.ID()] = true; pager.Add(&row.Stored) && !yield(pager.Take(""), nil) {
				return nil
			}
		}
	}
	yield(pager.Take(""), nil)
	return nil
}

func (s *Store) exportSettled(ctx context.Context, backend Portable, span idem.Span, yield func(idem.Page, error) bool) error {
	since, err := startOf(ctx, backend, span.From)
	to, toErr := parsePoint(span.To)
	if err = cmp.Or(err, toErr); err != nil {
		return err
	}
	var pager idem.Pager
	for after := span.Resume; ; {
		keys, next, err := backend.Changed(ctx, since, after)
		if err != nil {
			return err
		}
		for group := range slices.Chunk(keys, s.limits.Group) {
			rows, err := s.loadAll(ctx, s.loads, group)
			if err != nil {
				return err
			}
			for _, row := range rows {
				wanted := row.Live(row.Now) && row.State.Settled() && (span.To == "" || row.UpdatedAt.Before(to.Durable))
				if wanted && pager.Add(&row.Stored) && !yield(pager.Take(""), nil) {
					return nil
				}
			}
		}
		if after = next; !yield(pager.Take(next), nil) || next == "" {
			return nil
		}
	}
}

// startOf returns the earliest time that a write after a point can bear, or zero if nothing bounds that.
func startOf(ctx context.Context, backend Portable, text string) (time.Time, error) {
	from, err := parsePoint(text)
	if text == "" || err != nil {
		return time.Time{}, err
	}
	present, _, err := presentPoint(ctx, backend, false)
	if err != nil || present.Server != from.Server || present.Imports != from.Imports || present.Imports == importing {
		return time.Time{}, err
	}
	// A clock that was set back shows in its lead over this machine's.
	return from.Durable.Add(min(present.Lead-from.Lead, 0)), nil
}

// loadAll is loadWith for many keys.
func (s *Store) loadAll(ctx context.Context, b *batcher[*Row], keys []ID) ([]*Row, error) {
	rows := make([]*Row, len(keys))
	for i, id := range keys {
		rows[i] = RowFor(id)
	}
	if err := b.doAll(ctx, rows, func(*Row) int { return 0 }); err != nil {
		return nil, err
	}
	for _, row := range rows {
		if row.Err != nil {
			return nil, row.Err
		}
	}
	return rows, nil
}

// Import implements idem.Portable.
func (s *Store) Import(ctx context.Context, records []idem.Stored, compareOnly bool) ([]idem.Match, error) {
	backend, err := s.portable(ctx)
	if err != nil {
		return nil, err
	}
	matches := make([]idem.Match, len(records))
	pending := make([]int, len(records))
	for i := range records {
		if err := records[i].CheckImport(); err != nil {
			return nil, err
		}
		pending[i] = i
	}
	// A swap that misses has lost a race, so its record is judged again.
	for misses := 0; len(pending) > 0; misses++ {
		if misses > eagerMisses {
			return nil, errHeld
		}
		held, err := s.loadHeld(ctx, records, pending)
		if err != nil {
			return nil, err
		}
		var lacking []int
		for n, i := range pending {
			if matches[i] = records[i].Match(&held[n].Stored, held[n].Now); matches[i] == idem.MatchLacking && !compareOnly {
				held[len(lacking)] = held[n]
				lacking = append(lacking, i)
			}
		}
		if len(lacking) > 0 {
			if err := s.noteImport(ctx, backend); err != nil {
				return nil, err
			}
		}
		if pending, err = s.adopt(ctx, records, lacking, held); err != nil {
			return nil, err
		}
	}
	return matches, nil
}

// noteImport looks at the mark each time, since another process that imports can have renewed it.
func (s *Store) noteImport(ctx context.Context, backend Portable) error {
	s.importing.Store(true)
	imports, err := backend.Bookmark(ctx, importsMark)
	if err != nil || imports == importing {
		return err
	}
	return backend.SetBookmark(ctx, importsMark, importing)
}

// adopt writes the records with these indexes in place of the rows held, and returns the indexes that missed.
func (s *Store) adopt(ctx context.Context, records []idem.Stored, indexes []int, held []*Row) (missed []int, err error) {
	var swaps []*Swap
	indexOf := make(map[ID]int, len(indexes))
	for n, i := range indexes {
		if _, twice := indexOf[held[n].ID()]; twice {
			missed = append(missed, i)
			continue
		}
		w := swapOf(held[n], &records[i])
		w.New.ClockLag, indexOf[w.New.ID()], swaps = 0, i, append(swaps, w)
	}
	if err := s.swaps.doAll(ctx, swaps, (*Swap).size); err != nil {
		return nil, err
	}
	for _, w := range swaps {
		if !w.Applied {
			missed = append(missed, indexOf[w.New.ID()])
		}
	}
	return missed, nil
}

// loadHeld returns the rows for the records with these indexes, as a failover would leave them.
func (s *Store) loadHeld(ctx context.Context, records []idem.Stored, indexes []int) ([]*Row, error) {
	keys := make([]ID, len(indexes))
	for n, i := range indexes {
		keys[n] = ID{records[i].Scope, records[i].Key}
	}
	rows, err := s.loadAll(ctx, s.loads, keys)
	if err == nil && slices.ContainsFunc(rows, func(row *Row) bool { return row.Unconfirmed }) {
		return s.loadAll(ctx, s.confirms, keys)
	}
	return rows, err
}

// Bookmark implements idem.Portable.
func (s *Store) Bookmark(ctx context.Context, source string) (string, error) {
	backend, err := s.portable(ctx)
	if err != nil {
		return "", err
	}
	return backend.Bookmark(ctx, source)
}

// SetBookmark implements idem.Portable.
func (s *Store) SetBookmark(ctx context.Context, source, text string) error {
	backend, err := s.portable(ctx)
	if err != nil {
		return err
	}
	// The mark can also be left from a process that was killed, or have been renewed by another that imports too.
	imports, err := backend.Bookmark(ctx, importsMark)
	if err == nil && (s.importing.Swap(false) || imports == importing) {
		err = backend.SetBookmark(ctx, importsMark, rand.Text())
	}
	if err != nil {
		return err
	}
	return backend.SetBookmark(ctx, source, text)
}
