package logdb

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/idemkv/idemkv/internal/wire"
)

// An Item is a summary's line about one entry.
type Item struct {
	Hash     uint64
	Position Position
	Deadline int64
	Size     int32
	Pinned   bool
	replaced bool // by a later entry of the same stretch
}

// A summary is all that a restart needs of a stretch.
type summary struct {
	time  int64
	bytes int64
	items []Item     // without empty entries and replaced pinned ones, which are half of a log
	ends  []Position // entries of earlier stretches that this one replaces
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
	dst = binary.AppendUvarint(dst, uint64(len(b.ends)))
	for _, pos := range b.ends {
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
func (s *summary) parse(stretch uint64, f frame) error {
	r := wire.NewReader(f.payload)
	s.time, s.bytes, s.items, s.ends = f.time, int64(r.Uvarint()), s.items[:0], s.ends[:0]
	for range r.Count() {
		s.ends = append(s.ends, r.Uvarint())
	}
	s.items = slices.Grow(s.items, r.Len()/usualItemSize)
	pos, deadline := frameOf(stretch, 0).position(0), int64(0)
	for r.Len() > 0 {
		hash := r.Bytes(hashSize)
		pos += r.Uvarint()
		flags := r.Uvarint()
		if r.Bad() {
			break
		}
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
		return damaged(frameOf(stretch, summaryFrame), "is a malformed summary")
	}
	return nil
}

// summaryFrame returns the frame that sealing the stretch would write.
func (b *builder) summaryFrame() frame {
	return frame{kind: kindSummary, time: b.usage.Time, payload: b.appendSummary(nil)}
}

// derive returns a sealed stretch's summary or labels, made from its entries.
func (l *Log) derive(id frameID) (frame, error) {
	var b builder
	if err := l.rebuild(&b, frameOf(id.stretch(), labelsFrame-1)); err != nil {
		return frame{}, err
	}
	if id.index() == labelsFrame {
		return frame{kind: kindLabels, payload: b.appendLabels(nil)}, nil
	}
	return b.summaryFrame(), nil
}

// readDerived is readFrame for a summary or labels. A damaged one is rebuilt
// each time that it is needed; writing it back would make tables overlap.
func (l *Log) readDerived(id frameID, visit func(frame) error) error {
	err := l.readFrame(id, visit)
	if !errors.Is(err, ErrDamaged) {
		return err
	}
	l.cfg.Logger.Warn("idemkv: rebuilding a damaged summary", "dir", l.cfg.Dir, "stretch", id.stretch())
	f, err := l.derive(id)
	if err != nil {
		return err
	}
	return visit(f)
}

func (l *Log) readSummary(stretch uint64, s *summary) error {
	return l.readDerived(frameOf(stretch, summaryFrame), func(f frame) error { return s.parse(stretch, f) })
}
