package logdb

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/idemkv/idemkv/internal/wire"
)

// An Item is what a summary holds about one entry.
type Item struct {
	Hash     uint64
	Position Position
	Deadline int64
	Size     int32
	Pinned   bool
	replaced bool // by a later entry of the same segment
}

// A summary is all that a restart needs of a segment.
type summary struct {
	time     int64
	bytes    int64
	items    []Item     // without empty entries and replaced pinned ones, which are half of a log
	replaces []Position // entries of earlier segments that this one replaces
}

// Flags of an item, below its size.
const (
	itemPinned = 1 << iota
	itemReplaced
	itemExpires
	itemFlagBits = iota
)

const (
	hashSize      = 5
	usualItemSize = hashSize + 5
)

func (b *builder) appendSummary(dst []byte) []byte {
	dst = binary.AppendUvarint(dst, uint64(b.usage.Bytes))
	dst = binary.AppendUvarint(dst, uint64(len(b.replaces)))
	for _, pos := range b.replaces {
		dst = binary.AppendUvarint(dst, pos)
	}
	var offset uint64
	var deadline int64
	for i := range b.items {
		item := &b.items[i]
		if item.Size == 0 || item.Pinned && item.replaced {
			continue
		}
		flags := uint64(item.Size) << itemFlagBits
		if item.Pinned {
			flags |= itemPinned
		}
		if item.replaced {
			flags |= itemReplaced
		}
		if item.Deadline != 0 {
			flags |= itemExpires
		}
		dst = append(binary.LittleEndian.AppendUint32(dst, uint32(item.Hash)), byte(item.Hash>>32))
		dst = binary.AppendUvarint(binary.AppendUvarint(dst, offsetOf(item.Position)-offset), flags)
		offset = offsetOf(item.Position)
		if item.Deadline != 0 {
			dst = binary.AppendVarint(dst, item.Deadline-deadline)
			deadline = item.Deadline
		}
	}
	return dst
}

// parse reuses the summary's slices.
func (s *summary) parse(segment uint64, f frame) error {
	r := wire.NewReader(f.payload)
	s.time, s.bytes, s.items, s.replaces = f.time, int64(r.Uvarint()), s.items[:0], s.replaces[:0]
	for range r.Count() {
		s.replaces = append(s.replaces, r.Uvarint())
	}
	s.items = slices.Grow(s.items, r.Len()/usualItemSize)
	pos, deadline := frameOf(segment, 0).position(0), int64(0)
	for r.Len() > 0 {
		hash := r.Bytes(hashSize)
		step, flags := r.Uvarint(), r.Uvarint()
		if r.Bad() || step == 0 || step > offsetOf(positionMask)-offsetOf(pos) {
			return damaged(frameOf(segment, summaryFrame), "is a malformed summary")
		}
		pos += step
		item := Item{
			Hash: uint64(binary.LittleEndian.Uint32(hash)) | uint64(hash[4])<<32, Position: pos & positionMask,
			Size: int32(flags >> itemFlagBits), Pinned: flags&itemPinned != 0, replaced: flags&itemReplaced != 0,
		}
		if flags&itemExpires != 0 {
			deadline += r.Varint()
			item.Deadline = deadline
		}
		s.items = append(s.items, item)
	}
	if r.Bad() {
		return damaged(frameOf(segment, summaryFrame), "is a malformed summary")
	}
	return nil
}

// derive returns the labelsFrame or the summaryFrame of the entries added so far.
func (b *builder) derive(index int) frame {
	if index == labelsFrame {
		return frame{kind: kindLabels, payload: b.labels.appendTo(nil)}
	}
	return frame{kind: kindSummary, time: b.usage.Time, payload: b.appendSummary(nil)}
}

// readDerived is readFrame for a summary or labels. A damaged one is rebuilt
// each time that it is needed, until its segment is dropped; writing it back would make tables overlap.
func (l *Log) readDerived(id frameID, visit func(frame) error) error {
	err := l.readFrame(id, visit)
	if !errors.Is(err, ErrDamaged) {
		return err
	}
	var b builder
	if err := l.rebuild(&b, frameOf(id.segment(), labelsFrame-1)); err != nil {
		return err
	}
	return visit(b.derive(id.index()))
}

