// Package wire reads and writes the varints and length-prefixed fields that
// all of the store's binary formats are made of.
package wire

import "encoding/binary"

// AppendField appends field behind its length.
func AppendField[T string | []byte](dst []byte, field T) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(field))), field...)
}

// A Reader consumes a buffer from the front. A read that does not fit returns
// zero and marks the Reader as bad, so a decoder checks once, at its end.
type Reader struct {
	buf []byte
	off int
	bad bool
}

// NewReader returns a Reader whose results alias buf.
func NewReader(buf []byte) Reader { return Reader{buf: buf} }

// Bad reports whether any read has failed.
func (r *Reader) Bad() bool { return r.bad }

// Len returns the number of unread bytes.
func (r *Reader) Len() int { return len(r.buf) - r.off }

func (r *Reader) fail() {
	r.off, r.bad = len(r.buf), true
}

// Bytes returns the next n bytes.
func (r *Reader) Bytes(n uint64) []byte {
	if n > uint64(r.Len()) {
		r.fail()
		return nil
	}
	start := r.off
	r.off += int(n)
	return r.buf[start:r.off:r.off]
}

// Field returns what AppendField wrote.
func (r *Reader) Field() []byte {
	// Nearly every length takes one byte, and this spares those two calls.
	if rest := r.buf[r.off:]; len(rest) > 0 && rest[0] < 0x80 && int(rest[0]) < len(rest) {
		end := 1 + int(rest[0])
		r.off += end
		return rest[1:end:end]
	}
	return r.Bytes(r.Uvarint())
}

// Rest returns all unread bytes.
func (r *Reader) Rest() []byte { return r.Bytes(uint64(r.Len())) }

// Byte returns the next byte.
func (r *Reader) Byte() byte {
	if b := r.Bytes(1); b != nil {
		return b[0]
	}
	return 0
}

// Uint64 returns a little-endian integer of eight bytes.
func (r *Reader) Uint64() uint64 {
	if b := r.Bytes(8); b != nil {
		return binary.LittleEndian.Uint64(b)
	}
	return 0
}

// Uvarint returns what binary.AppendUvarint wrote.
func (r *Reader) Uvarint() uint64 {
	v, n := binary.Uvarint(r.buf[r.off:])
	if n <= 0 {
		r.fail()
		return 0
	}
	r.off += n
	return v
}

// Varint returns what binary.AppendVarint wrote.
func (r *Reader) Varint() int64 {
	v := r.Uvarint()
	return int64(v>>1) ^ -int64(v&1)
}

// Count returns a number of elements that follow, each at least one byte long.
// That bounds what a damaged count can make a decoder allocate.
func (r *Reader) Count() int {
	n := r.Uvarint()
	if n > uint64(r.Len()) {
		r.fail()
		return 0
	}
	return int(n)
}
