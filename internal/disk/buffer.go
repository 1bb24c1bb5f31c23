package disk

import (
	"bufio"
	"errors"
	"sync"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// tableBuffer is the size of the writes to a table. Pebble's own are one block
// long, which costs the kernel several times as much per byte.
const tableBuffer = 256 << 10

var tableBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, tableBuffer) }}

// A bufferedFile is a table that is being written, front to back.
type bufferedFile struct {
	vfs.File
	buffer *bufio.Writer
}

func newBufferedFile(f vfs.File) *bufferedFile {
	buffer := tableBuffers.Get().(*bufio.Writer)
	buffer.Reset(f)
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
