package logdb

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/wire"
)

const (
	slotBits    = 5
	frameBits   = 14
	segmentBits = 19

	// PositionBits is the width of a Position.
	PositionBits = segmentBits + frameBits + slotBits
	// MaxSegments is how many segments a log can hold at one time.
	MaxSegments = 1<<segmentBits - 2

	// NoSegment is beyond every segment.
	NoSegment = math.MaxUint64

	lastSlot = 1<<slotBits - 1 // slots count from 1, so that no position is zero

	// A sealed segment ends in these two frames, wherever its entries stop.
	labelsFrame  = 1<<frameBits - 2
	summaryFrame = 1<<frameBits - 1
	// lastDataFrame leaves room for the end frame.
	lastDataFrame = labelsFrame - 2
)

// A frameID is a frame's Pebble key: the segment's number in the high bits, and the
// frame's number within the segment in the low ones. It only ever grows.
type frameID uint64

func frameOf(segment uint64, index int) frameID { return frameID(segment<<frameBits | uint64(index)) }
func (f frameID) segment() uint64               { return uint64(f) >> frameBits }
func (f frameID) index() int                    { return int(f & (1<<frameBits - 1)) }

const keySize = 8

func (f frameID) key() []byte {
	return binary.BigEndian.AppendUint64(make([]byte, 0, keySize), uint64(f))
}

func frameOfKey(key []byte) frameID {
	if len(key) != keySize {
		return 0
	}
	return frameID(binary.BigEndian.Uint64(key))
}

// A Position names an entry: the low bits of its frameID, and its slot. It is
// short enough to share eight bytes with a hash tag, and unique among the
// segments that a log holds at one time. Zero is no position.
type Position = uint64

const positionMask = 1<<PositionBits - 1

func (f frameID) position(slot int) Position {
	return (uint64(f)<<slotBits | uint64(slot)) & positionMask
}

func slotOf(pos Position) int { return int(pos & lastSlot) }

// offsetOf returns the part of a position that lies within its segment.
func offsetOf(pos Position) uint64 { return pos & (1<<(frameBits+slotBits) - 1) }

// locate returns the frame of pos, given the log's oldest segment. A position before
// that segment wraps around, and comes out beyond the end of the log.
func locate(pos Position, oldest uint64) frameID {
	first := frameOf(oldest, 0)
	return first + frameID((pos-first.position(0))&positionMask>>slotBits)
}

// frameTarget is the size at which a frame takes no more entries. Sharing one
// Pebble key divides Pebble's work per key among them, and a read still loads
// only one block. A quarter of this size takes 15% more disk, and reads no faster.
const frameTarget = 8000

type frameKind uint8

const (
	kindEntries           frameKind = iota + 1
	kindEnd                         // follows a segment's last entry, so that a rebuild knows that it saw them all
	kindLabelsWithoutKeys           // only before format 3
	kindSummary
	kindLabels
)

// A frame is the value of one Pebble key, decrypted.
type frame struct {
	kind    frameKind
	time    int64  // the latest time given with its batch; in a summary, with its segment
	oldest  uint64 // the oldest segment that the log held
	payload []byte
}

// appendHeader appends all but the payload.
func (f frame) appendHeader(dst []byte, id frameID) []byte {
	dst = binary.LittleEndian.AppendUint64(append(dst, byte(f.kind)), uint64(f.time))
	return binary.AppendUvarint(dst, id.segment()-f.oldest)
}

func parseFrame(id frameID, data []byte) (frame, error) {
	r := wire.NewReader(data)
	f := frame{kind: frameKind(r.Byte()), time: int64(r.Uint64())}
	span := r.Uvarint()
	f.oldest, f.payload = id.segment()-span, r.Rest()
	valid := f.kind == kindEntries || f.kind == kindEnd
	switch id.index() {
	case labelsFrame:
		valid = f.kind == kindLabels || f.kind == kindLabelsWithoutKeys
	case summaryFrame:
		valid = f.kind == kindSummary
	}
	if r.Bad() || !valid || span >= id.segment() || span > MaxSegments {
		return frame{}, damaged(id, "has a malformed header")
	}
	return f, nil
}

// appendEntry appends an entry to a frame's payload.
func appendEntry(dst []byte, pos, replaces Position, entry Entry) []byte {
	distance := uint64(0)
	if replaces != 0 {
		distance = (pos - replaces) & positionMask
	}
	dst = binary.AppendUvarint(binary.AppendUvarint(dst, distance), uint64(entry.Size()))
	return append(append(dst, entry.Head...), entry.Body...)
}

// eachEntry calls visit for the entries in a frame's payload.
func eachEntry(id frameID, payload []byte, visit func(pos, replaces Position, entry []byte) error) error {
	r := wire.NewReader(payload)
	for slot := 1; r.Len() > 0; slot++ {
		pos, replaces := id.position(slot), Position(0)
		if distance := r.Uvarint(); distance != 0 {
			replaces = (pos - distance) & positionMask
		}
		entry := r.Field()
		if r.Bad() || slot > lastSlot {
			return damaged(id, "has a malformed entry")
		}
		if err := visit(pos, replaces, entry); err != nil {
			return err
		}
	}
	return nil
}

func damaged(id frameID, what string) error {
	return fmt.Errorf("%w: frame %d of segment %d %s", ErrDamaged, id.index(), id.segment(), what)
}

// A frameWriter gathers frames, encrypted if there are keys, in a Pebble batch.
type frameWriter struct {
	batch *pebble.Batch
	keys  *crypt.Keyring
	id    frameID
	buf   []byte // the frame between begin and end

	encrypter        *crypt.Encrypter
	encrypterSegment uint64
}

func newFrameWriter(db *pebble.DB, keys *crypt.Keyring) frameWriter {
	return frameWriter{batch: db.NewBatch(pebble.WithMaxRetainedSizeBytes(2 * maxBatchBytes)), keys: keys}
}

func (w *frameWriter) begin(id frameID, header frame) {
	w.id, w.buf = id, header.appendHeader(w.buf[:0], id)
}

func (w *frameWriter) end() {
	if w.keys == nil {
		_ = w.batch.Set(w.id.key(), w.buf, nil) // fails only in an indexed batch
		return
	}
	if w.encrypterSegment != w.id.segment() {
		w.encrypter, w.encrypterSegment = w.keys.NewEncrypter(), w.id.segment()
	}
	op := w.batch.SetDeferred(keySize, len(w.buf)+crypt.Overhead)
	copy(op.Key, w.id.key())
	w.encrypter.Encrypt(op.Value[:0], uint64(w.id), w.buf)
	_ = op.Finish() // fails only in an indexed batch
}

func (w *frameWriter) commit(opts *pebble.WriteOptions) error {
	defer w.batch.Reset()
	return w.batch.Commit(opts)
}

func (w *frameWriter) put(id frameID, f frame) {
	w.begin(id, f)
	w.buf = append(w.buf, f.payload...)
	w.end()
}

// putDerived adds the labels and the summary of a whole segment.
func (w *frameWriter) putDerived(b *builder, oldest uint64) {
	w.begin(frameOf(b.usage.Segment, labelsFrame), frame{kind: kindLabels, time: b.usage.Time, oldest: oldest})
	w.buf = b.labels.appendTo(w.buf)
	w.end()
	w.begin(frameOf(b.usage.Segment, summaryFrame), frame{kind: kindSummary, time: b.usage.Time, oldest: oldest})
	w.buf = b.appendSummary(w.buf)
	w.end()
}
