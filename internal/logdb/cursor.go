package logdb

import (
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/idem"
)

// A Cursor is a place in the log, after a frame. The zero Cursor is before all frames.
type Cursor struct {
	Frame uint64 `json:"frame"`
	// Time is the frame's. It tells the frame from one that took its number after the files were rolled back.
	Time int64 `json:"time,omitzero"`
}

// Segment returns the segment of the cursor's frame.
func (c Cursor) Segment() uint64 { return frameID(c.Frame).segment() }

// Covers reports whether the cursor is past an entry, which is in the given segment or a later one.
func (c Cursor) Covers(pos Position, from uint64) bool { return locate(pos, from) <= frameID(c.Frame) }

// CursorAfter returns the place after all of a segment.
func CursorAfter(segment uint64) Cursor { return Cursor{Frame: uint64(frameOf(segment+1, 0) - 1)} }

// End returns the place after the last acknowledged write.
func (l *Log) End() (Cursor, error) {
	l.usageMu.Lock()
	last := l.acknowledgedLocked()
	l.usageMu.Unlock()
	return l.cursorAt(last)
}

// cursorAt leaves out the time of a frame that is dropped or damaged.
func (l *Log) cursorAt(id frameID) (Cursor, error) {
	c := Cursor{Frame: uint64(id)}
	err := l.readFrame(id, func(f frame) error {
		c.Time = f.time
		return nil
	})
	if errors.Is(err, ErrDropped) || errors.Is(err, idem.ErrDamaged) {
		return c, nil
	}
	return c, err
}

// Continues reports whether the log has grown from one whose End was c, as far as it can tell.
func (l *Log) Continues(c Cursor) (bool, error) {
	end, err := l.End()
	if err != nil || c.Frame > end.Frame || c.Time == 0 {
		return c.Frame <= end.Frame, err
	}
	// A segment that was sealed earlier this time has no such frame, which is not damage.
	var same bool
	id := frameID(c.Frame)
	err = l.iterate(id, id, func(it *pebble.Iterator) error {
		if !it.First() {
			same = errors.Is(l.missing(id), ErrDropped)
			return nil
		}
		return decodeFrame(l.cfg.Keys, id, it.Value(), func(f frame) error {
			same = f.time == c.Time
			return nil
		})
	})
	if errors.Is(l.judge(id.segment(), err), idem.ErrDamaged) {
		return false, nil
	}
	return same, err
}
