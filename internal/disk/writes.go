package disk

import (
	"bufio"
	"errors"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// IsWAL reports whether name is that of one of Pebble's write-ahead logs.
func IsWAL(name string) bool { return strings.HasSuffix(name, ".log") }

// smallSync is the size of write below which a sync's fixed cost outweighs the bytes.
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

// tableBuffer is the size of the writes to a table. Pebble's own are one block
// long, which costs the kernel several times as much per byte.
const tableBuffer = 64 << 10

var tableBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, tableBuffer) }}

// A bufferedFile is a table that is being written, front to back.
type bufferedFile struct {
	vfs.File
	buffer *bufio.Writer
}

func newBufferedFile(f vfs.File) *bufferedFile {
	buffer := tableBuffers.Get().(*bufio.Writer)
	buffer.Reset(&yieldingWriter{file: f, began: time.Now()})
	return &bufferedFile{f, buffer}
}

func (f *bufferedFile) Write(p []byte) (int, error) { return f.buffer.Write(p) }
func (f *bufferedFile) Sync() error                 { return errors.Join(f.buffer.Flush(), f.File.Sync()) }
func (f *bufferedFile) SyncData() error             { return errors.Join(f.buffer.Flush(), f.File.SyncData()) }

// SyncTo never claims a full sync, since the buffer was not part of it.
func (f *bufferedFile) SyncTo(length int64) (bool, error) {
	_, err := f.File.SyncTo(length)
	return false, err
}

func (f *bufferedFile) Close() error {
	err := errors.Join(f.buffer.Flush(), f.File.Close())
	f.buffer.Reset(nil)
	tableBuffers.Put(f.buffer)
	f.buffer = nil
	return err
}

// A yieldingWriter yields its core to other threads after each write. Linux often wakes the thread
// that syncs the WAL on the core that is writing a table, where it would wait for
// the rest of a time slice, and every caller with it.
//
// It yields for at most a quarter of its time, since another process may take the core.
type yieldingWriter struct {
	file    io.Writer
	began   time.Time
	yielded time.Duration
}

func (w *yieldingWriter) Write(p []byte) (int, error) {
	n, err := w.file.Write(p)
	if before := time.Since(w.began); w.yielded < before/4 {
		yieldCore()
		w.yielded += time.Since(w.began) - before
	}
	return n, err
}
