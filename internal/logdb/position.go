package logdb

import "encoding/binary"

const (
	slotBits    = 5
	frameBits   = 14
	stretchBits = 19

	// PositionBits is the width of a Position.
	PositionBits = stretchBits + frameBits + slotBits
	// MaxStretches is how many stretches a log can hold at one time.
	MaxStretches = 1<<stretchBits - 2

	lastSlot = 1<<slotBits - 1 // slots count from 1, so that no position is zero

	// A sealed stretch ends in these two frames, wherever its entries stop.
	labelsFrame  = 1<<frameBits - 2
	summaryFrame = 1<<frameBits - 1
	// lastDataFrame leaves room for the end frame.
	lastDataFrame = labelsFrame - 2
)

// A frameID is a stretch's number above a frame's number within it. It is the
// frame's Pebble key, and only ever grows.
type frameID uint64

func frameOf(stretch uint64, index int) frameID { return frameID(stretch<<frameBits | uint64(index)) }
func (f frameID) stretch() uint64               { return uint64(f) >> frameBits }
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
// stretches that a log holds at one time. Zero is no position.
type Position = uint64

const positionMask = 1<<PositionBits - 1

func (f frameID) position(slot int) Position {
	return (uint64(f)<<slotBits | uint64(slot)) & positionMask
}

func slotOf(pos Position) int { return int(pos & lastSlot) }

// offsetOf returns the part of a position that lies within its stretch.
func offsetOf(pos Position) uint64 { return pos & (1<<(frameBits+slotBits) - 1) }

// locate returns the frame of pos in a log whose oldest stretch is floor. A
// position that was dropped comes out beyond the end of the log.
func locate(pos Position, floor uint64) frameID {
	first := frameOf(floor, 0)
	return first + frameID((pos-first.position(0))&positionMask>>slotBits)
}
