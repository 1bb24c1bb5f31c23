package idemkv

import (
	"fmt"
	"math"
)

// spaceCheckBytes is how much a shard may write between looks at its disk.
const spaceCheckBytes = 1 << 20

// admit decides whether a claim that the rules allow may be written, and counts
// its record. A take-over adds none, and is how a full store gets reconciled.
func (e *Engine) admit(op *operation, takeOver bool) error {
	op.takeOver = takeOver
	if e.phase.Load() != phaseOpen {
		return errShuttingDown
	}
	if low := op.shard.lowSpace.Load(); low != nil && !takeOver {
		return *low
	}
	if op.old.Position == 0 && e.records.Add(1) > e.opts.MaxRecords {
		e.records.Add(-1)
		return e.errTooManyRecords()
	}
	return nil
}

func (e *Engine) atRecordLimit() bool { return e.records.Load() >= e.opts.MaxRecords }

func (e *Engine) errTooManyRecords() error {
	return fmt.Errorf("%w: %w: it holds MaxRecords, %d", ErrUnavailable, ErrFull, e.opts.MaxRecords)
}

// defaultFreeFloor leaves room for the WAL, a flush, the copies of one
// compaction step and the results of the attempts in flight.
func defaultFreeFloor(volumeBytes int64) int64 {
	return min(max(volumeBytes/50, 128<<20), 8<<30, volumeBytes/4)
}

// noteWritten runs on the shard's committer.
func (e *Engine) noteWritten(sh *shard, bytes int) {
	if sh.unchecked += bytes; sh.unchecked >= spaceCheckBytes {
		sh.unchecked = 0
		e.checkFreeSpace(sh)
	}
}

// checkFreeSpace updates sh.lowSpace, and returns the free bytes. A file system
// that cannot tell is taken to have room; if it has none, the write fails safely.
func (e *Engine) checkFreeSpace(sh *shard) int64 {
	usage, err := e.dir.disk.GetDiskUsage(sh.path)
	if err != nil || usage.TotalBytes == 0 {
		sh.lowSpace.Store(nil)
		return math.MaxInt64
	}
	free, floor := int64(usage.AvailBytes), e.opts.MinFreeBytes
	if floor == 0 {
		floor = defaultFreeFloor(int64(usage.TotalBytes))
	}
	if free >= floor {
		sh.lowSpace.Store(nil)
		return free
	}
	low := fmt.Errorf("%w: %w: %s has %d bytes free, and MinFreeBytes is %d", ErrUnavailable, ErrFull, sh.path, free, floor)
	if sh.lowSpace.Swap(&low) == nil {
		e.opts.Logger.Warn("idemkv: refusing new keys until there is disk space", "dir", sh.path, "free", free, "floor", floor)
	}
	return free
}
