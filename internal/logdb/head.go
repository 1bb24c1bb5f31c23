package logdb

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/internal/disk"
)

// The head file names a frame that was durable. Pebble takes a WAL or manifest
// that is missing or cut short for the trace of a crash, and opens without what
// was in it. A log that ends before its head is known to be damaged instead.
//
// The file is overwritten after each sync, within one sector, and is itself
// synced only on Close. It can lag after a power loss, but is never ahead.
const (
	headName = "HEAD"
	headSize = 8 + 8 + 4
)

func encodeHead(id uint64, last frameID) []byte {
	buf := binary.LittleEndian.AppendUint64(make([]byte, 0, headSize), id)
	buf = binary.LittleEndian.AppendUint64(buf, uint64(last))
	return binary.LittleEndian.AppendUint32(buf, crc32.ChecksumIEEE(buf))
}

func writeHead(f vfs.File, id uint64, last frameID) error {
	_, err := f.WriteAt(encodeHead(id, last), 0)
	return err
}

func (c *Config) headPath() string { return c.Disk.PathJoin(c.Dir, headName) }

func (c *Config) readHead() (frameID, error) {
	buf, err := disk.ReadFile(c.Disk, c.headPath(), headSize+1)
	if err != nil {
		return 0, classify(err)
	}
	if len(buf) != headSize || crc32.ChecksumIEEE(buf[:16]) != binary.LittleEndian.Uint32(buf[16:]) {
		return 0, fmt.Errorf("%w: %s fails its checksum", ErrDamaged, c.headPath())
	}
	if binary.LittleEndian.Uint64(buf) != c.ID {
		return 0, fmt.Errorf("%w: %s belongs to another shard or store", ErrDamaged, c.Dir)
	}
	return frameID(binary.LittleEndian.Uint64(buf[8:])), nil
}
