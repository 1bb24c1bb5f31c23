package idemkv

import (
	"cmp"
	"fmt"
	"sync/atomic"

	"github.com/idemkv/idemkv/driver"
)

// This file decides what the store has room for, and keeps it within its memory; space.go does
// the same for its disk. New claims are refused first, while those that were admitted can still finish.

// maxUndoing limits the cancelled claims that wait for a stalled disk, and so their memory.
const maxUndoing = 10_000

// admit decides whether there is room for a claim that the rules allow, and counts it. A
// take-over adds no record and is let in, so that a full store can be reconciled.
func (e *Engine) admit(op *operation) error {
	if e.phase.Load() != phaseOpen {
		return driver.ErrShuttingDown
	}
	if e.undoing.Load() >= maxUndoing {
		return fmt.Errorf("%w: the disk has yet to take %d claims that gave up on it", ErrUnavailable, maxUndoing)
	}
	op.admitted = true
	attempts := e.held.attempts.Add(1)
	var err error
	if op.old.Position == 0 {
		err = e.checkMemory(e.held.records.Add(1))
	} else if !op.takeOver { // an expired record becomes an open one
		err = e.checkMemory(0)
	}
	if err == nil && !op.takeOver {
		err = e.checkDisk(op.shard, attempts)
	}
	return err
}

// headroomShare lets open records grow past MaxIndexBytes by 1/headroomShare of it, and
// take-overs by twice that, so that attempts which were admitted can finish.
const headroomShare = 8

// admitUpdate decides whether there is room for an owner's update, and counts it.
func (e *Engine) admitUpdate(op *operation, u *Update, next *Stored) error {
	// A checkpoint or steps can make an open record hundreds of times larger than its claim.
	// Take-overs get more room, so that first attempts cannot use up what reconciling needs.
	limit := e.opts.MaxIndexBytes + e.opts.MaxIndexBytes/headroomShare
	if next.Attempt > 1 {
		limit += e.opts.MaxIndexBytes / headroomShare
	}
	if u.Kind == Renew && e.held.bytes(e.held.records.Load()) > limit && startsMoreWork(op.oldEntry, next) {
		return e.errNoMemory()
	}
	size := int64(len(u.Result.Body))
	if size < largeResult {
		return nil
	}
	op.resultBytes = size
	space := &op.shard.space
	queued := space.queued.Add(size)
	if need := queued + size + space.flushBytes(queued); !e.makeRoom(op.shard, need) {
		return fmt.Errorf("%w: %w: %s has no room for a result of %d bytes", ErrUnavailable, ErrFull, op.shard.path, size)
	}
	return nil
}

// startsMoreWork reports whether next has a longer checkpoint or more steps than the entry
// that it replaces. Both are stored before their effect, so refusing them loses nothing.
//
// The end of a step also grows a record, but refusing it would turn a known outcome into
// an unknown one. That growth is limited, because each end needs a start.
func startsMoreWork(oldEntry []byte, next *Stored) bool {
	var old Stored
	if decodeEntry(oldEntry, &old) != nil || len(next.Checkpoint) > len(old.Checkpoint) {
		return true
	}
	if next.Steps == old.Steps {
		return false
	}
	before, _ := old.Steps.All() // no attempt changes a log that it cannot read
	after, _ := next.Steps.All()
	return len(after) > len(before)
}

// discharge ends what admit or admitUpdate counted for an operation while it was queued.
func (e *Engine) discharge(op *operation) {
	if op.admitted {
		e.held.attempts.Add(-1)
	}
	if op.resultBytes > 0 {
		op.shard.space.queued.Add(-op.resultBytes)
	}
	op.admitted, op.resultBytes = false, 0
}

// An occupancy counts what the index holds.
type occupancy struct {
	records     atomic.Int64 // in the tables, or reserved for them
	openBytes   atomic.Int64 // the memory of the open records
	attempts    atomic.Int64 // open records that were in flight when they were written, and queued claims
	lapsed      atomic.Int64 // how many of those attempts were past their lease when tendSpace last counted
	quarantined atomic.Int64
	// The packed records and the memory of their filters, as last counted.
	packedRecords, packedBytes atomic.Int64
}

const (
	// recordBytes is the most that a record takes in its stripe's table.
	recordBytes = 16
	// pinBytes is what an open record takes on top of its entry: its place in its stripe's list, which can be partly empty.
	pinBytes = 96
)

func (o *occupancy) countPinned(entry []byte, delta int64) {
	o.openBytes.Add(delta * int64(len(entry)+len(entry)/8+pinBytes)) // the allocator rounds up by as much as an eighth
	if stateOfEntry(entry) == StateInFlight {
		o.attempts.Add(delta)
	}
	if isQuarantined(entry) {
		o.quarantined.Add(delta)
	}
}

// bytes returns what counts towards MaxIndexBytes. The filters count half, because
// they lie outside the heap, which the garbage collector lets double.
func (o *occupancy) bytes(records int64) int64 {
	return records*recordBytes + o.openBytes.Load() + o.packedBytes.Load()/2
}

// checkMemory returns ErrFull unless the tables can hold that many records. With zero, it checks
// the present number, and only against MaxIndexBytes.
func (e *Engine) checkMemory(records int64) error {
	switch {
	case records > 0 && records > e.opts.MaxRecords-e.held.packedRecords.Load():
		return fmt.Errorf("%w: %w: it holds MaxRecords, %d", ErrUnavailable, ErrFull, e.opts.MaxRecords)
	case e.held.bytes(cmp.Or(records, e.held.records.Load())) > e.opts.MaxIndexBytes:
		return e.errNoMemory()
	}
	return nil
}

func (e *Engine) errNoMemory() error {
	return fmt.Errorf("%w: %w: it has reached MaxIndexBytes, %d, with %d records; those in flight or indeterminate take %d bytes until they are resolved",
		ErrUnavailable, ErrFull, e.opts.MaxIndexBytes, e.held.records.Load()+e.held.packedRecords.Load(), e.held.openBytes.Load())
}

// memoryRefusal and diskRefusal return what a new key would get.
func (e *Engine) memoryRefusal() error        { return e.checkMemory(e.held.records.Load() + 1) }
func (e *Engine) diskRefusal(sh *shard) error { return e.checkDisk(sh, e.held.attempts.Load()+1) }
