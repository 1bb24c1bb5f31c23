package logdb

import (
	"encoding/binary"
	"maps"
	"slices"

	"github.com/idemkv/idemkv/internal/wire"
)

// The caller can keep the settled entries of old segments in an index that never changes.
// This file lets it do so. The log knows which of those entries were replaced, and a
// checkpoint of all that it knows of old segments spares Open their summaries.

// A ledger records which of a sealed segment's entries are pinned or replaced. Both of its maps are small:
// open records soon settle, and settled ones are seldom written again.
type ledger struct {
	open     map[Position]Item     // the pinned entries that are not replaced
	replaced map[Position]struct{} // the settled entries that are
}

type ledgers map[uint64]*ledger // by segment

func (ls ledgers) of(segment uint64) *ledger {
	if ls[segment] == nil {
		ls[segment] = &ledger{open: map[Position]Item{}, replaced: map[Position]struct{}{}}
	}
	return ls[segment]
}

// note takes an item of a segment that is being sealed or recovered.
func (ls ledgers) note(segment uint64, item *Item, replaced bool) {
	if item.Pinned && !replaced {
		ls.of(segment).open[item.Position] = *item
	} else if !item.Pinned && replaced {
		ls.of(segment).replaced[item.Position] = struct{}{}
	}
}

// replace notes that a later segment replaces pos, and reports whether pos is a settled entry that was current until now.
func (ls ledgers) replace(segment uint64, pos Position) bool {
	l := ls.of(segment)
	_, wasOpen := l.open[pos]
	_, known := l.replaced[pos]
	if wasOpen {
		delete(l.open, pos)
	} else {
		l.replaced[pos] = struct{}{}
	}
	return !wasOpen && !known
}

// IsCurrent reports whether the settled entry at pos is in a sealed segment, and no
// acknowledged write has replaced it. The entry must not lie before the segment from.
func (l *Log) IsCurrent(pos Position, from uint64) bool {
	segment := locate(pos, from).segment()
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if ledger := l.ledgers[segment]; ledger != nil {
		if _, replaced := ledger.replaced[pos]; replaced {
			return false
		}
	}
	return l.sealedLocked(segment) != nil
}

// Disown makes IsCurrent false for an entry that has expired, although nothing replaced it.
func (l *Log) Disown(pos Position) {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if segment := l.SegmentOf(pos); l.sealedLocked(segment) != nil {
		l.ledgers.replace(segment, pos)
	}
}

// Latest returns the latest time that is durable in the log.
func (l *Log) Latest() int64 { return l.latest.Load() }

// SegmentAt returns the segment of a position that does not lie before the segment from.
func SegmentAt(pos Position, from uint64) uint64 { return locate(pos, from).segment() }

// Settled passes visit the settled items of a sealed segment, except those that the segment itself replaces.
func (l *Log) Settled(segment uint64, visit func(Item)) error {
	var s summary
	if err := l.readSummary(segment, &s); err != nil {
		return err
	}
	for _, item := range s.items {
		if !item.Pinned && !item.replaced {
			visit(item)
		}
	}
	return nil
}

// A checkpoint stands for the summaries of the segments up to through.
type checkpoint struct {
	through        uint64
	synced         frameID // it has the effects of all frames up to this one
	syncedReplaces int     // how many entries of earlier segments that frame's segment had replaced by then
	usages         map[uint64]Usage
	ledgers        ledgers
}

// Checkpoint returns a value for Config.Checkpoint that covers the sealed segments up to through.
func (l *Log) Checkpoint(through uint64) []byte {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	var b []byte
	put := func(numbers ...int64) {
		for _, n := range numbers {
			b = binary.AppendVarint(b, n)
		}
	}
	put(int64(through), int64(l.acknowledgedLocked()), int64(l.active.usage.Replaces))
	for _, u := range l.sealed {
		if u.Segment > through {
			break
		}
		put(int64(u.Segment), u.Bytes, u.Live, u.Settled, int64(u.Replaces), u.Time, u.FirstDeadline, u.Due)
		var known ledger
		if ledger := l.ledgers[u.Segment]; ledger != nil {
			known = *ledger
		}
		b = binary.AppendUvarint(b, uint64(len(known.open)))
		for _, item := range known.open {
			put(int64(item.Hash), int64(item.Position), item.Deadline, int64(item.Size))
		}
		b = binary.AppendUvarint(b, uint64(len(known.replaced)))
		for pos := range known.replaced {
			put(int64(pos))
		}
	}
	return b
}

// parseCheckpoint returns an empty checkpoint unless data fits a log that ends with last.
func parseCheckpoint(data []byte, last frameID) checkpoint {
	r := wire.NewReader(data)
	c := checkpoint{through: uint64(r.Varint()), synced: frameID(r.Varint()), syncedReplaces: int(r.Varint()), usages: map[uint64]Usage{}, ledgers: ledgers{}}
	for r.Len() > 0 && !r.Bad() {
		u := Usage{
			Segment: uint64(r.Varint()), Bytes: r.Varint(), Live: r.Varint(), Settled: r.Varint(),
			Replaces: int(r.Varint()), Time: r.Varint(), FirstDeadline: r.Varint(), Due: r.Varint(),
		}
		c.usages[u.Segment] = u
		for range r.Count() {
			item := Item{Hash: uint64(r.Varint()), Position: Position(r.Varint()), Deadline: r.Varint(), Size: int32(r.Varint()), Pinned: true}
			c.ledgers.note(u.Segment, &item, false)
		}
		for range r.Count() {
			c.ledgers.replace(u.Segment, Position(r.Varint()))
		}
	}
	if r.Bad() || c.synced > last || c.through >= last.segment() {
		return checkpoint{}
	}
	return c
}

// has reports whether the checkpoint has the effect of the i-th replacement in a segment's summary.
func (c *checkpoint) has(segment uint64, i int) bool {
	return segment < c.synced.segment() || segment == c.synced.segment() && i < c.syncedReplaces
}

// resume is take for a segment that the checkpoint covers. Later segments repeat some of what that knows.
func (r *recovery) resume(u Usage) Usage {
	if ledger := r.checkpoint.ledgers[u.Segment]; ledger != nil {
		r.ledgers[u.Segment] = ledger
	}
	for _, pos := range r.replaced[u.Segment] {
		u.Live = max(u.Live-int64(r.ledgers.of(u.Segment).open[pos].Size), 0) // a sweep finds out about settled entries
		if r.ledgers.replace(u.Segment, pos) && !r.counted[pos] {
			u.Settled = max(u.Settled-1, 0)
		}
	}
	if ledger := r.ledgers[u.Segment]; ledger != nil {
		maps.DeleteFunc(ledger.open, func(_ Position, item Item) bool { return item.Expired(r.later) })
		for _, pos := range slices.Sorted(maps.Keys(ledger.open)) {
			r.load(ledger.open[pos])
		}
	}
	r.later = max(r.later, u.Time)
	return u
}

// Unloaded tells which settled entries Open did not load: those of the segments up to through.
// Config.Checkpoint covered the ones up to checkpointed, which is zero if it was of no use.
func (l *Log) Unloaded() (through, checkpointed uint64) { return l.unloaded, l.checkpointed }
