package logdb

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2"
)

// commitLoop is the only writer of frames. Callers fill the next batch while it
// syncs the present one, so batches grow with the load and no timer is needed.
//
// What must stay true:
//   - Batches reach Pebble in the order of their frames, so a crash leaves a
//     prefix of the log, and a later sync covers every earlier batch.
//   - A batch succeeds only if the disk guard is clean after its sync. Pebble's
//     own answer says nothing, since the guard hides errors from it.
//   - A segment's summary is written before any frame of the next one.
//   - The active segment accounts for a batch if and only if its callers are told that
//     it succeeded. Resume cuts the log back to that.
func (l *Log) commitLoop() {
	defer close(l.stopped)
	var spent contents
	for {
		b, closing := l.takeBatch(spent)
		spent = contents{}
		if b == nil {
			if closing {
				return
			}
			<-l.wake
			continue
		}
		took := l.commit(b)
		l.usageMu.Lock() // taken before the callers wake, so that they find their entries in the active segment
		close(b.done)
		if b.err == nil {
			l.muddled = l.accountLocked(b)
			l.cfg.Disk.Fail(l.muddled)
		}
		l.usageMu.Unlock()
		if b.seals && l.cfg.Disk.Err() == nil {
			l.cfg.Disk.Fail(l.seal(b))
		}
		l.linger(b, took)
		clear(b.entries)
		spent = contents{b.entries[:0], b.labels[:0]}
	}
}

func (l *Log) takeBatch(spent contents) (b *batch, closing bool) {
	l.queueMu.Lock()
	defer l.queueMu.Unlock()
	if spent.entries != nil {
		l.spare = spent
	}
	if len(l.queue) > 0 {
		b = l.queue[0]
		l.queue = slices.Delete(l.queue, 0, 1)
	}
	return b, l.refusal != nil
}

func (l *Log) commit(b *batch) time.Duration {
	defer func() {
		if failure := l.cfg.Disk.Err(); failure != nil {
			b.err = Suspended(failure)
		}
	}()
	if l.cfg.Disk.Err() != nil {
		return 0
	}
	b.began = time.Now()
	l.committing.Store(b)
	defer l.committing.Store(nil)

	w, entries := &l.writer, b.entries
	for id := b.first; id <= b.last; id++ {
		w.begin(id, frame{kind: kindEntries, time: b.time, oldest: b.oldest})
		for len(entries) > 0 && entries[0].pos>>slotBits == id.position(0)>>slotBits {
			w.buf = appendEntry(w.buf, entries[0].pos, entries[0].replaces.Position, entries[0].entry)
			entries = entries[1:]
		}
		w.end()
	}
	l.cfg.Disk.Fail(w.commit(pebble.Sync))
	l.cfg.Disk.Fail(writeHead(l.head, l.cfg.ID, b.last))
	took := time.Since(b.began)
	l.cfg.Committed(len(b.entries), b.bytes, took)
	return took
}

// seal ends the segment of b and writes the first frame of the next one. A log thus never
// ends in a summary, whose damage would hide where the log ends. If it fails, or a
// crash loses it, the segment is simply still the active one.
func (l *Log) seal(b *batch) error {
	w, next := &l.writer, frameOf(b.last.segment()+1, 0)
	w.put(b.last+1, frame{kind: kindEnd, time: l.active.usage.Time, oldest: b.oldest})
	w.putDerived(&l.active, b.oldest)
	w.put(next, frame{kind: kindEntries, oldest: b.oldest})
	if err := cmp.Or(w.commit(pebble.Sync), l.cfg.Disk.Err()); err != nil {
		return err
	}

	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	l.sealed = append(l.sealed, l.active.usage)
	for i := range l.active.items {
		item := &l.active.items[i]
		l.ledgers.note(l.active.usage.Segment, item, item.replaced)
	}
	l.active.reset(next.segment())
	l.active.reach(next, 0)
	return nil
}

// Stalled returns for how long the commit that is under way has been running.
func (l *Log) Stalled() time.Duration {
	if b := l.committing.Load(); b != nil {
		return time.Since(b.began)
	}
	return 0
}

// maxBatchBytes keeps a batch well below half a memtable, since Pebble gives a
// larger one a WAL of its own.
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

	// Its Meta. The labels are in the batch, so that queueing allocates nothing.
	hash     uint64
	deadline int64
	keyLabel uint32
	labels   uint32
	pinned   bool
}

type contents struct {
	entries []queued
	labels  []uint32
}

