package salvage

import (
	"hash/crc32"
	"math/bits"

	"github.com/idemkv/idemkv/internal/disk"
)

// MaxCorrectable is the most bytes under one checksum in which a bit is corrected. Random
// damage to n bytes looks like one flipped bit in 8n of 2^32 cases: here, one in 8,192.
const MaxCorrectable = 64 << 10

// correct is for data that fails its stored checksum. It reports whether one flipped bit,
// in either of them, explains that. If the bit is in data, it flips it back.
//
// A CRC is linear, so the difference between the two checksums depends only on how far the
// bit is from the end. One more step of the CRC gives the difference for the bit before.
func correct(data []byte, stored uint32) bool {
	if len(data) > MaxCorrectable {
		return false
	}
	computed := disk.Checksum(data)
	if bits.OnesCount32(computed^stored) == 1 {
		return true
	}
	syndrome, difference := disk.Unmask(computed)^disk.Unmask(stored), uint32(1)
	for bit := 8*len(data) - 1; bit >= 0; bit-- {
		if difference = difference>>1 ^ difference&1*crc32.Castagnoli; difference == syndrome {
			data[bit/8] ^= 1 << (bit % 8)
			return true
		}
	}
	return false
}

// Search flips each bit of data in turn until valid accepts it, and reports whether
// it did. It takes quadratic time, and is for small files with a checksum of their own.
func Search(data []byte, valid func() bool) bool {
	if len(data) > MaxCorrectable {
		return false
	}
	for bit := range 8 * len(data) {
		if data[bit/8] ^= 1 << (bit % 8); valid() {
			return true
		}
		data[bit/8] ^= 1 << (bit % 8)
	}
	return false
}
