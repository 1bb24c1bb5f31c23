package idemkv

import (
	"cmp"
	"fmt"
	"math"

	"github.com/idemkv/idemkv/driver"
)

// spaceCheckBytes is how much a shard may write between checks of its free space.
const spaceCheckBytes = 1 << 20

// maxUndoing limits the cancelled claims that wait for a stalled disk, and so their memory.
const maxUndoing = 10_000

// admit decides whether there is room for a claim that the rules allow, and counts its
// record. A take-over adds no record and is let in, so that a full store can be reconciled.
func (e *Engine) admit(op *operation) error {
	if e.phase.Load() != phaseOpen {
		return driver.ErrShuttingDown
	}
	if e.undoing.Load() >= maxUndoing {
		return fmt.Errorf("%w: the disk has yet to take %d claims that gave up on it", ErrUnavailable, maxUndoing)
	}
	if low := op.shard.lowSpace.Load(); low != nil && !op.takeOver {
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

// defaultFreeFloor is the default of MinFreeBytes, the floor. It leaves room for the WAL,
// a flush, the copies of one compaction step and the results of the attempts in flight.
func defaultFreeFloor(volumeBytes int64) int64 {
	return min(max(volumeBytes/50, 128<<20), 8<<30, volumeBytes/4)
}

// measureDisk returns the free bytes at path, and the floor for them. A file system
// that cannot tell is taken to have room; if it has none, a write fails safely.
func (e *Engine) measureDisk(path string) (free, floor int64) {
	free, total := int64(math.MaxInt64), int64(math.MaxInt64)
	if usage, err := e.dir.Disk.GetDiskUsage(path); err == nil && usage.TotalBytes > 0 {
		free, total = int64(usage.AvailBytes), int64(usage.TotalBytes)
	}
	return free, cmp.Or(e.opts.MinFreeBytes, defaultFreeFloor(total))
}

// segmentBytes returns the size of a segment, which bounds what a restart scans. A
// segment must be small enough to relocate when free space is down to the floor.
func (e *Engine) segmentBytes(path string) int64 {
	_, floor := e.measureDisk(path)
	return cmp.Or(e.opts.tuning.segmentBytes, min(max(floor/6, 4<<20), 32<<20))
}

// checkFreeSpace updates sh.lowSpace, and returns the free bytes.
func (e *Engine) checkFreeSpace(sh *shard) int64 {
	free, floor := e.measureDisk(sh.path)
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