func (l *Log) readSummary(segment uint64, s *summary) error {
	return l.readDerived(frameOf(segment, summaryFrame), func(f frame) error { return s.parse(segment, f) })
}

// A builder makes the summary and the labels of a segment from its entries.
type builder struct {
	usage    Usage
	items    []Item  // one for each entry
	frames   []int32 // the index of each frame's first item
	replaces []Position
	labels   labels
	meta     Meta
}

func (b *builder) reset(segment uint64) {
	*b = builder{
		usage: Usage{Segment: segment, FirstDeadline: never, Due: never},
		items: b.items[:0], frames: b.frames[:0], replaces: b.replaces[:0],
		labels: b.labels, meta: b.meta,
	}
	b.labels.keys.reset()
	b.labels.others.reset()
}

// reach notes that the segment has frames up to id.
func (b *builder) reach(id frameID, time int64) {
	b.usage.Time = max(b.usage.Time, time)
	for len(b.frames) <= id.index() {
		b.frames = append(b.frames, int32(len(b.items)))
	}
}

// add takes the next entry, after reach for its frame. It reports whether the
// entry replaces one of an earlier segment. Meta is not used for an empty entry.
func (b *builder) add(pos, replaces Position, size int, meta *Meta) (earlier bool, err error) {
	if earlier = replaces != 0 && replaces-offsetOf(replaces) != pos-offsetOf(pos); earlier {
		b.replaces = append(b.replaces, replaces)
		b.usage.Replaces++
	} else if replaces != 0 {
		old := b.item(replaces)
		if old == nil {
			return false, damaged(locate(pos, b.usage.Segment), "replaces an entry that does not exist")
		}
		old.replaced = true
		if b.usage.Live -= int64(old.Size); !old.Pinned {
			b.usage.Settled--
		}
	}

	item := Item{Position: pos, Size: int32(size)}
	if size > 0 {
		item.Hash, item.Deadline, item.Pinned = meta.Hash, meta.Deadline, meta.Pinned
		if !meta.Pinned {
			b.labels.keys.add(pos, meta.KeyLabel)
			b.labels.others.add(pos, meta.Labels...)
		}
		b.usage.Bytes += int64(size)
		b.usage.keep(item)
	}
	b.items = append(b.items, item)
	return earlier, nil
}

func (b *builder) item(pos Position) *Item {
	if frame := int(offsetOf(pos) >> slotBits); frame < len(b.frames) {
		if i := int(b.frames[frame]) + slotOf(pos) - 1; i >= 0 && i < len(b.items) && b.items[i].Position == pos {
			return &b.items[i]
		}
	}
	return nil
}

// rebuild fills b from the frames of a segment up to last.
func (l *Log) rebuild(b *builder, last frameID) error {
	b.reset(last.segment())
	return l.scan(last, func(id frameID, f frame) error { return b.addFrame(id, f, l.cfg.Describe) })
}

func (b *builder) addFrame(id frameID, f frame, describe func([]byte, *Meta) error) error {
	b.reach(id, f.time)
	return eachEntry(id, f.payload, func(pos, replaces Position, entry []byte) error {
		if len(entry) > 0 {
			if err := describe(entry, &b.meta); err != nil {
				return err
			}
		}
		_, err := b.add(pos, replaces, len(entry), &b.meta)
		return err
	})
}

// Verify reads every frame of a segment, and checks its summary and labels
// against its entries.
func (l *Log) Verify(segment uint64) error {
	last := l.lastFrameOf(segment)
	if last < frameOf(segment, 0) {
		return nil
	}
	var b builder
	if err := l.rebuild(&b, last); err != nil || last.index() != labelsFrame-1 {
		return err
	}
	for _, index := range []int{labelsFrame, summaryFrame} {
		id := frameOf(segment, index)
		err := l.readFrame(id, func(f frame) error {
			want := b.derive(index).payload
			if f.kind == kindLabelsWithoutKeys {
				want = b.labels.others.appendTo(nil)
			}
			if !bytes.Equal(f.payload, want) {
				return damaged(id, "does not match the segment's entries")
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
