package logdb

import (
	"encoding/binary"
	"fmt"

	"github.com/idemkv/idemkv/internal/wire"
)

// frameTarget is the size at which a frame takes no more entries. Sharing one
// Pebble key divides Pebble's work per key among them, and a read still loads
// only one block.
const frameTarget = 2100

type frameKind uint8

const (
	kindEntries frameKind = iota + 1
	kindEnd               // follows a stretch's last entry, so that a rebuild knows that it saw them all
	kindLabels
	kindSummary
)

// A frame is the value of one Pebble key, decrypted.
type frame struct {
	kind    frameKind
	time    int64  // the latest time given with its batch; of a summary, with its stretch
	floor   uint64 // the oldest stretch that the log held
	payload []byte
}

// appendHeader appends all but the payload.
func (f frame) appendHeader(dst []byte, id frameID) []byte {
	dst = binary.LittleEndian.AppendUint64(append(dst, byte(f.kind)), uint64(f.time))
	return binary.AppendUvarint(dst, id.stretch()-f.floor)
}

func parseFrame(id frameID, data []byte) (frame, error) {
	r := wire.NewReader(data)
	f := frame{kind: frameKind(r.Byte()), time: int64(r.Uint64())}
	span := r.Uvarint()
	f.floor, f.payload = id.stretch()-span, r.Rest()
	valid := f.kind == kindEntries || f.kind == kindEnd
	switch id.index() {
	case labelsFrame:
		valid = f.kind == kindLabels
	case summaryFrame:
		valid = f.kind == kindSummary
	}
	if r.Bad() || !valid || span >= id.stretch() || span > MaxStretches {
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
	return fmt.Errorf("%w: frame %d of stretch %d %s", ErrDamaged, id.index(), id.stretch(), what)
}
