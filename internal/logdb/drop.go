package logdb

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/disk"
)

// Drop removes a sealed segment whose entries the caller no longer refers to. Only one
// goroutine may drop at a time. Any segment but the oldest leaves a hole. Its Time is
// lost with it, so now must not be earlier than that.
//
// The new oldest segment, or the hole's marker, is synced first. That sync also makes the
// copies of survivors durable, which Excise would not, and tells a restart that the drop was meant.
func (l *Log) Drop(segment uint64, now int64) (err error) {
	l.usageMu.Lock()
	i, _ := l.searchLocked(segment)
	oldest := l.oldest.Load()
	if i == 0 {
		oldest = l.followerLocked(0)
	}
	l.usageMu.Unlock()

	if i == 0 {
		err = l.mark(now, oldest, false)
	} else {
		err = l.markHole(segment, now)
	}
	if err != nil {
		return err
	}

	l.usageMu.Lock()
	l.sealed = slices.Delete(l.sealed, i, i+1)
	l.oldest.Store(oldest)
	delete(l.suspects, segment)
	delete(l.ledgers, segment)
	l.usageMu.Unlock()
	return l.excise(hole{segment, 1}.frames())
}

// markHole returns nil if and only if the segment's marker is acknowledged. Otherwise the
// log would go on, after Resume, with a segment that a restart takes for dropped.
func (l *Log) markHole(segment uint64, now int64) (err error) {
	var s summary
	if err := l.readSummary(segment, &s); err != nil {
		return err
	}
	var last Ticket
	for _, pos := range l.tombstones(segment, s.replaces) {
		if last, err = l.Append(Entry{}, nil, Ref{Position: pos}, now); err != nil {
			return err
		}
	}
	return last.Wait()
}

// excise durably removes whatever Pebble holds from start up to, but not including, end.
func (l *Log) excise(start, end frameID) error {
	return l.use(func() error {
		return l.db.Excise(context.Background(), pebble.KeyRange{Start: start.key(), End: end.key()})
	})
}

// finishDrops excises what a crash or a failed write has left of dropped segments. It runs
// while the log takes no writes.
func (l *Log) finishDrops() error {
	holes := []hole{{0, l.oldest.Load()}}
	for i := range l.sealed {
		if h := l.holeAfterLocked(i); h.length > 0 {
			holes = append(holes, h)
		}
	}
	for _, h := range holes {
		empty := false
		start, end := h.frames()
		err := l.iterate(start, end-1, func(it *pebble.Iterator) error {
			empty = !it.First()
			return nil
		})
		if err != nil || !empty { // a dropped segment that cannot be read is excised too
			if err := l.excise(start, end); err != nil {
				return err
			}
		}
	}
	return l.cfg.Disk.Err()
}

// A hole is a run of segments that were dropped while an older one stayed. The log
// records each hole, or a restart would take it for damage.
//
// It does so with a marker: a tombstone for a position with slot zero, which no entry
// has. That position's segment is the hole's first, and its frame is the hole's length.
type hole struct{ first, length uint64 }

func (h hole) frames() (start, end frameID) { return frameOf(h.first, 0), frameOf(h.first+h.length, 0) }

// maxMarkedHole is the longest hole that fits in one marker.
const maxMarkedHole = 1<<frameBits - 1

func isMarker(pos Position) bool { return slotOf(pos) == 0 }

func holeOf(marker frameID) hole { return hole{marker.segment(), uint64(marker.index())} }

func (h hole) appendMarkers(dst []Position) []Position {
	for done := uint64(0); done < h.length; done += maxMarkedHole {
		dst = append(dst, frameOf(h.first+done, int(min(h.length-done, maxMarkedHole))).position(0))
	}
	return dst
}

// searchLocked returns where a segment is, or would be, among the sealed ones.
func (l *Log) searchLocked(segment uint64) (i int, found bool) {
	return slices.BinarySearchFunc(l.sealed, segment, func(u Usage, segment uint64) int { return cmp.Compare(u.Segment, segment) })
}

// followerLocked returns the segment that comes after the i-th sealed one.
func (l *Log) followerLocked(i int) uint64 {
	if i+1 < len(l.sealed) {
		return l.sealed[i+1].Segment
	}
	return l.active.usage.Segment
}

// holeAfterLocked returns the hole after the i-th sealed segment. It may be empty.
func (l *Log) holeAfterLocked(i int) hole {
	first := l.sealed[i].Segment + 1
	return hole{first, l.followerLocked(i) - first}
}

// tombstones returns the positions that need a tombstone before a segment is dropped from
// the middle of the log: the entries that it replaced in segments that stay, and the markers
// that it held. Its own marker comes last, so that a crash midway loses nothing.
func (l *Log) tombstones(segment uint64, replaces []Position) (needed []Position) {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	marked := map[int]bool{}
	for _, pos := range replaces {
		target := locate(pos, l.oldest.Load()).segment()
		switch i, stays := l.searchLocked(target); {
		case target >= segment: // it lies before the oldest segment
		case stays:
			needed = append(needed, pos)
		case isMarker(pos) && !marked[i]:
			// Mark the whole hole as it is now, so that adjacent markers merge.
			needed, marked[i] = l.holeAfterLocked(i-1).appendMarkers(needed), true
		}
	}
	return hole{segment, 1}.appendMarkers(needed)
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
		for l.db.Metrics().Table.ObsoleteCount > 0 && ctx.Err() == nil && l.cfg.Disk.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		return ctx.Err()
	})
}
