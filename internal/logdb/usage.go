package logdb

import (
	"errors"
	"io/fs"
	"math/bits"
	"slices"
)

// Usage tells how much of a segment still matters. It guides what to drop and
// when, and no live entry's safety rests on it.
type Usage struct {
	Segment  uint64
	Bytes    int64 // of its entries
	Live     int64 // of those not known to be replaced or expired
	Settled  int64 // how many of those are not pinned
	Replaces int   // how many entries of earlier segments it replaces, for which Drop may need tombstones
	Time     int64 // the latest stored in it
	// No live entry expires before FirstDeadline. Due is when enough of them will
	// have expired to pay for another Survey.
	FirstDeadline, Due int64
}

func (u *Usage) keep(item Item) {
	if u.Live += int64(item.Size); !item.Pinned {
		u.Settled++
	}
	if item.Deadline != 0 && item.Deadline < u.FirstDeadline {
		u.FirstDeadline, u.Due = item.Deadline, item.Deadline
	}
}

func (s *summary) emptyUsage(segment uint64) Usage {
	return Usage{Segment: segment, Bytes: s.bytes, Replaces: len(s.replaces), Time: s.time, FirstDeadline: never, Due: never}
}

// Segments returns the usage of each segment, oldest first. The last one is active.
func (l *Log) Segments() []Usage {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	return append(append(make([]Usage, 0, len(l.sealed)+1), l.sealed...), l.active.usage)
}

// Oldest returns the oldest segment.
func (l *Log) Oldest() uint64 { return l.oldest.Load() }

// ActiveLive returns the bytes of the active segment that are live at now.
func (l *Log) ActiveLive(now int64) (live int64) {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if l.active.usage.FirstDeadline > now {
		return l.active.usage.Live
	}
	for _, item := range l.active.items {
		if !item.replaced && !item.Expired(now) {
			live += int64(item.Size)
		}
	}
	return live
}

// Expired reports whether the item's deadline has come.
func (item Item) Expired(now int64) bool { return item.Deadline != 0 && item.Deadline <= now }

// accountLocked adds a committed batch to the active segment.
func (l *Log) accountLocked(b *batch) error {
	labels := b.labels
	for i := range b.entries {
		q := &b.entries[i]
		meta := Meta{Hash: q.hash, Deadline: q.deadline, Pinned: q.pinned, KeyLabel: q.keyLabel, Labels: labels[:q.labels]}
		labels = labels[q.labels:]
		l.active.reach(locate(q.pos, b.first.segment()), b.time)
		earlier, err := l.active.add(q.pos, q.replaces.Position, q.entry.Size(), &meta)
		if err != nil {
			return err
		}
		if !earlier {
			continue
		}
		if u := l.sealedLocked(locate(q.replaces.Position, l.oldest.Load()).segment()); u != nil {
			u.Live = max(u.Live-int64(q.replaces.Size), 0)
			// A replaced entry has no size if a drop only repeats its tombstone.
			if q.replaces.Size > 0 && l.ledgers.replace(u.Segment, q.replaces.Position) {
				u.Settled = max(u.Settled-1, 0)
			}
		}
	}
	l.active.reach(b.last, b.time)
	l.latest.Store(max(l.latest.Load(), b.time))
	return nil
}

func (l *Log) sealedLocked(segment uint64) *Usage {
	if i, found := l.searchLocked(segment); found {
		return &l.sealed[i]
	}
	return nil
}

// Survey calls keep for each item of a sealed segment, and returns the kept ones in log
// order. It recomputes the segment's usage from them. When unsure, keep should return true.
func (l *Log) Survey(segment uint64, keep func(Item) bool) ([]Item, error) {
	var s summary
	if err := l.readSummary(segment, &s); err != nil {
		return nil, err
	}
	usage := s.emptyUsage(segment)
	kept := slices.DeleteFunc(s.items, func(item Item) bool { return !keep(item) })
	for _, item := range kept {
		usage.keep(item)
	}
	usage.Due = usage.due(kept)

	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if u := l.sealedLocked(segment); u != nil {
		usage.Live, usage.Settled = min(usage.Live, u.Live), min(usage.Settled, u.Settled)
		*u = usage
	}
	return kept, nil
}

// due returns when about an eighth of the live bytes will have expired, or all that
// ever will. Surveys then cost a constant per entry, however deadlines are spread.
// To avoid a sort it counts in buckets that double in width, so it may be early, but never late.
func (u *Usage) due(live []Item) int64 {
	if u.FirstDeadline == never {
		return never
	}
	var buckets [64]struct{ bytes, earliest int64 }
	var latest, expired int64
	for _, item := range live {
		if item.Deadline == 0 {
			continue
		}
		b := &buckets[bits.Len64(uint64(item.Deadline-u.FirstDeadline))%len(buckets)]
		if b.bytes == 0 || item.Deadline < b.earliest {
			b.earliest = item.Deadline
		}
		b.bytes, latest = b.bytes+int64(item.Size), max(latest, item.Deadline)
	}
	for _, b := range buckets {
		if expired += b.bytes; 8*expired > u.Live {
			return b.earliest
		}
	}
	return latest
}

// Footprint is a log's size on disk, and how much Pebble has rewritten.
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
