package idemkv

import (
	"cmp"
	"slices"

	"github.com/idemkv/idemkv/internal/logdb"
)

// When compaction acts. These rules trade disk against copying; no record's safety rests on them.

const (
	// How many dead bytes the log tolerates for each live one.
	deadPerLive      = 1.0
	deadPerLiveIfLow = 1.0 / 7 // when the disk is below its floor
	// tombstoneBytes is about what it takes to state again that an entry was replaced.
	tombstoneBytes = 8
	// smallLog is the size below which dead bytes are no reason to act, and below
	// which Pebble's spare WAL files would outweigh the log.
	smallLog = 1 << 20
)

// shouldSeal reports whether the active segment should end early, as it must in a
// store too quiet to fill it.
func (c *compaction) shouldSeal() bool {
	segments := c.shard.log.Segments()
	active := segments[len(segments)-1]
	expired := active.FirstDeadline <= c.now
	switch {
	case c.thorough:
		return active.Bytes > 0
	case !expired && active.Bytes < smallLog:
		return false
	}
	live := c.shard.log.ActiveLive(c.now)
	if expired && live < active.Live && (c.lowSpace || c.atRecordLimit()) {
		return true
	}
	// Replaced entries alone are a reason only if they are nearly all of the log.
	return 2*live <= active.Bytes && (expired && live < active.Live || len(segments) == 1 && 8*live <= active.Bytes)
}

// shouldCopyApart reports whether the survivors of picks are enough for segments of
// their own. Among new records, most of which die young, they would soon be copied again.
func (c *compaction) shouldCopyApart(picks []logdb.Usage) bool {
	// A drop that keeps failing must not end a segment with each pass.
	return !c.thorough && !c.shard.dropFailed && liveBytes(picks) > c.shard.segmentBytes/8
}

func logBytes(segments []logdb.Usage) (bytes int64) {
	for _, u := range segments {
		bytes += u.Bytes
	}
	return bytes
}

func liveBytes(segments []logdb.Usage) (bytes int64) {
	for _, u := range segments {
		bytes += u.Live
	}
	return bytes
}

// A candidate is what dropping a segment would cost and gain, in bytes.
type candidate struct {
	logdb.Usage
	cost, gain int64
	// staying is false if the survivors are about to expire, and so not worth a copy.
	staying bool
}

// worthDropping picks from sealed, which recent follows, and returns its picks oldest
// first. A segment that is next to dead goes at once. The sparsest of the others go
// when the log has more dead bytes than it tolerates. No drop copies more than
// the tolerance lets it free.
func (c *compaction) worthDropping(sealed, recent []logdb.Usage) (picks []logdb.Usage) {
	// An overhead for each segment keeps short ones from piling up.
	overhead, tolerance := c.shard.segmentBytes/512, deadPerLive
	if c.lowSpace {
		tolerance = deadPerLiveIfLow
	}
	live := liveBytes(sealed) + liveBytes(recent)
	var dead int64 // of sealed alone, since no drop frees those of recent yet
	var sparse []candidate
	for i, u := range sealed {
		p := candidate{u, u.Live, u.Bytes - u.Live + overhead, u.Due-c.now > (c.now-u.Time)/8}
		nextToDead := u.Live == 0 || p.staying
		if len(picks) < i { // it would leave a hole, which mere shortness is not worth
			if !c.mayLeaveHole(u) {
				continue
			}
			p.cost += tombstoneBytes * int64(u.Replaces)
			nextToDead = nextToDead && 32*u.Live <= u.Bytes
		}
		if nextToDead && 32*p.cost <= p.gain || recent[0].Segment-u.Segment >= logdb.MaxSegments/2 {
			picks = append(picks, u)
		} else if dead += p.gain; float64(p.gain) > tolerance*float64(p.cost) {
			sparse = append(sparse, p)
		}
	}
	excess := dead - int64(tolerance*float64(live)) - overhead
	if excess <= 0 {
		return picks
	}

	slices.SortStableFunc(sparse, func(a, b candidate) int { return cmp.Compare(a.cost*b.gain, b.cost*a.gain) })
	var copied int64
	for _, p := range sparse {
		// Copying a segment's worth in one go brings the long-lived records together, where they can stay.
		if excess > 0 || copied < c.shard.segmentBytes && p.staying && 2*p.cost <= p.gain {
			picks, excess, copied = append(picks, p.Usage), excess-p.gain, copied+p.Live
		}
	}
	slices.SortFunc(picks, func(a, b logdb.Usage) int { return cmp.Compare(a.Segment, b.Segment) })
	return picks
}
