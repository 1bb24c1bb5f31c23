package logdb

import (
	"context"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/disk"
)

// Drop removes the sealed stretches before floor, whose entries the caller no
// longer refers to. Only one goroutine may drop at a time.
//
// The new floor is synced first. That sync covers any copies of survivors, which
// Excise would not, and tells a restart that the gap is meant.
func (l *Log) Drop(floor uint64, now int64) error {
	if err := l.mark(now, floor, false); err != nil {
		return err
	}
	l.usageMu.Lock()
	l.sealed = l.sealed[floor-l.floor.Load():]
	l.floor.Store(floor)
	l.usageMu.Unlock()
	return l.excise()
}

// excise removes whatever Pebble still holds below the floor.
func (l *Log) excise() error {
	return l.use(func() error {
		span := pebble.KeyRange{Start: frameID(0).key(), End: frameOf(l.floor.Load(), 0).key()}
		return l.db.Excise(context.Background(), span)
	})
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
