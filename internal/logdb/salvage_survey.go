package logdb

import (
	"math"
	"slices"
)

// A survey goes through the readable frames of a log in order, and works out what is lost.
// It notes all that is missing, since only later frames tell which segments were dropped on purpose.
type survey struct {
	next     frameID      // the next frame that can hold entries
	written  frameID      // the last frame that a commit wrote, rather than a seal
	sequence uint64       // of the last frame
	seal     surveyedSeal // of the last segment, or zero
	latest   int64
	bytes    int64

	segments []surveyedSegment
	missing  []missingFrames
	bounded  int // how many of missing have their period's end

	expiring map[Position]Period // the lives of the pinned entries that expire, and that no readable one replaces

	oldest   uint64
	oldestAt frameID            // the first frame that names it
	markedAt map[uint64]frameID // for each segment in a hole, the last frame that marks it
}

type surveyedSegment struct {
	number uint64
	latest int64
	named  int // its lost entries that the summary has
}

// missingFrames is a run of frames that are lost or dropped.
type missingFrames struct {
	first       frameID
	lastSegment uint64
	Period
}

func newSurvey() survey {
	return survey{next: frameOf(firstSegment, 1), markedAt: map[uint64]frameID{}, expiring: map[Position]Period{}} // a frame 0 is always empty
}

// sealFrames is how many frames follow a segment's entries: the end, the labels and the summary.
const sealFrames = 3

func (v *survey) take(s *salvagedSegment, describe func([]byte, *Meta) error) {
	var meta Meta
	if v.seal.end != 0 && v.seal.mayBeRolledBack(s) {
		v.missing = append(v.missing, missingFrames{v.seal.end, v.seal.end.segment(), Period{v.latest, Unbounded}})
	}
	if start := frameOf(s.number, 1); v.next < start {
		if !v.lacksOnlySeal(s) {
			v.miss(s.number - 1)
		}
		v.next = start
	}
	for _, f := range s.frames {
		if f.id > v.next && s.summary == nil {
			v.miss(s.number)
		}
		if v.takeHeader(&f); f.kind == kindEntries && f.id.index() > 0 {
			v.written = f.id
		}
		_ = eachEntry(f.id, f.payload, func(pos, replaces Position, entry []byte) error { // it has been checked
			delete(v.expiring, replaces)
			if len(entry) > 0 && describe(entry, &meta) == nil && meta.Pinned && meta.Deadline != 0 {
				v.expiring[pos] = Period{meta.Created, meta.Deadline}
			}
			// A frame without entries can bear the time at which a long compaction began.
			for ; len(entry) > 0 && v.bounded < len(v.missing); v.bounded++ {
				v.missing[v.bounded].To = v.latest
			}
			v.takeMarker(&f, replaces)
			return nil
		})
	}

	v.seal = sealOf(s)
	surveyed := surveyedSegment{number: s.number}
	if s.needsSummary() {
		v.takeHeader(s.summary)
		for _, pos := range s.parsed.replaces {
			v.takeMarker(s.summary, pos)
		}
		for _, item := range s.parsed.items {
			if !item.replaced && s.find(locate(item.Position, s.number)) == nil {
				surveyed.named++
			}
		}
	}
	if s.ended() || s.summary != nil {
		v.next = frameOf(s.number+1, 1)
	}
	surveyed.latest = v.latest
	v.segments = append(v.segments, surveyed)
}

// lacksOnlySeal reports whether the sequence numbers leave no room for an entry between the last
// frame and s. A seal is not synced, so a power loss can tear it and spare the batch after it.
func (v *survey) lacksOnlySeal(s *salvagedSegment) bool {
	if v.next.segment() != s.number-1 || len(s.frames) == 0 {
		return false
	}
	first := s.frames[0]
	return first.sequence == v.sequence+sealFrames+1+uint64(first.id.index())
}

func (v *survey) miss(lastSegment uint64) {
	v.missing = append(v.missing, missingFrames{v.next, lastSegment, Period{v.latest, Unbounded}})
}

func (v *survey) takeHeader(f *salvagedFrame) {
	v.next, v.sequence = f.id+1, f.sequence
	v.latest, v.bytes = max(v.latest, f.time), v.bytes+int64(len(f.payload))
	if f.oldest > v.oldest {
		v.oldest, v.oldestAt = f.oldest, f.id
	}
}

func (v *survey) takeMarker(f *salvagedFrame, replaces Position) {
	if h := holeOf(locate(replaces, f.oldest)); replaces != 0 && isMarker(replaces) && h.first+h.length <= f.id.segment() {
		for i := range h.length {
			v.markedAt[h.first+i] = f.id
		}
	}
}

// droppedAt returns a frame by which a segment had been dropped, or zero if it never was.
func (v *survey) droppedAt(segment uint64) frameID {
	if segment < v.oldest {
		return v.oldestAt
	}
	return v.markedAt[segment]
}

// periods returns the periods whose entries may be lost. They can overlap.
func (v *survey) periods(endIsLost bool) (periods []Period) {
	missing := v.missing
	if endIsLost || len(v.segments) == 0 {
		missing = append(slices.Clip(missing), missingFrames{v.next, v.next.segment(), Period{v.latest, Unbounded}})
	}
	var firstLost, lastLost frameID
	goneAt := make([]frameID, len(missing)) // for a run with whole segments, when the last of them went
	for i, m := range missing {
		lost := false
		for segment := m.first.segment(); segment <= m.lastSegment; segment++ {
			at := v.droppedAt(segment)
			if lost = lost || at == 0; at == 0 && m.first <= frameOf(segment, 1) {
				at = math.MaxUint64 // the record of its drop may be what is lost
			}
			goneAt[i] = max(goneAt[i], at)
		}
		if lost {
			if periods, lastLost = append(periods, m.Period), m.first; firstLost == 0 {
				firstLost = m.first
			}
		}
	}
	// A segment is dropped once its live entries are replaced or copied. If that was done in
	// lost frames, keys of its time are gone too, as are older ones that had been copied into it.
	for i, m := range missing {
		if m.first < lastLost && goneAt[i] > firstLost {
			periods = append(periods, Period{0, m.To})
		}
	}
	for _, s := range v.segments { // a dropped segment does not count, even if it is still there
		if frameOf(s.number, 0) < lastLost && v.droppedAt(s.number) > firstLost {
			periods = append(periods, Period{0, s.latest})
		}
	}
	// An attempt whose outcome is lost goes back to its claim. If the log has outlived that, the key is gone.
	for i, p := range periods {
		for _, life := range v.expiring {
			if life.To > p.From && life.To <= v.latest {
				periods[i].From = min(periods[i].From, life.From)
			}
		}
	}
	return periods
}
