package disk

import (
	"bufio"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
)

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

// A yieldingWriter offers its core after each write. Linux often wakes the thread
// that syncs the WAL on the core that is writing a table, where it would wait for
// the rest of a time slice, and every caller with it.
//
// It gives up at most a quarter of its time, since another process may take the offer.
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
