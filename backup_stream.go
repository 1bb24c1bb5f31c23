package idemkv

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
)

// A backup is one stream, so that Open cannot mistake it for a store:
// backupMagic, then chunks, then the SHA-256 of all that. docs/format.md has the layout.
const backupMagic = "idemkv backup\n"

// A chunkHeader precedes each chunk's data. The first chunk is the descriptor,
// with the backup's time for a number, and the last has the number zero.
type chunkHeader struct {
	shard  uint8
	number uint64
	size   uint32
}

const chunkHeaderSize = 1 + 8 + 4

func writeChunk(out *bufio.Writer, shard int, number uint64, data []byte) error {
	header := binary.LittleEndian.AppendUint64(append(out.AvailableBuffer(), byte(shard)), number)
	_, _ = out.Write(binary.LittleEndian.AppendUint32(header, uint32(len(data))))
	_, err := out.Write(data)
	return err
}

// A backupReader reads what Backup wrote.
type backupReader struct {
	source *bufio.Reader
	sum    hash.Hash
	data   bytes.Buffer
}

func newBackupReader(r io.Reader) (*backupReader, error) {
	b := &backupReader{source: bufio.NewReaderSize(r, 1<<20), sum: sha256.New()}
	magic, err := b.read(len(backupMagic))
	if errors.Is(err, ErrDamaged) || err == nil && string(magic) != backupMagic {
		return nil, fmt.Errorf("%w: the input is not an idemkv backup (decompress it first, if it is compressed)", ErrInvalid)
	}
	return b, err
}

// read returns bytes that are valid until the next call. It allocates as they
// arrive, so a damaged size costs no more memory than the input has bytes.
func (b *backupReader) read(n int) ([]byte, error) {
	b.data.Reset()
	if _, err := io.CopyN(&b.data, b.source, int64(n)); errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("%w: the backup is cut short", ErrDamaged)
	} else if err != nil {
		return nil, fmt.Errorf("reading the backup: %w", err)
	}
	b.sum.Write(b.data.Bytes())
	return b.data.Bytes(), nil
}

func (b *backupReader) next() (chunkHeader, []byte, error) {
	raw, err := b.read(chunkHeaderSize)
	if err != nil {
		return chunkHeader{}, nil, err
	}
	h := chunkHeader{raw[0], binary.LittleEndian.Uint64(raw[1:]), binary.LittleEndian.Uint32(raw[9:])}
	if h.size > 2*idem.ResultBytesLimit {
		return h, nil, fmt.Errorf("%w: the backup has a chunk of %d bytes", ErrDamaged, h.size)
	}
	data, err := b.read(int(h.size))
	return h, data, err
}

// checkSum follows the last chunk.
func (b *backupReader) checkSum() error {
	want := b.sum.Sum(nil)
	got, err := b.read(len(want))
	if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("%w: the backup fails its checksum", ErrDamaged)
	}
	if _, peekErr := b.source.Peek(1); err == nil && peekErr == nil {
		return fmt.Errorf("%w: the backup is followed by other data", ErrDamaged)
	}
	return err
}
