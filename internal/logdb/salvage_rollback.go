package logdb

import (
	"slices"

	"github.com/idemkv/idemkv/internal/salvage"
)

// After a failed write, Resume cuts off the batch that failed, and later frames take its numbers.
// Only the manifest records the cut, so a salvage still finds that batch at the end of a table. If
// the later frames are lost, it would fill their place and hide the loss.
//
// Pebble's sequence numbers give it away. Each frame takes one, and so does each cut and each drop.
// A frame that may have been rolled back counts as lost, which is announced or quarantined.

// dropRolledBack removes the last frames so far, if the next record shows that they may have been rolled back.
func (s *salvagedSegment) dropRolledBack(cfg *Config, next frameID, sequence uint64, files map[string]*salvage.File) {
	if s.ended() {
		// Only the labels and the summary of its own batch can follow an end.
		if end := s.frames[len(s.frames)-1]; next.index() >= labelsFrame && sequence < end.sequence+sealFrames {
			return
		}
		s.frames = s.frames[:len(s.frames)-1]
	}
	if len(s.frames) == 0 || next.index() >= labelsFrame {
		return
	}
	last := s.frames[len(s.frames)-1]
	// To hide a loss, a rollback takes a number for its cut, and one for the frame in the place of last. A drop
	// alone cannot look like that: each has its own frame before it, so only one fits between two frames.
	if last.sequence == 0 || sequence <= last.sequence+uint64(next-last.id)+1 || last.wasAcknowledged(cfg, files) {
		return
	}
	lost := frameID(unseenBetween(last.sequence, sequence, files)) // at most, and counting the cut
	s.frames = slices.DeleteFunc(s.frames, func(f salvagedFrame) bool { return f.time == last.time && f.id+lost > next })
}

// wasAcknowledged reports whether another batch follows f in one file. None is written after one that fails.
func (f *salvagedFrame) wasAcknowledged(cfg *Config, files map[string]*salvage.File) (followed bool) {
	for _, file := range files {
		at := slices.IndexFunc(file.Records, func(r salvage.Record) bool { return r.Sequence == f.sequence && frameOfKey(r.Key) == f.id })
		for i := at + 1; at >= 0 && i < len(file.Records) && !followed; i++ {
			_ = decodeFrame(cfg.Keys, frameOfKey(file.Records[i].Key), file.Records[i].Value, func(later frame) error { // one with an error proves nothing
				followed = later.kind != kindEntries || later.time != f.time
				return nil
			})
		}
	}
	return followed
}

// unseenBetween counts the sequence numbers between two that no readable record has.
func unseenBetween(from, to uint64, files map[string]*salvage.File) uint64 {
	seen := map[uint64]bool{}
	for _, file := range files {
		for _, record := range file.Records {
			if record.Sequence > from && record.Sequence < to {
				seen[record.Sequence] = true
			}
		}
	}
	return to - from - 1 - uint64(len(seen))
}

// dropContradicted removes the frames that lack an entry which the summary has in their place.
// Sequence numbers cannot judge the last batch of a segment whose end is lost, and its retry can look
// the same in the summary. So that batch goes too, unless it is known to have been acknowledged.
func (s *salvagedSegment) dropContradicted(cfg *Config, files map[string]*salvage.File) {
	if !s.needsSummary() {
		return
	}
	if n := len(s.frames); n > 0 && !s.ended() && !s.frames[n-1].wasAcknowledged(cfg, files) {
		for last := s.frames[n-1].time; n > 0 && s.frames[n-1].time == last; n-- {
			s.frames = s.frames[:n-1]
		}
	}
	type sketch struct {
		hash   uint64
		size   int
		pinned bool
	}
	found := map[Position]sketch{}
	for _, f := range s.frames {
		_ = eachEntry(f.id, f.payload, func(pos, _ Position, entry []byte) error { // it has been checked
			var meta Meta
			if len(entry) > 0 && cfg.Describe(entry, &meta) == nil {
				found[pos] = sketch{meta.Hash, len(entry), meta.Pinned}
			}
			return nil
		})
	}
	contradicted := map[frameID]bool{}
	for _, item := range s.parsed.items {
		if found[item.Position] != (sketch{item.Hash, int(item.Size), item.Pinned}) {
			contradicted[locate(item.Position, s.number)] = true
		}
	}
	s.frames = slices.DeleteFunc(s.frames, func(f salvagedFrame) bool { return contradicted[f.id] })
}

// A surveyedSeal is what could be read of a segment's seal. It is zero if that is nothing.
type surveyedSeal struct {
	end        frameID // where the segment would go on without it
	sequence   uint64  // of the end frame
	hasSummary bool
}

func sealOf(s *salvagedSegment) surveyedSeal {
	seal := surveyedSeal{end: frameOf(s.number, 1), hasSummary: s.summary != nil}
	if n := len(s.frames); n > 0 {
		seal.end, seal.sequence = s.frames[n-1].id, s.frames[n-1].sequence
	}
	if seal.hasSummary {
		seal.sequence = s.summary.sequence + 1 - sealFrames
	} else if !s.ended() {
		return surveyedSeal{}
	}
	return seal
}

// mayBeRolledBack reports whether the segment may have gone on in lost frames, given the next readable one.
func (seal surveyedSeal) mayBeRolledBack(next *salvagedSegment) bool {
	if len(next.frames) > 0 {
		first := next.frames[0]
		if first.sequence <= seal.sequence+2*(sealFrames+1)+uint64(first.id.index()) { // no room for an entry and a second seal
			return false
		}
		if next.number == seal.end.segment()+1 {
			return true
		}
	}
	// Sequence numbers say nothing across a hole. But a summary has a table of its own, which a cut deletes.
	return !seal.hasSummary
}
