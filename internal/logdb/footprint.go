package logdb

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
