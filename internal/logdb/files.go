package logdb

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/internal/disk"
)

// This file looks after the log's directory where Pebble does not.

// The head file names a frame that was durable, so a log that ends before that frame
// is damaged. Pebble alone cannot tell: it takes a WAL or manifest that is missing or
// cut short for the result of a crash, and opens without what was in it.
//
// The file is overwritten after each sync, within one sector, and is itself
// synced only on Close. It can lag after a power loss, but is never ahead.
const (
	HeadName = "HEAD" // in the log's directory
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

func (c *Config) headPath() string { return c.Disk.PathJoin(c.Dir, HeadName) }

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

func (l *Log) tables() (tables []pebble.SSTableInfo, err error) {
	err = l.use(func() error {
		levels, err := l.db.SSTables()
		tables = slices.Concat(levels...)
		return err
	})
	return tables, err
}

// lastFlushed returns the last frame that is in a table.
func (l *Log) lastFlushed() (last frameID, err error) {
	tables, err := l.tables()
	for _, table := range tables {
		last = max(last, frameOfKey(table.Largest.UserKey))
	}
	return last, err
}

// removeLeftovers deletes the tables and manifests of earlier tries to open the log. Pebble does
// that only after it has opened, so on a full disk they would take the room that opening needs.
//
// They are the ones that are newer than every table and WAL in use. An older table may be
// one that was dropped by an edit to the manifest which has not reached the disk.
func (l *Log) removeLeftovers() error {
	fsys, dir := l.cfg.Disk, l.cfg.Dir
	_ = disk.SyncDir(fsys, dir) // so that the manifest in use is the one on disk; the guard latches errors
	tables, err := l.tables()
	if err != nil {
		return err
	}
	names, err := fsys.List(dir)
	if err != nil {
		return err
	}
	db, err := pebble.Peek(dir, fsys)
	if err != nil {
		return err
	}
	var newest uint64
	for _, table := range tables {
		newest = max(newest, uint64(table.BackingSSTNum))
	}
	for _, name := range names {
		newest = max(newest, fileNumber(name, "", ".log"))
	}
	for _, name := range names {
		if max(fileNumber(name, "", ".sst"), fileNumber(name, "MANIFEST-", "")) > newest && name != fsys.PathBase(db.ManifestFilename) {
			_ = fsys.Remove(fsys.PathJoin(dir, name))
		}
	}
	return fsys.Err()
}

// fileNumber returns the number between prefix and suffix in name, or zero.
func fileNumber(name, prefix, suffix string) uint64 {
	number, _ := strconv.ParseUint(strings.TrimSuffix(strings.TrimPrefix(name, prefix), suffix), 10, 64)
	return number
}

// maxSmallTables is how many tables the active segment may have on top of one for each MiB.
const maxSmallTables = 16

// Untidy returns the segments that are worth rewriting after Open or Resume, oldest first.
//
// Each of those adds a small table to the active segment, which goes only when that is dropped.
// And a table that Resume has cut still holds the frames that were taken back, beside
// others with their numbers, which would mislead a salvage.
func (l *Log) Untidy() (cut, fragmented []uint64) {
	tables, _ := l.tables() // without a list there is nothing to tidy
	segments := l.Segments()
	active, inActive := segments[len(segments)-1], int64(0)
	for _, table := range tables {
		segment := frameOfKey(table.Smallest.UserKey).segment()
		if segment == active.Segment {
			inActive++
		}
		if table.Virtual {
			cut = append(cut, segment)
		}
	}
	if inActive > maxSmallTables+active.Bytes>>20 {
		fragmented = []uint64{active.Segment}
	}
	slices.Sort(cut)
	return slices.Compact(cut), fragmented
}
