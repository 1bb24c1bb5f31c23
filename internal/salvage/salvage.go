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
	// AfterDamage is set if the file has unreadable bytes just before the record.
	AfterDamage bool
}

// A File is what could be read of a table or a WAL.
type File struct {
	Records   []Record
	Size      int64
	Corrected int // flipped bits
	// EndsCleanly is set for a WAL with nothing unreadable after its last record.
	EndsCleanly bool

	skipped bool // bytes were skipped since the last record
}

func (f *File) add(key, value []byte, sequence uint64) {
	f.Records = append(f.Records, Record{key, value, sequence, f.skipped})
	f.skipped = false
}

// ParseName returns the number of a table or a WAL. For any other file, ok is false.
func ParseName(name string) (number uint64, isWAL, ok bool) {
	digits, kind, _ := strings.Cut(name, ".")
	number, err := strconv.ParseUint(digits, 10, 64)
	return number, kind == "log", err == nil && (kind == "log" || kind == "sst")
}

// Read reads a table or a WAL. Bytes that the disk does not return count as damage.
func Read(fsys vfs.FS, path string) (*File, error) {
	data, whole, err := readSectors(fsys, path)
	if err != nil {
		return nil, err
	}
	f := &File{Size: int64(len(data))}
	if number, isWAL, _ := ParseName(fsys.PathBase(path)); isWAL {
		f.readWAL(data, uint32(number))
		f.EndsCleanly = f.EndsCleanly && whole
	} else {
		f.readTable(data)
	}
	return f, nil
}

// IsPassing reports whether err is the fault of the process rather than of the file.
// Such a file is not lost: it can be read by another user, or later.
func IsPassing(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM)
}

// sectorSize is the least that a failed read loses, since Linux reads whole pages.
const sectorSize = 4 << 10

// readSectors returns a file's bytes, with zeros for those that cannot be read.
func readSectors(fsys vfs.FS, path string) (data []byte, whole bool, err error) {
	lost := func(err error) ([]byte, bool, error) {
		if IsPassing(err) {
			return nil, false, err
		}
		return nil, false, nil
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
		return data, true, nil
	}
	for at := 0; at < len(data); at += sectorSize {
		sector := data[at:min(at+sectorSize, len(data))]
		n, err := f.ReadAt(sector, int64(at))
		if IsPassing(err) {
			return nil, false, err
		}
		clear(sector[n:])
	}
	return data, false, nil
}
