package logdb

import (
	"context"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/ctxwait"
	"github.com/idemkv/idemkv/internal/disk"
)

// A mover moves each new table from level 0 to the last level, because every table in
// level 0 slows down every flush. It replaces Pebble's automatic compactions, which rewrite
// level 0 whenever they find two tables there. Asked to compact one table at a time,
// Pebble only records the move in its manifest.
type mover struct {
	cfg  *Config
	gate flushGate
	// cached are the latest tables of entries, which are left in the page cache.
	cached      []pebble.TableInfo
	cachedBytes uint64

	mu      sync.Mutex
	tables  []pebble.TableInfo
	wake    chan struct{}
	stop    context.CancelFunc
	running sync.WaitGroup
}

func newMover(cfg *Config) *mover { return &mover{cfg: cfg, wake: make(chan struct{}, 1)} }

// flushed runs under Pebble's own lock.
func (m *mover) flushed(info pebble.FlushInfo) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.gate.count(-info.Input)
	m.tables = append(m.tables, info.Output...)
	nudge(m.wake)
}

// start must come before the first write to db.
func (m *mover) start(db *pebble.DB) {
	m.mu.Lock()
	m.tables = nil // those that Open flushed are in the list below
	if levels, err := db.SSTables(); err == nil {
		for _, table := range levels[0] {
			m.tables = append(m.tables, table.TableInfo)
		}
	}
	m.mu.Unlock()
	nudge(m.wake)

	var ctx context.Context
	ctx, m.stop = context.WithCancel(context.Background())
	m.running.Go(func() {
		for ctxwait.For(ctx, m.wake) == nil {
			m.move(ctx, db)
		}
	})
}

// move moves the tables that have been flushed so far.
func (m *mover) move(ctx context.Context, db *pebble.DB) {
	m.mu.Lock()
	tables := m.tables
	m.tables = nil
	m.mu.Unlock()
	for _, table := range tables {
		if ctx.Err() != nil {
			return
		}
		// A table that fails to move is still read, and is tried again by the next Open.
		_ = db.Compact(context.WithoutCancel(ctx), table.Smallest.UserKey, append(slices.Clone(table.Largest.UserKey), 0), false)
		m.evictBehind(table)
	}
}

// cachedTableBytes is how much of the log stays in the page cache after it is written. Most retries
// come within seconds. Evicting the rest gives the next tables pages that were just in use, and
// writing to those takes a third of the time in a virtual machine: first-time requests gain up to 17%.
const cachedTableBytes = 256 << 20

// evictBehind notes a new table, and evicts those that it has made old. Searches and packing read
// labels and summaries of any age, so their tables are left alone.
func (m *mover) evictBehind(table pebble.TableInfo) {
	if frameOfKey(table.Smallest.UserKey).index() >= labelsFrame {
		return
	}
	m.cached, m.cachedBytes = append(m.cached, table), m.cachedBytes+table.Size
	for m.cachedBytes > cachedTableBytes {
		old := m.cached[0]
		m.cached, m.cachedBytes = m.cached[1:], m.cachedBytes-old.Size
		disk.Evict(m.cfg.Disk.Unwrap(), m.cfg.Disk.PathJoin(m.cfg.Dir, old.FileNum.String()+".sst"))
	}
}

func (m *mover) close() {
	m.stop()
	m.running.Wait()
}
