package idemkv

import (
	"cmp"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/idemkv/idemkv/internal/disk"
)

// This file keeps each shard within its volume. Three things stand between new keys and a
// full disk: room for the results of the attempts in flight, the floor (MinFreeBytes), and
// a reserve, which is spent only when the store could otherwise not open, settle or compact.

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
	// workingRoom is what filling the reserve leaves free for small writes.
	workingRoom = 2 << 20
	// maxCushion limits the room that is kept in case each attempt in flight stores the largest
	// result. It is enough for 256 results of the default limit.
	maxCushion = 1 << 30
	// The usual size of a result is an average over about the last usualResultWindow entries.
	usualResultWindow = 4096
	// reserveUnit rounds a reserve down to whole MiB, so that its file seldom has to grow.
	reserveUnit = 1 << 20

	// The default floor is 1/floorShare of the volume, from minFloor to maxFloor. On a small
	// volume it is at most 1/smallFloorShare, so that most of that stays usable.
	floorShare      = 50
	minFloor        = 128 << 20
	maxFloor        = 8 << 30
	smallFloorShare = 4

	// A segment is 1/segmentsPerFloor of the floor, from minSegmentBytes to maxSegmentBytes.
	segmentsPerFloor = 6
	minSegmentBytes  = 4 << 20
	maxSegmentBytes  = 32 << 20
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
	return min(max(volume/floorShare, minFloor), maxFloor, volume/smallFloorShare)
}

// flushBytes returns the room that Pebble needs to write its WALs to tables, if they first grow by more.
func (s *diskSpace) flushBytes(more int64) int64 {
	return min(s.unflushed.Load()+more, maxFlushBytes, s.defaultFloor()/2)
}

func (e *Engine) floor(sh *shard) int64 { return cmp.Or(e.opts.MinFreeBytes, sh.space.defaultFloor()) }

// checkDisk returns ErrFull unless a shard's volume has room above its floor for the results
// of that many attempts. That room is MaxResultBytes for each, up to maxCushion or a quarter
// of the volume, but never less than twice the usual result for each.
func (e *Engine) checkDisk(sh *shard, attempts int64) error {
	s := &sh.space
	attempts = max(attempts-e.held.lapsed.Load(), 1)
	results := max(min(attempts*int64(e.rules.MaxResultBytes), s.volume.Load()/4, maxCushion), 2*attempts*s.usualResult.Load())
	if free, floor := s.free.Load(), max(e.floor(sh), s.flushBytes(results)); free-results < floor {
		return fmt.Errorf("%w: %w: %s has %d bytes free; MinFreeBytes and the next flush keep %d of them, and the results of %d attempts may need %d",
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
	return !e.opts.ReadOnly && sh.space.free.Load()+e.reserveBytes(sh) >= need && sh.space.reserve.Spend() && e.measureSpace(sh) >= need
}

func (e *Engine) reserveBytes(sh *shard) int64 {
	logBytes := sum(sh.log.Segments()).Bytes
	size := min(minReserve+3*logBytes, maxReserve) + 2*sh.space.usualResult.Load()
	return min(size, sh.space.defaultFloor()/2/int64(len(e.shards))) &^ (reserveUnit - 1)
}

// fillReserve grows a shard's reserve, but keeps leave bytes free. If the reserve was spent on
// a full volume, this takes the unused part back before the program that filled the volume does.
func (e *Engine) fillReserve(sh *shard, leave int64) {
	if free := e.measureSpace(sh); free != unknownSpace && !e.opts.ReadOnly {
		sh.space.reserve.Fill(e.reserveBytes(sh), (free-leave)&^(reserveUnit-1))
	}
}

// tendSpace measures a shard's volume, fills its reserve if there is room, and logs when it has too little.
func (e *Engine) tendSpace(sh *shard) {
	e.fillReserve(sh, workingRoom+2*(sh.space.flushBytes(0)+sh.space.queued.Load()))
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
	return cmp.Or(e.opts.tuning.segmentBytes, min(max(e.floor(&sh)/segmentsPerFloor, minSegmentBytes), maxSegmentBytes))
}