// A batch is what one sync makes durable: consecutive frames of one segment.
type batch struct {
	contents
	first, last frameID
	slot        int // the last one taken in the last frame
	frameBytes  int
	bytes       int
	time        int64
	oldest      uint64
	seals       bool // it is the last of its segment

	began time.Time
	err   error // valid once done is closed
	done  chan struct{}
	// waiters are the goroutines that wait for done, or have been woken by it and have yet to run.
	waiters atomic.Int32
	wake    chan<- struct{} // the committer's
}

// A Ticket stands for a queued write.
type Ticket struct {
	Position Position
	batch    *batch
}

// Await returns when Wait would not block, or when ctx ends. If ctx has ended, it returns that error.
func (t Ticket) Await(ctx context.Context) error {
	t.batch.await(ctx.Done())
	return ctx.Err()
}

// Wait returns nil once the write and all earlier ones are durable.
func (t Ticket) Wait() error {
	t.batch.await(nil)
	return t.batch.err
}

// await runs none of its caller's code, since the committer may wait for it to return.
func (b *batch) await(cancelled <-chan struct{}) {
	select {
	case <-b.done:
		return
	default:
	}
	b.waiters.Add(1)
	if cancelled == nil {
		<-b.done // which costs half of a select
	} else {
		select {
		case <-b.done:
		case <-cancelled:
		}
	}
	if b.waiters.Add(-1) == 0 {
		nudge(b.wake)
	}
}

// Append queues an entry in the place of an earlier one, or of none. An empty
// entry is a tombstone: it only replaces. Meta is what Config.Describe would say of it, or nil.
func (l *Log) Append(entry Entry, meta *Meta, replaces Ref, now int64) (Ticket, error) {
	if meta == nil {
		described := new(Meta)
		if meta = described; entry.Size() > 0 {
			if err := l.cfg.Describe(entry.Head, described); err != nil {
				return Ticket{}, err
			}
		}
	}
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
	b.entries = append(b.entries, queued{entry, pos, replaces, meta.Hash, meta.Deadline, meta.KeyLabel, uint32(len(meta.Labels)), meta.Pinned})
	if b.labels = append(b.labels, meta.Labels...); len(b.entries) == l.wanted {
		nudge(l.wake)
	}
	l.sealIfLocked(b, l.activeBytes >= l.cfg.SegmentBytes)
	return Ticket{pos, b}, nil
}

// Mark stores the time and waits until that is durable. From then on, no restart
// brings back an entry of a sealed segment whose deadline is not after now.
func (l *Log) Mark(now int64) error { return l.mark(now, 0, false) }

// Seal ends the active segment, and waits until its summary is durable.
func (l *Log) Seal(now int64) error {
	if err := l.mark(now, 0, true); err != nil {
		return err
	}
	return l.Mark(now)
}

func (l *Log) mark(now int64, oldest uint64, seal bool) error {
	l.queueMu.Lock()
	b, err := l.openBatchLocked(now)
	if err != nil {
		l.queueMu.Unlock()
		return err
	}
	l.nextOldest = max(l.nextOldest, oldest)
	b.oldest = l.nextOldest
	l.sealIfLocked(b, seal)
	l.queueMu.Unlock()
	return Ticket{batch: b}.Wait()
}

// openBatchLocked returns the batch that takes the next write.
func (l *Log) openBatchLocked(now int64) (*batch, error) {
	if l.refusal != nil {
		return nil, l.refusal
	}
	if n := len(l.queue); n > 0 {
		if b := l.queue[n-1]; !b.seals && b.bytes < maxBatchBytes {
			b.time = max(b.time, now)
			return b, nil
		}
	}
	if l.nextFrame.segment()-l.oldest.Load() >= MaxSegments {
		return nil, ErrFull
	}
	b := &batch{
		contents: l.spare, first: l.nextFrame, last: l.nextFrame,
		time: now, oldest: l.nextOldest, done: make(chan struct{}), wake: l.wake,
	}
	l.spare = contents{}
	l.nextFrame++
	l.queue = append(l.queue, b)
	nudge(l.wake)
	return b, nil
}

// sealIfLocked ends the segment with b if due, or if it has run out of frames.
func (l *Log) sealIfLocked(b *batch, due bool) {
	if due || b.last.index() >= lastDataFrame {
		b.seals = true
		l.nextFrame, l.activeBytes = frameOf(b.last.segment()+1, 1), 0 // seal writes frame 0
	}
}

// never stands for no deadline in comparisons.
const never = math.MaxInt64
