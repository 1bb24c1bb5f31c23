// Package salvage reads what is left in one of Pebble's tables or write-ahead logs.
// Pebble's own readers need a manifest, and stop at the first bad checksum. These need
// only the file, correct single flipped bits, and go on past what they cannot correct.
//
// They know only the formats that package logdb has Pebble write.
package salvage

import (
	"errors"
	"io"
	"io/fs"
	"math"
	"strconv"
	"strings"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// A Record is a key that Pebble was told to set.
type Record struct {
	Key, Value []byte
	// Sequence is Pebble's sequence number, which grows by one with each record.
	Sequence uint64
}

// A File is what could be read of a table or a WAL.
type File struct {
	Records   []Record
	Size      int64
	Corrected int // flipped bits
	// UnreadableTail is set for a WAL if the disk does not return some bytes after its last whole batch.
	UnreadableTail bool
	// ClosedEmpty is set for a WAL that was closed before it took a record.
	ClosedEmpty bool
}

func (f *File) add(key, value []byte, sequence uint64) {
	f.Records = append(f.Records, Record{key, value, sequence})
}

// ParseName returns the number of a table or a WAL. For any other file, ok is false.
func ParseName(name string) (number uint64, isWAL, ok bool) {
	digits, kind, _ := strings.Cut(name, ".")
	number, err := strconv.ParseUint(digits, 10, 64)
	return number, kind == "log", err == nil && (kind == "log" || kind == "sst")
}

// Read reads a table or a WAL. Bytes that the disk does not return count as damage.
func Read(fsys vfs.FS, path string) (*File, error) {
	data, unreadableTo, err := readSectors(fsys, path)
	if err != nil {
		return nil, err
	}
	f := &File{Size: int64(len(data))}
	if number, isWAL, _ := ParseName(fsys.PathBase(path)); isWAL {
		f.UnreadableTail = f.readWAL(data, uint32(number)) < unreadableTo
	} else {
		f.readTable(data)
	}
	return f, nil
}

// IsPassing reports whether err is temporary: the fault of the process rather than of the file.
// Such a file is not lost: it can be read by another user, or later.
func IsPassing(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM)
}

// sectorSize is the least that a failed read loses, since Linux reads whole pages.
const sectorSize = 4 << 10

// readSectors returns a file's bytes, with zeros for those that cannot be read, and where the last of those ends.
func readSectors(fsys vfs.FS, path string) (data []byte, unreadableTo int, err error) {
	lost := func(err error) ([]byte, int, error) {
		if IsPassing(err) {
			return nil, 0, err
		}
		return nil, math.MaxInt, nil
	}
	f, err := fsys.Open(path)
	if err != nil {
		return lost(err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return lost(err)
	}
	data = make([]byte, info.Size())
	if _, err := io.ReadFull(f, data); err == nil {
		return data, 0, nil
	}
	for at := 0; at < len(data); at += sectorSize {
		sector := data[at:min(at+sectorSize, len(data))]
		n, err := f.ReadAt(sector, int64(at))
		if IsPassing(err) {
			return nil, 0, err
		}
		if clear(sector[n:]); n < len(sector) {
			unreadableTo = at + len(sector)
		}
	}
	return data, unreadableTo, nil
}
