package salvage

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/wire"
)

// A WAL is a row of blocks, each filled with chunks. A batch is one chunk, or is cut into
// several where blocks end. A chunk's header has these fields, at these offsets. The
// checksum covers all from the type to the end of the chunk.
const (
	walBlockSize = 32 << 10

	chunkLengthAt   = 4
	chunkTypeAt     = 6
	chunkLogAt      = 7 // the WAL's number, since a reused file still holds chunks of its former life
	chunkHeaderSize = 19
)

// The types of chunk. A database's first WAL has older ones, but only an import
// writes to that, and flushes it before the log is used.
const (
	chunkTrailer = 5 // written on Close, with no checksum and the next log number
	chunkWhole   = 9
	chunkFirst   = 10
	chunkLast    = 12
)

// A chunk is a header and its payload.
type chunk []byte

func (c chunk) stored() uint32 { return binary.LittleEndian.Uint32(c) }

func (c chunk) belongsTo(log uint32) bool {
	return c[chunkTypeAt] >= chunkWhole && c[chunkTypeAt] <= chunkLast && binary.LittleEndian.Uint32(c[chunkLogAt:]) == log
}

// cutChunk returns the bytes at the start of rest that its header claims, or nil.
func cutChunk(rest []byte) chunk {
	if len(rest) < chunkHeaderSize {
		return nil
	}
	if size := chunkHeaderSize + int(binary.LittleEndian.Uint16(rest[chunkLengthAt:])); size <= len(rest) {
		return rest[:size]
	}
	return nil
}

// intactChunk returns the chunk at the start of rest, or nil.
func intactChunk(rest []byte, log uint32) chunk {
	if c := cutChunk(rest); c != nil && c.belongsTo(log) && disk.Checksum(c[chunkTypeAt:]) == c.stored() {
		return c
	}
	return nil
}

// correctedChunk is intactChunk for a chunk with one flipped bit.
func correctedChunk(rest []byte, log uint32) chunk {
	if len(rest) < chunkHeaderSize {
		return nil
	}
	// The length is not under the checksum.
	if Search(rest[chunkLengthAt:chunkTypeAt], func() bool { return intactChunk(rest, log) != nil }) {
		return cutChunk(rest)
	}
	if c := slices.Clone(cutChunk(rest)); c != nil && correct(c[chunkTypeAt:], c.stored()) && c.belongsTo(log) {
		return c
	}
	return nil
}

// skipDamage returns rest from its next intact chunk on.
func skipDamage(rest []byte, log uint32) []byte {
	number := binary.LittleEndian.AppendUint32(nil, log)
	for len(rest) > chunkHeaderSize {
		at := bytes.Index(rest[1+chunkLogAt:], number)
		if at < 0 {
			break
		}
		if rest = rest[1+at:]; intactChunk(rest, log) != nil {
			return rest
		}
	}
	return nil
}

// readWAL returns where the last whole batch ends.
func (f *File) readWAL(data []byte, log uint32) (end int) {
	trailer := binary.LittleEndian.AppendUint32(append(make([]byte, chunkTypeAt), chunkTrailer), log+1)
	f.ClosedEmpty = bytes.HasPrefix(data, trailer)

	var batch []byte // the chunks of a batch so far
	for start := 0; start < len(data); start += walBlockSize {
		block := data[start:min(start+walBlockSize, len(data))]
		for rest := block; len(rest) >= chunkHeaderSize; {
			c := intactChunk(rest, log)
			if c == nil {
				if c = correctedChunk(rest, log); c == nil {
					f.readBatch(batch)
					batch, rest = nil, skipDamage(rest, log)
					continue
				}
				f.Corrected++
			}
			rest = rest[len(c):]

			kind := c[chunkTypeAt]
			if kind == chunkWhole || kind == chunkFirst {
				batch = []byte{}
			}
			if batch != nil { // without its start, the rest of a batch cannot be parsed
				batch = append(batch, c[chunkHeaderSize:]...)
			}
			if kind == chunkWhole || kind == chunkLast {
				f.readBatch(batch)
				if batch != nil {
					batch, end = nil, start+len(block)-len(rest)
				}
			}
		}
	}
	f.readBatch(batch)
	return end
}

// readBatch takes the records of a batch, or of as much of its start as there is.
// Pebble's own parser would read past the end of one that is cut short.
func (f *File) readBatch(batch []byte) {
	r := wire.NewReader(batch)
	sequence := r.Uint64()
	r.Bytes(4) // the number of records
	for ; r.Byte() == byte(pebble.InternalKeyKindSet); sequence++ {
		key, value := r.Field(), r.Field()
		if r.Bad() {
			return
		}
		f.add(key, value, sequence)
	}
}
