// Package backupfile writes and reads backups. A backup is one stream, so that Open cannot
// mistake it for a store: a magic line, then chunks, then the SHA-256 of all that.
package backupfile

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/storedir"
)

const (
	magic           = "idemkv backup\n"
	chunkHeaderSize = 1 + 8 + 4 // shard, number and size
)

// A Chunk is one frame of a shard's log. The first chunk is the descriptor instead,
// with the backup's time as its number. The last is empty, and has the number zero.
type Chunk struct {
	Shard  int
	Number uint64
	Data   []byte
}

// A Writer writes a backup. After an error it writes nothing more, and Close reports that error.
type Writer struct {
	dst io.Writer
	sum hash.Hash
	out *bufio.Writer
}

// NewWriter begins a backup that was taken at a store time.
func NewWriter(dst io.Writer, taken int64, desc *storedir.Descriptor) *Writer {
	w := &Writer{dst: dst, sum: sha256.New()}
	w.out = bufio.NewWriterSize(io.MultiWriter(dst, w.sum), 1<<20)
	_, _ = w.out.WriteString(magic)
	_ = w.Add(Chunk{Number: uint64(taken), Data: desc.Encode()})
	return w
}

// Add writes a chunk.
func (w *Writer) Add(c Chunk) error {
	header := binary.LittleEndian.AppendUint64(append(w.out.AvailableBuffer(), byte(c.Shard)), c.Number)
	_, _ = w.out.Write(binary.LittleEndian.AppendUint32(header, uint32(len(c.Data))))
	_, err := w.out.Write(c.Data)
	return err
}

// Close writes the last chunk and the checksum.
func (w *Writer) Close() error {
	_ = w.Add(Chunk{})
	err := w.out.Flush()
	if err == nil {
		_, err = w.dst.Write(w.sum.Sum(nil))
	}
	return err
}

// A Reader reads a backup. None of it can be trusted until CheckSum has passed.
type Reader struct {
	Taken      int64 // in store time
	Descriptor storedir.Descriptor

	source *bufio.Reader
	sum    hash.Hash
	data   bytes.Buffer
}

// NewReader reads a backup up to its first frame.
func NewReader(src io.Reader) (*Reader, error) {
	r := &Reader{source: bufio.NewReaderSize(src, 1<<20), sum: sha256.New()}
	line, err := r.read(len(magic))
	if errors.Is(err, idem.ErrDamaged) || err == nil && string(line) != magic {
		return nil, fmt.Errorf("%w: the input is not an idemkv backup (decompress it first, if it is compressed)", idem.ErrInvalid)
	} else if err != nil {
		return nil, err
	}
	first, err := r.Next()
	if err != nil {
		return nil, err
	}
	r.Taken = int64(first.Number)
	r.Descriptor, err = storedir.DecodeDescriptor(first.Data)
	return r, err
}

// read returns bytes that are valid until the next call. It allocates as they
// arrive, so a damaged size costs no more memory than the input has bytes.
func (r *Reader) read(n int) ([]byte, error) {
	r.data.Reset()
	if _, err := io.CopyN(&r.data, r.source, int64(n)); errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("%w: the backup is cut short", idem.ErrDamaged)
	} else if err != nil {
		return nil, fmt.Errorf("reading the backup: %w", err)
	}
	r.sum.Write(r.data.Bytes())
	return r.data.Bytes(), nil
}

// Next returns the next chunk, whose data is valid until the next call.
func (r *Reader) Next() (c Chunk, err error) {
	header, err := r.read(chunkHeaderSize)
	if err != nil {
		return c, err
	}
	c.Shard, c.Number = int(header[0]), binary.LittleEndian.Uint64(header[1:])
	size := binary.LittleEndian.Uint32(header[9:])
	if size > 2*idem.ResultBytesLimit {
		return c, fmt.Errorf("%w: the backup has a chunk of %d bytes", idem.ErrDamaged, size)
	}
	c.Data, err = r.read(int(size))
	return c, err
}

// CheckSum reads what follows the last chunk, and checks the whole backup against it.
func (r *Reader) CheckSum() error {
	want := r.sum.Sum(nil)
	got, err := r.read(len(want))
	if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("%w: the backup fails its checksum", idem.ErrDamaged)
	}
	if _, peekErr := r.source.Peek(1); err == nil && peekErr == nil {
		return fmt.Errorf("%w: the backup is followed by other data", idem.ErrDamaged)
	}
	return err
}
