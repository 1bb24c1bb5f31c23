package logdb

import (
	"context"
	"time"

	"github.com/idemkv/idemkv/internal/disk"
)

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
		for l.db.Metrics().Table.ObsoleteCount > 0 && ctx.Err() == nil && l.cfg.Disk.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		return ctx.Err()
	})
}
