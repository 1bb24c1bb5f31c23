package disk

import (
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// IsWAL reports whether name is that of one of Pebble's write-ahead logs.
func IsWAL(name string) bool { return strings.HasSuffix(name, ".log") }

// smallSync is the write below which a sync's fixed cost outweighs the bytes.
const smallSync = 32 << 10

var zeros [256 << 10]byte

// A walFile keeps zeros ahead of small writes. A sync that only overwrites
// blocks needs no metadata write, and takes little more than half as long.
// Pebble reads zeros as the end of a WAL, as it does in preallocated files.
type walFile struct {
	vfs.File
	size, written, synced int64
}

func newWALFile(f vfs.File) *walFile {
	w := &walFile{File: f}
	if info, err := f.Stat(); err == nil { // the guard latches an error
		w.size = info.Size()
	}
	return w
}

func (w *walFile) Write(p []byte) (int, error) {
	w.written += int64(len(p))
	return w.File.Write(p)
}

func (w *walFile) SyncData() error {
	if w.written > w.size && w.written-w.synced < smallSync {
		if _, err := w.WriteAt(zeros[:], w.written); err != nil {
			return err
		}
		w.size = w.written + int64(len(zeros))
	}
	w.synced = w.written
	return w.File.SyncData()
}
