package salvage

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/sstable"
	"github.com/cockroachdb/pebble/v2/sstable/block"
	"github.com/cockroachdb/pebble/v2/sstable/colblk"

	"github.com/idemkv/idemkv/internal/disk"
)

// A table is its data blocks, an index of them, blocks about the table itself, and a footer that
// points to the index. Each block ends in a byte for its compression, and a checksum.
const checksumSize = 4

var (
	keySchema = colblk.DefaultKeySchema(pebble.DefaultComparer, 16)
	// A data block has this version and number of columns, after four bytes for its longest key.
	dataBlockSignature = []byte{1, 7, 0}
)

func (f *File) readTable(data []byte) {
	handles := f.readIndex(data)
	if handles == nil {
		handles = findBlocks(data)
	}
	for _, h := range handles {
		f.readDataBlock(f.readBlock(data, h))
	}
}

// readIndex returns the places of the data blocks, or nil. The footer's own checksum is
// not needed, because a wrong place for the index would fail the checksum of the index.
func (f *File) readIndex(data []byte) (handles []block.Handle) {
	footer := len(data) - sstable.TableFormatPebblev7.FooterSize()
	if footer < 0 {
		return nil
	}
	// The footer begins with the kind of checksum, and the offset and length of two blocks.
	var fields [4]uint64
	rest := bytes.NewReader(data[footer+1:])
	for i := range fields {
		fields[i], _ = binary.ReadUvarint(rest)
	}
	index := f.readBlock(data, block.Handle{Offset: fields[2], Length: fields[3]})
	decoded := index != nil && survives(func() {
		var it colblk.IndexIter
		if it.Init(pebble.DefaultComparer, index, block.NoTransforms) != nil {
			return
		}
		for ok := it.First(); ok; ok = it.Next() {
			if h, err := it.BlockHandleWithProperties(); err == nil {
				handles = append(handles, h.Handle)
			}
		}
	})
	if !decoded {
		return nil
	}
	return handles
}

// findBlocks does without the index, up to the first damaged block. A block ends where
// the checksum of its bytes so far is what comes next.
func findBlocks(data []byte) (handles []block.Handle) {
	start, crc := 0, ^uint32(0)
	for at := 0; at+block.TrailerLen <= len(data); at++ {
		crc = disk.Castagnoli[byte(crc)^data[at]] ^ crc>>8
		compression := block.CompressionIndicator(data[at])
		if isKnown(compression) && disk.Mask(^crc) == binary.LittleEndian.Uint32(data[at+1:]) {
			handles = append(handles, block.Handle{Offset: uint64(start), Length: uint64(at - start)})
			at += checksumSize
			start, crc = at+1, ^uint32(0)
		}
	}
	return handles
}

func isKnown(c block.CompressionIndicator) bool {
	// Pebble falls back on Snappy for a block that is too large for MinLZ.
	return c == block.NoCompressionIndicator || c == block.MinLZCompressionIndicator || c == block.SnappyCompressionIndicator
}

// readBlock returns a block decompressed and aligned, as Pebble's decoders need it, or nil.
func (f *File) readBlock(data []byte, h block.Handle) []byte {
	if size := uint64(len(data)); h.Offset > size || h.Length > size || h.Offset+h.Length+block.TrailerLen > size {
		return nil
	}
	covered := data[h.Offset:][:h.Length+1]
	if stored := binary.LittleEndian.Uint32(data[h.Offset+h.Length+1:]); disk.Checksum(covered) != stored {
		if covered = slices.Clone(covered); !correct(covered, stored) {
			return nil
		}
		f.Corrected++
	}
	compression, compressed := block.CompressionIndicator(covered[h.Length]), covered[:h.Length]
	if !isKnown(compression) {
		return nil
	}
	size, err := block.DecompressedLen(compression, compressed)
	if err != nil {
		return nil
	}
	plain := make([]byte, size)
	if block.DecompressInto(compression, compressed, plain) != nil {
		return nil
	}
	return plain
}

// readDataBlock takes a block's records, if it is a data block.
func (f *File) readDataBlock(data []byte) {
	if len(data) <= 4 || !bytes.HasPrefix(data[4:], dataBlockSignature) {
		return
	}
	survives(func() {
		var decoder colblk.DataBlockDecoder
		var it colblk.DataBlockIter
		decoder.Init(&keySchema, data)
		it.InitOnce(&keySchema, pebble.DefaultComparer, nil)
		_ = it.Init(&decoder, block.NoTransforms) // never fails
		for kv := it.First(); kv != nil; kv = it.Next() {
			if kv.Kind() == pebble.InternalKeyKindSet {
				f.add(slices.Clone(kv.K.UserKey), kv.InPlaceValue(), uint64(kv.SeqNum()))
			}
		}
	})
}

// survives reports whether decode returns. Pebble's decoders panic on a malformed block.
func survives(decode func()) (ok bool) {
	defer func() { ok = recover() == nil }()
	decode()
	return
}
