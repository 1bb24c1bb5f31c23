package idemkv

import (
	"cmp"
	"slices"

	"github.com/idemkv/idemkv/internal/logdb"
)

// This file decides when compaction acts. Its rules trade disk against copying; no record's safety rests on them.

const (
	// How many dead bytes the log tolerates for each live one.
	deadPerLive      = 1.0
	deadPerLiveIfLow = 1.0 / 7 // when the disk is below its floor
	// tombstoneBytes is about what a tombstone takes in the log.
	tombstoneBytes = 8
	// smallLog is the size below which dead bytes are no reason to act, and below
	// which Pebble's spare WAL files would outweigh the log.
	smallLog = 1 << 20

	// The rest are divisors: 8 stands for an eighth.

	// A segment counts as having 1/overheadShare of a full one in extra dead bytes.
	// That gets short segments dropped before they pile up.
	overheadShare = 512
	// A segment is nearly dead if dropping it copies at most 1/nearlyDeadShare of what it
	// frees. That is cheap enough to do at once, so a stuck record holds no segment back.
	nearlyDeadShare = 32
	// Survivors are staying if they have over 1/stayingShare of their segment's age left to
	// live. For the others, waiting until they expire is cheaper than copying them.
	stayingShare = 8
	// Survivors get segments of their own if they fill over 1/apartShare of one. Fewer
	// are not worth two short segments.
	apartShare = 8
	// A log's only segment is sealed for its replaced entries once at most 1/loneLiveShare
	// of it is live. Claim and completion alone leave about half of it dead.
	loneLiveShare = 8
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
	if expired && live < active.Live && (c.lowSpace || c.memoryRefusal() != nil) {
		return true
	}
	// Replaced entries alone are a reason only if they are nearly all of the log.
	return 2*live <= active.Bytes && (expired && live < active.Live || len(segments) == 1 && loneLiveShare*live <= active.Bytes)
}

// shouldCopyApart reports whether the survivors of picks are enough for segments of
// their own. Among new records, most of which die young, they would soon be copied again.
func (c *compaction) shouldCopyApart(picks []logdb.Usage) bool {
	// A drop that keeps failing must not end a segment with each pass.
	return !c.thorough && !c.shard.dropFailed && sum(picks).Live > c.shard.segmentBytes/apartShare
}

// sum returns the total Bytes, Live and Settled of segments, and their latest Time.
func sum(segments []logdb.Usage) (total logdb.Usage) {
	for _, u := range segments {
		total.Bytes += u.Bytes
		total.Live += u.Live
		total.Settled += u.Settled
		total.Time = max(total.Time, u.Time)
	}
	return total
}

// A candidate is a segment, with the bytes that dropping it would copy and free.
type candidate struct {
	logdb.Usage
	cost, gain int64
	// staying is false if the survivors are about to expire, and so not worth a copy.
	staying bool
}

// worthDropping picks the segments of sealed to drop, oldest first. The segments after
// them are in recent. A nearly dead segment goes at once. So does one that is MaxSegments/2
// behind them, since positions wrap around. If the log has more dead bytes than it tolerates,
// the sparsest others go too, but only those that are themselves over the tolerance.
func (c *compaction) worthDropping(sealed, recent []logdb.Usage) (picks []logdb.Usage) {
	overhead, tolerance := c.shard.segmentBytes/overheadShare, deadPerLive
	if c.lowSpace {
		tolerance = deadPerLiveIfLow
	}
	live := sum(sealed).Live + sum(recent).Live
	var dead int64 // in sealed only, since recent cannot be dropped yet
	var sparse []candidate
	for i, u := range sealed {
		p := candidate{u, u.Live, u.Bytes - u.Live + overhead, u.Due-c.now > (c.now-u.Time)/stayingShare}
		nearlyDead := u.Live == 0 || p.staying
		if len(picks) < i { // an older segment stays, so dropping this one leaves a hole
			if !c.mayLeaveHole(u) {
				continue
			}
			p.cost += tombstoneBytes * int64(u.Replaces)
			nearlyDead = nearlyDead && nearlyDeadShare*u.Live <= u.Bytes // being short is not reason enough
		}
		if nearlyDead && nearlyDeadShare*p.cost <= p.gain || recent[0].Segment-u.Segment >= logdb.MaxSegments/2 {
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
		// Go on to a full segment of survivors, so that long-lived records end up together.
		if excess > 0 || copied < c.shard.segmentBytes && p.staying && 2*p.cost <= p.gain {
			picks, excess, copied = append(picks, p.Usage), excess-p.gain, copied+p.Live
		}
	}
	slices.SortFunc(picks, func(a, b logdb.Usage) int { return cmp.Compare(a.Segment, b.Segment) })
	return picks
}
