package logdb

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"syscall"
	"time"
)

// This file tells which segments cannot be read in full, and which entries that costs.

// A Suspect is a segment of which a read has failed. It stays one until it is dropped, or Retry can read it.
type Suspect struct {
	Segment uint64
	Err     error // see IsLost
	Since   time.Time
}

// judge notes the error of a read that has ended, and returns it. It marks the error
// as lasting if Retry has found so.
func (l *Log) judge(segment uint64, err error) error {
	if err == nil || !isUnreadable(err) {
		return err
	}
	l.usageMu.Lock()
	former, known := l.suspects[segment]
	if errors.Is(former.Err, errLasting) {
		err = errors.Join(errLasting, err)
	}
	news := (!known || IsLost(err) && !IsLost(former.Err)) &&
		(segment == l.active.usage.Segment || l.sealedLocked(segment) != nil)
	if news {
		l.suspects[segment] = Suspect{segment, err, time.Now()}
	}
	l.usageMu.Unlock()
	if news {
		l.cfg.Logger.Error("idemkv: part of a segment cannot be read", "dir", l.cfg.Dir, "segment", segment, "error", err)
	}
	return err
}

// isUnreadable reports whether err is about the stored bytes. A bad sector gives EIO, and so
// does a flipped bit on a file system with checksums, but so does a device that is only away.
func isUnreadable(err error) bool {
	return (errors.Is(err, ErrDamaged) || errors.Is(err, syscall.EIO)) && !errors.Is(err, ErrSuspended)
}

var errLasting = fmt.Errorf("%w: it has stayed unreadable", ErrDamaged)

// IsLost reports whether a read failed for good. A wrong checksum shows that at once. An
// I/O error or a missing file does only after Retry, since a volume can be away for a moment.
func IsLost(err error) bool {
	return errors.Is(err, errLasting) || errors.Is(err, ErrDamaged) && !errors.Is(err, fs.ErrNotExist)
}

// Suspects returns the suspect segments, oldest first.
func (l *Log) Suspects() []Suspect {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	return slices.SortedFunc(maps.Values(l.suspects), func(a, b Suspect) int { return cmp.Compare(a.Segment, b.Segment) })
}

// Retry reads a suspect again. If that works, the segment is no longer a suspect. If it fails
// again, whatever cannot be read of it is lost from now on.
func (l *Log) Retry(segment uint64) error {
	// If the directory itself has gone, its files may yet come back.
	if _, err := l.cfg.Disk.Stat(l.cfg.headPath()); err != nil {
		return err
	}
	err := l.Verify(segment)
	if err != nil && !isUnreadable(err) {
		return err
	}
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if s, ok := l.suspects[segment]; err == nil {
		delete(l.suspects, segment)
	} else if ok {
		s.Err = errors.Join(errLasting, err)
		l.suspects[segment] = s
	}
	return nil
}

// SegmentOf returns the segment of a position.
func (l *Log) SegmentOf(pos Position) uint64 { return locate(pos, l.oldest.Load()).segment() }

// ScanReadable is Scan for a damaged segment. It is slower, and skips the frames that cannot be read.
func (l *Log) ScanReadable(segment uint64, visit func(pos Position, entry []byte) error) error {
	_, err := l.scanReadable(segment, func(pos, _ Position, entry []byte) error {
		if len(entry) == 0 {
			return nil
		}
		return visit(pos, entry)
	})
	return err
}

func (l *Log) scanReadable(segment uint64, visit func(pos, replaces Position, entry []byte) error) (skipped map[frameID]bool, err error) {
	skipped = map[frameID]bool{}
	ended := false
	for id, last := frameOf(segment, 0), l.lastFrameOf(segment); id <= last && !ended; id++ {
		err := l.readFrame(id, func(f frame) error {
			ended = f.kind == kindEnd
			return eachEntry(id, f.payload, visit)
		})
		if IsLost(err) {
			skipped[id] = true
		} else if err != nil {
			return nil, err
		}
	}
	return skipped, nil
}

// A Loss is an entry that cannot be read.
type Loss struct {
	Item
	// Time is no earlier than the entry was written.
	Time int64
	// Former is the pinned entry that it replaced, if that is in the same segment and can be read.
	Former []byte
}

// Losses returns the entries of a segment that cannot be read, and may still be current.
// It fails if the summary, which says what they were, cannot be read either.
func (l *Log) Losses(segment uint64) (losses []Loss, err error) {
	var s summary
	if err := l.summarize(segment, &s); err != nil {
		return nil, err
	}
	type pinnedEntry struct {
		hash  uint64
		entry []byte
	}
	unreplaced := map[Position]pinnedEntry{} // as far as the readable frames say
	var meta Meta
	skipped, err := l.scanReadable(segment, func(pos, replaces Position, entry []byte) error {
		delete(unreplaced, replaces)
		if len(entry) > 0 && l.cfg.Describe(entry, &meta) == nil && meta.Pinned {
			unreplaced[pos] = pinnedEntry{meta.Hash, slices.Clone(entry)}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}

	lostWith := map[uint64]int{}
	for _, item := range s.items {
		delete(unreplaced, item.Position)
		if skipped[locate(item.Position, segment)] && !item.replaced {
			losses = append(losses, Loss{Item: item, Time: s.time})
			lostWith[item.Hash]++
		}
	}
	// The pinned entries that are left are not in the summary, so something replaced them,
	// and that was in a skipped frame. A hash that pairs one with one loss tells which.
	formers := map[uint64][]Position{}
	for pos, p := range unreplaced {
		formers[p.hash] = append(formers[p.hash], pos)
	}
	for i := range losses {
		loss := &losses[i]
		if found := formers[loss.Hash]; len(found) == 1 && lostWith[loss.Hash] == 1 && found[0] < loss.Position {
			loss.Former = unreplaced[found[0]].entry
		}
	}
	return losses, nil
}

// summarize is readSummary for any segment, the active one included.
func (l *Log) summarize(segment uint64, s *summary) error {
	l.usageMu.Lock()
	if segment != l.active.usage.Segment {
		l.usageMu.Unlock()
		return l.readSummary(segment, s)
	}
	derived := l.active.derive(summaryFrame)
	l.usageMu.Unlock()
	return s.parse(segment, derived)
}
