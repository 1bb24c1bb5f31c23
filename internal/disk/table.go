package disk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/bits"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/idem"
)

func isTable(name string) bool { return strings.HasSuffix(name, ".sst") }

// A checkedTable verifies a block's checksum before Pebble sees the block. On a mismatch
// Pebble would look for the flipped bit, by checksumming the block again for each of
// its first 327,680 bits. For a block of 4 MiB that takes minutes.
type checkedTable struct {
	vfs.File
	name string
}

// minCheckedRead tells a block from the footer. Pebble reads either with one call, and
// nothing else. Its search of a smaller block takes no time.
const minCheckedRead = 512

func (t *checkedTable) ReadAt(p []byte, offset int64) (int, error) {
	n, err := t.File.ReadAt(p, offset)
	switch {
	case errors.Is(err, io.EOF) && n < len(p):
		return n, fmt.Errorf("%w: %s ends before byte %d", idem.ErrDamaged, t.name, offset+int64(len(p)))
	case err == nil && n >= minCheckedRead && Checksum(p[:n-4]) != binary.LittleEndian.Uint32(p[n-4:]):
		return 0, fmt.Errorf("%w: the block at byte %d of %s fails its checksum", idem.ErrDamaged, offset, t.name)
	}
	return n, err
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum returns the checksum that Pebble stores for data: its CRC-32C, rotated and offset.
func Checksum(data []byte) uint32 {
	return bits.RotateLeft32(crc32.Checksum(data, castagnoli), -15) + 0xa282ead8
}
