package logdb

import (
	"context"
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/disk"
)

// Drop removes a sealed stretch whose entries the caller no longer refers to. Only
// one goroutine may drop at a time. Unless the stretch is the oldest, it leaves a
// gap, and now must not be before its Time, which goes with it.
//
// The new floor or the gap's marker is synced first. That sync covers any copies
// of survivors, which Excise would not, and tells a restart that the loss is meant.
func (l *Log) Drop(stretch uint64, now int64) error {
	l.usageMu.Lock()
	i, _ := l.searchLocked(stretch)
	floor := l.floor.Load()
	if i == 0 {
		floor = l.followerLocked(0)
	}
	l.usageMu.Unlock()

	if i > 0 {
		var s summary
		if err := l.readSummary(stretch, &s); err != nil {
			return err
		}
		for _, pos := range l.bequest(stretch, s.ends) {
			if _, err := l.Append(Entry{}, Ref{Position: pos}, now); err != nil {
				return err
			}
		}
	}
	if err := l.mark(now, floor, false); err != nil {
		return err
	}

	l.usageMu.Lock()
	l.sealed = slices.Delete(l.sealed, i, i+1)
	l.floor.Store(floor)
	l.usageMu.Unlock()
	return l.excise(gap{stretch, 1})
}

// excise removes whatever Pebble holds of a gap.
func (l *Log) excise(g gap) error {
	return l.use(func() error {
		span := pebble.KeyRange{Start: frameOf(g.first, 0).key(), End: frameOf(g.first+g.length, 0).key()}
		return l.db.Excise(context.Background(), span)
	})
}

// finishDrops excises what a crash has left of dropped stretches. It is for Open.
func (l *Log) finishDrops() error {
	gaps := []gap{{0, l.floor.Load()}}
	for i := range l.sealed {
		if g := l.gapAfterLocked(i); g.length > 0 {
			gaps = append(gaps, g)
		}
	}
	for _, g := range gaps {
		empty := false
		err := l.iterate(frameOf(g.first, 0), frameOf(g.first+g.length, 0)-1, func(it *pebble.Iterator) error {
			empty = !it.First()
			return nil
		})
		if err != nil || !empty { // what cannot be read may go too
			if err := l.excise(g); err != nil {
				return err
			}
		}
	}
	return l.cfg.Disk.Err()
}

// Scrub clears the copies of old frames out of the WAL files that Pebble keeps
// for reuse, and waits until dropped tables are deleted.
func (l *Log) Scrub(ctx context.Context) error {
	defer l.cfg.Disk.SuspendReuse()()
	return l.use(func() error {
		names, err := l.cfg.Disk.List(l.cfg.Dir)
		if err != nil {
			return err
		}
		if err := l.db.Flush(); err != nil { // starts a new WAL; those listed are now obsolete
			return err
		}
		for _, name := range names {
			if disk.IsWAL(name) {
				l.cfg.Disk.Blank(l.cfg.Disk.PathJoin(l.cfg.Dir, name))
			}
		}
		l.scrubbedAt.Store(l.db.Metrics().Flush.Count)
		for l.db.Metrics().Table.ObsoleteCount > 0 && ctx.Err() == nil && l.cfg.Disk.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		return ctx.Err()
	})
}

// Footprint is what a log has cost the disk.
type Footprint struct {
	DiskBytes      int64
	RewrittenBytes int64 // by Pebble's own compactions, since Open
}

// Footprint measures the log.
func (l *Log) Footprint() (f Footprint, err error) {
	err = l.use(func() error {
		m := l.db.Metrics()
		f.DiskBytes = int64(m.DiskSpaceUsage())
		if m.Flush.Count == l.scrubbedAt.Load() { // Pebble does not know that its spare WAL files are empty
			f.DiskBytes -= int64(m.WAL.ObsoletePhysicalSize)
		}
		for _, level := range m.Levels {
			f.RewrittenBytes += int64(level.TableBytesCompacted)
		}
		return nil
	})
	return f, err
}
