package logdb

import (
	"context"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"
)

// A mover takes each new table from level 0, where every flush costs time for
// each table, to the last level. It stands in for Pebble's automatic compactions,
// which rewrite level 0 whenever they find two tables there. Asked for one table
// at a time, Pebble only notes the move in its manifest.
type mover struct {
	mu      sync.Mutex
	tables  []pebble.TableInfo
	wake    chan struct{}
	stop    context.CancelFunc
	stopped chan struct{}
}

func newMover() *mover {
	return &mover{wake: make(chan struct{}, 1), stopped: make(chan struct{})}
}

// flushed runs under Pebble's own lock.
func (m *mover) flushed(info pebble.FlushInfo) {
	m.mu.Lock()
	defer m.mu.Unlock()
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
	go func() {
		defer close(m.stopped)
		for ctx.Err() == nil {
			select {
			case <-m.wake:
				m.moveAll(ctx, db)
			case <-ctx.Done():
			}
		}
	}()
}

func (m *mover) moveAll(ctx context.Context, db *pebble.DB) {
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
	}
}

func (m *mover) close() {
	m.stop()
	<-m.stopped
}

// atOnce is a compaction scheduler that lets each move start at once. Pebble's own
// has a goroutine, which an Open that fails leaves behind.
type atOnce struct{}

func (atOnce) Register(int, pebble.DBForCompaction)              {}
func (atOnce) Unregister()                                       {}
func (atOnce) TrySchedule() (bool, pebble.CompactionGrantHandle) { return true, atOnce{} }
func (atOnce) UpdateGetAllowedWithoutPermission()                {}
func (atOnce) Started()                                          {}
func (atOnce) MeasureCPU(pebble.CompactionGoroutineKind)         {}
func (atOnce) CumulativeStats(pebble.CompactionGrantHandleStats) {}
func (atOnce) Done()                                             {}

// nudge wakes the goroutine that receives from wake, without ever blocking.
func nudge(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
