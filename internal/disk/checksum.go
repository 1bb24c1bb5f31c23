package disk

import (
	"hash/crc32"
	"math/bits"
)

// Castagnoli is the table of Pebble's CRC.
var Castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Pebble stores a CRC rotated, and with a constant added.
const (
	maskRotation = 17
	maskConstant = 0xa282ead8
)

// Mask turns a CRC into the checksum that Pebble stores.
func Mask(crc uint32) uint32 { return bits.RotateLeft32(crc, maskRotation) + maskConstant }

// Unmask undoes Mask.
func Unmask(stored uint32) uint32 { return bits.RotateLeft32(stored-maskConstant, -maskRotation) }

// Checksum returns the checksum that Pebble stores for data.
func Checksum(data []byte) uint32 { return Mask(crc32.Checksum(data, Castagnoli)) }
