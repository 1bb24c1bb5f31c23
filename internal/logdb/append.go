package logdb

import (
	"math"
	"time"
)

// maxBatchBytes keeps a batch well below half a memtable, from where on Pebble
// would give it a WAL of its own.
const maxBatchBytes = 2 << 20

// A Ref is the place and size of an entry.
type Ref struct {
	Position Position
	Size     int
}

// An Entry comes in two parts, so that a large body is not copied on its way to
// the committer. The log stores them as one. Head must never change, and must be
// enough for Config.Describe. Body must not change until the write is done.
type Entry struct{ Head, Body []byte }

// Size returns the length of both parts.
func (e Entry) Size() int { return len(e.Head) + len(e.Body) }

type queued struct {
	entry    Entry
	pos      Position
	replaces Ref
}

// A batch is what one sync makes durable: consecutive frames of one stretch.
type batch struct {
	entries     []queued
	first, last frameID
	slot        int // the last one taken in the last frame
	frameBytes  int
	bytes       int
	time        int64
	floor       uint64
	seals       bool // its stretch ends with it

	began time.Time
	err   error // valid once done is closed
	done  chan struct{}
}

// A Ticket stands for a queued write.
type Ticket struct {
	Position Position
	batch    *batch
}

// Done returns a channel that is closed when Wait would not block.
func (t Ticket) Done() <-chan struct{} { return t.batch.done }

// Wait returns nil once the write and all earlier ones are durable.
func (t Ticket) Wait() error {
	<-t.batch.done
	return t.batch.err
}

// Append queues an entry in the place of an earlier one, or of none. An empty
// entry only ends the earlier one's life.
func (l *Log) Append(entry Entry, replaces Ref, now int64) (Ticket, error) {
	l.queueMu.Lock()
	defer l.queueMu.Unlock()
	b, err := l.openBatchLocked(now)
	if err != nil {
		return Ticket{}, err
	}
	if b.slot == lastSlot || b.slot > 0 && b.frameBytes+entry.Size() > frameTarget {
		b.last, b.slot, b.frameBytes = l.nextFrame, 0, 0
		l.nextFrame++
	}
	b.slot++
	b.frameBytes += entry.Size()
	b.bytes += entry.Size()
	l.activeBytes += int64(entry.Size())
	pos := b.last.position(b.slot)
	b.entries = append(b.entries, queued{entry, pos, replaces})
	l.sealIfLocked(b, l.activeBytes >= l.cfg.StretchBytes)
	return Ticket{pos, b}, nil
}

// Mark stores the time and waits until that is durable. From then on, no restart
// brings back an entry of a sealed stretch whose deadline is not after now.
func (l *Log) Mark(now int64) error { return l.mark(now, 0, false) }

// Seal ends the active stretch, and waits until its summary is durable.
func (l *Log) Seal(now int64) error {
	if err := l.mark(now, 0, true); err != nil {
		return err
	}
	return l.Mark(now)
}

func (l *Log) mark(now int64, floor uint64, seal bool) error {
	l.queueMu.Lock()
	b, err := l.openBatchLocked(now)
	if err != nil {
		l.queueMu.Unlock()
		return err
	}
	l.nextFloor = max(l.nextFloor, floor)
	b.floor = l.nextFloor
	l.sealIfLocked(b, seal)
	l.queueMu.Unlock()
	return Ticket{batch: b}.Wait()
}

// openBatchLocked returns the batch that takes the next write.
func (l *Log) openBatchLocked(now int64) (*batch, error) {
	if l.closing {
		return nil, ErrClosed
	}
	if n := len(l.queue); n > 0 {
		if b := l.queue[n-1]; !b.seals && b.bytes < maxBatchBytes {
			b.time = max(b.time, now)
			return b, nil
		}
	}
	switch {
	case l.cfg.ReadOnly:
		return nil, ErrReadOnly
	case l.nextFrame.stretch()-l.floor.Load() >= MaxStretches:
		return nil, ErrFull
	}
	b := &batch{
		entries: l.spare, first: l.nextFrame, last: l.nextFrame,
		time: now, floor: l.nextFloor, done: make(chan struct{}),
	}
	l.spare = nil
	l.nextFrame++
	l.queue = append(l.queue, b)
	nudge(l.wake)
	return b, nil
}

// sealIfLocked ends the stretch with b if due, or if it has run out of frames.
func (l *Log) sealIfLocked(b *batch, due bool) {
	if due || b.last.index() >= lastDataFrame {
		b.seals = true
		l.nextFrame, l.activeBytes = frameOf(b.last.stretch()+1, 1), 0 // seal writes frame 0
	}
}

// never is the deadline of what does not expire, where deadlines are compared.
const never = math.MaxInt64
