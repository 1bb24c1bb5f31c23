package index

import "encoding/binary"

// A Filter tells whether a set of hashes of one stripe may hold a given one. It never says
// no wrongly, and says yes wrongly about once in 2,000 times. It is a Bloom filter whose
// bits for one hash lie in one cache line. Its bytes are stored: see docs/format.md.
type Filter []byte

const (
	filterBlock      = 64
	filterBitsPerKey = 18
	// LocalBits is the width of a hash without the bits that choose its stripe.
	LocalBits = HashBits - stripeBits
)

// Local returns the part of a hash that tells it from the others of its stripe.
func Local(hash uint64) uint32 { return uint32(hash & (1<<LocalBits - 1)) }

// FilterSize returns the length of a filter for that many hashes.
func FilterSize(hashes int) int {
	return (hashes*filterBitsPerKey + 8*filterBlock - 1) / (8 * filterBlock) * filterBlock
}

// locate returns a hash's block, and six bits for each of that block's eight words.
func (f Filter) locate(local uint32) (block *[filterBlock]byte, bits uint64) {
	at := uint64(local) * uint64(len(f)/filterBlock) >> LocalBits * filterBlock
	bits = uint64(local) * 0x9e3779b97f4a7c15
	return (*[filterBlock]byte)(f[at:]), (bits ^ bits>>32) * 0xd6e8feb86659fd93 >> 16
}

// Add puts a hash into a filter that is not empty.
func (f Filter) Add(local uint32) {
	block, bits := f.locate(local)
	for word := 0; word < filterBlock; word, bits = word+8, bits>>6 {
		binary.LittleEndian.PutUint64(block[word:], binary.LittleEndian.Uint64(block[word:])|1<<(bits&63))
	}
}

// MayHold is false only for a hash that was not added.
func (f Filter) MayHold(local uint32) bool { return len(f) > 0 && f.test(local) != 0 }

// test returns 1 or 0. It has no branch on what it reads, so the processor can fetch the
// blocks of several filters at once.
func (f Filter) test(local uint32) uint64 {
	block, bits := f.locate(local)
	all := uint64(1)
	for word := 0; word < filterBlock; word, bits = word+8, bits>>6 {
		all &= binary.LittleEndian.Uint64(block[word:]) >> (bits & 63)
	}
	return all
}
