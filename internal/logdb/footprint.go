package logdb

import (
	"errors"
	"io/fs"
)

// Footprint is what a log has cost the disk.
type Footprint struct {
	DiskBytes      int64 // of the files in the log's directory
	RewrittenBytes int64 // by Pebble's own compactions, since Open
}

// Footprint measures the log. It asks the file system for sizes, because Pebble
// does not count the WAL files that it has only read, nor the zeros that pad them.
func (l *Log) Footprint() (f Footprint, err error) {
	err = l.use(func() error {
		for _, level := range l.db.Metrics().Levels {
			f.RewrittenBytes += int64(level.TableBytesCompacted)
		}
		names, err := l.cfg.Disk.List(l.cfg.Dir)
		if err != nil {
			return err
		}
		for _, name := range names {
			info, err := l.cfg.Disk.Stat(l.cfg.Disk.PathJoin(l.cfg.Dir, name))
			if errors.Is(err, fs.ErrNotExist) {
				continue // deleted since the listing
			} else if err != nil {
				return err
			}
			f.DiskBytes += info.Size()
		}
		return nil
	})
	return f, err
}
