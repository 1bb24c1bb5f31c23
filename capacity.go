package idemkv

import (
	"cmp"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/internal/disk"
)

// This file keeps the store within its memory and its disk. It refuses new claims first,
// while there is still room to finish those that it has admitted.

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

// admitUpdate decides whether there is room for an owner's update, and counts it.
func (e *Engine) admitUpdate(op *operation, u *Update) error {
	// A checkpoint can make an open record hundreds of times larger than its claim.
	if u.Kind == Renew && len(u.Checkpoint) > len(op.oldEntry) && e.held.bytes(e.held.records.Load()) > e.opts.MaxIndexBytes+e.opts.MaxIndexBytes/8 {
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

// discharge ends what admit or admitUpdate counted for an operation while it was queued.
func (e *Engine) discharge(op *operation) {
	if op.admitted {
		e.held.attempts.Add(-1)
	} else if op.resultBytes > 0 {
		op.shard.space.queued.Add(-op.resultBytes)
	}
	op.admitted, op.resultBytes = false, 0
}

// An occupancy counts what the index holds.
type occupancy struct {
	records     atomic.Int64 // in the index, or reserved for it
	openBytes   atomic.Int64 // the memory of the open records
	attempts    atomic.Int64 // open records that were in flight when they were written, and queued claims
	lapsed      atomic.Int64 // those of attempts whose lease had run out when they were last counted
	quarantined atomic.Int64
}

const (
	// recordBytes is the most that a record takes in its stripe's table.
	recordBytes = 16
	// pinBytes is what an open record takes on top of its entry: its place in a map.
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

func (o *occupancy) bytes(records int64) int64 { return records*recordBytes + o.openBytes.Load() }

// checkMemory returns ErrFull unless the index can hold that many records, or zero for the present number.
func (e *Engine) checkMemory(records int64) error {
	switch {
	case records > e.opts.MaxRecords:
		return fmt.Errorf("%w: %w: it holds MaxRecords, %d", ErrUnavailable, ErrFull, e.opts.MaxRecords)
	case e.held.bytes(cmp.Or(records, e.held.records.Load())) > e.opts.MaxIndexBytes:
		return e.errNoMemory()
	}
	return nil
}

func (e *Engine) errNoMemory() error {
	return fmt.Errorf("%w: %w: its %d records take MaxIndexBytes, %d, of which those in flight or indeterminate take %d",
		ErrUnavailable, ErrFull, e.held.records.Load(), e.opts.MaxIndexBytes, e.held.openBytes.Load())
}

// memoryRefusal and diskRefusal return what a new key would get.
func (e *Engine) memoryRefusal() error        { return e.checkMemory(e.held.records.Load() + 1) }
func (e *Engine) diskRefusal(sh *shard) error { return e.checkDisk(sh, e.held.attempts.Load()+1) }

const (
	// spaceCheckBytes is how much a shard may write between checks of its free space.
	spaceCheckBytes = 1 << 20
	// largeResult is the size from which a result is checked against the free space. Smaller
	// ones are left to the floor and the reserve.
	largeResult = 4 << 10
	// maxFlushBytes is about the most that Pebble holds in WALs, and has yet to write to tables.
	maxFlushBytes = 48 << 20
	// A shard's reserve grows with its log, from minReserve to maxReserve. That is enough to
	// open the shard, to settle its attempts, and to relocate half of a segment.
	minReserve = 16 << 20
	maxReserve = 64 << 20
	// maxCushion is room for 256 results of the default limit.
	maxCushion = 1 << 30
	// usualResultWindow is over about how many entries the size of results is averaged.
	usualResultWindow = 4096
)

// A diskSpace is what a shard knows of its volume.
type diskSpace struct {
	reserve *disk.Reserve

	free, volume atomic.Int64 // as last measured
	unflushed    atomic.Int64 // written since Pebble was opened, of which a part is only in WALs
	queued       atomic.Int64 // large results that are admitted, and not yet written
	usualResult  atomic.Int64

	// Only the shard's committer uses these.
	unchecked                  int // bytes committed since the last measurement
	recentBytes, recentEntries float64
	// Only maintenance uses this.
	warned bool
}

// defaultFloor is the default of MinFreeBytes. It leaves room for the WAL, a flush, and the
// copies of one compaction step.
func (s *diskSpace) defaultFloor() int64 {
	volume := s.volume.Load()
	return min(max(volume/50, 128<<20), 8<<30, volume/4)
}

// flushBytes returns the room that Pebble needs to write its WALs to tables, after more bytes.
func (s *diskSpace) flushBytes(more int64) int64 {
	return min(s.unflushed.Load()+more, maxFlushBytes, s.defaultFloor()/2)
}

func (e *Engine) floor(sh *shard) int64 { return cmp.Or(e.opts.MinFreeBytes, sh.space.defaultFloor()) }

// checkDisk returns ErrFull unless a shard's volume has room above its floor for the results
// of that many attempts. Each counts with the largest result that it may store, until
// they fill a cushion. More attempts than that count with twice the usual result.
func (e *Engine) checkDisk(sh *shard, attempts int64) error {
	s := &sh.space
	attempts = max(attempts-e.held.lapsed.Load(), 1)
	results := max(min(attempts*int64(e.rules.MaxResultBytes), s.volume.Load()/4, maxCushion), 2*attempts*s.usualResult.Load())
	if free, floor := s.free.Load(), max(e.floor(sh), s.flushBytes(results)); free-results < floor {
		return fmt.Errorf("%w: %w: %s has %d bytes free; MinFreeBytes is %d, and the results of %d attempts may need %d",
			ErrUnavailable, ErrFull, sh.path, free, floor, attempts, results)
	}
	return nil
}

// noteCommit runs on the shard's committer, before the batch's callers are woken.
func (e *Engine) noteCommit(sh *shard, entries, bytes int) {
	s := &sh.space
	kept := max(1-float64(entries)/usualResultWindow, 0)
	s.recentBytes, s.recentEntries = kept*s.recentBytes+float64(bytes), kept*s.recentEntries+float64(entries)
	s.unflushed.Add(int64(bytes))
	if s.unchecked += bytes; s.unchecked >= spaceCheckBytes {
		s.unchecked = 0
		s.usualResult.Store(int64(2 * s.recentBytes / s.recentEntries)) // every other entry is a claim
		e.measureSpace(sh)
	}
}

// unknownSpace stands for the size of a volume that cannot be measured. Such a volume is
// taken to have room; if it has none, a write fails safely.
const unknownSpace = math.MaxInt64 / 4

// measureSpace updates and returns the free bytes of a shard's volume.
func (e *Engine) measureSpace(sh *shard) int64 {
	free, volume := int64(unknownSpace), int64(unknownSpace)
	if usage, err := e.dir.Disk.GetDiskUsage(sh.path); err == nil && usage.TotalBytes > 0 {
		free, volume = int64(min(usage.AvailBytes, unknownSpace)), int64(min(usage.TotalBytes, unknownSpace))
	}
	sh.space.free.Store(free)
	sh.space.volume.Store(volume)
	return free
}

// makeRoom reports whether a shard's volume has need bytes free, if necessary with its reserve.
func (e *Engine) makeRoom(sh *shard, need int64) bool {
	if sh.space.free.Load() >= need || e.measureSpace(sh) >= need {
		return true
	}
	// A reserve that would not be enough is better kept.
	return sh.space.free.Load()+e.reserveBytes(sh) >= need && sh.space.reserve.Spend() && e.measureSpace(sh) >= need
}

func (e *Engine) spendReserves() (spent bool) {
	for i := range e.shards {
		spent = e.shards[i].space.reserve.Spend() || spent
	}
	return spent
}

func (e *Engine) reserveBytes(sh *shard) int64 {
	logBytes := sum(sh.log.Segments()).Bytes
	size := min(minReserve+3*logBytes, maxReserve) + 2*sh.space.usualResult.Load()
	return min(size, sh.space.defaultFloor()/2/int64(len(e.shards))) &^ (1<<20 - 1) // whole MiB, so that it seldom grows
}

// tendSpace measures a shard's volume, fills its reserve if there is room, and logs when it has too little.
func (e *Engine) tendSpace(sh *shard) {
	if free, size := e.measureSpace(sh), e.reserveBytes(sh); free >= 2*size && free != unknownSpace && !e.opts.ReadOnly {
		sh.space.reserve.Keep(size)
	}
	// Attempts whose owners have died will bring no results. Counting them takes a walk
	// over the open records, so it is done only while it matters.
	if e.diskRefusal(sh) != nil || e.held.lapsed.Load() > 0 {
		lapsed, now := int64(0), e.clock.Now()
		for s := range openRecords(e.stripes[:]) {
			if s.State == StateInFlight && s.StateAt(now) != StateInFlight {
				lapsed++
			}
		}
		e.held.lapsed.Store(lapsed)
	}
	refusal := e.diskRefusal(sh)
	if refusal != nil && !sh.space.warned {
		e.opts.Logger.Warn("idemkv: refusing new keys until there is disk space", "error", refusal)
	}
	sh.space.warned = refusal != nil
}

// segmentBytes returns the size of a segment, which bounds what a restart scans. A
// segment must be small enough to relocate when free space is down to the floor.
func (e *Engine) segmentBytes(path string) int64 {
	sh := shard{path: path}
	e.measureSpace(&sh)
	return cmp.Or(e.opts.tuning.segmentBytes, min(max(e.floor(&sh)/6, 4<<20), 32<<20))
}
