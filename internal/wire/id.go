package wire

import (
	"encoding/binary"
	"slices"
	"strings"
)

// An ID is a field for a key or a request ID. Most are UUIDs or hexadecimal, which LZ compression
// cannot shrink, so their digits are stored two to a byte. That saves a tenth of a store's disk.
// The low bits of its length say which form it has.
const (
	idPlain = iota
	idHex
	idUUID
	idUpperUUID

	idFormBits = 2
)

const (
	lowerDigits = "0123456789abcdef"
	upperDigits = "0123456789ABCDEF"
	uuidLength  = 36
	notADigit   = 0xff
)

// uuidGroups are the bytes between a UUID's hyphens.
var uuidGroups = [...]int{4, 2, 2, 2, 6}

var lowerValues, upperValues = valuesOf(lowerDigits), valuesOf(upperDigits)

func valuesOf(digits string) *[256]byte {
	var values [256]byte
	for c := range values {
		values[c] = byte(strings.IndexByte(digits, byte(c))) // -1 becomes notADigit
	}
	return &values
}

// AppendID appends id in the shortest form that gives back the same text.
func AppendID(dst []byte, id string) []byte {
	if len(id) == uuidLength && id[8] == '-' {
		if packed, ok := packUUID(appendIDLength(dst, 16, idUUID), id, lowerValues); ok {
			return packed
		}
		if packed, ok := packUUID(appendIDLength(dst, 16, idUpperUUID), id, upperValues); ok {
			return packed
		}
	} else if len(id)%2 == 0 {
		if packed, ok := pack(appendIDLength(dst, len(id)/2, idHex), id, lowerValues); ok {
			return packed
		}
	}
	return append(appendIDLength(dst, len(id), idPlain), id...)
}

func appendIDLength(dst []byte, length, form int) []byte {
	return binary.AppendUvarint(dst, uint64(length<<idFormBits|form))
}

// pack is hex.AppendDecode for digits of one case.
func pack(dst []byte, digits string, values *[256]byte) (_ []byte, ok bool) {
	for ; len(digits) >= 2; digits = digits[2:] {
		high, low := values[digits[0]], values[digits[1]]
		if high|low == notADigit {
			return nil, false
		}
		dst = append(dst, high<<4|low)
	}
	return dst, true
}

func packUUID(dst []byte, id string, values *[256]byte) (_ []byte, ok bool) {
	for _, size := range uuidGroups {
		if dst, ok = pack(dst, id[:2*size], values); !ok || len(id) > 2*size && id[2*size] != '-' {
			return nil, false
		}
		id = id[min(2*size+1, len(id)):]
	}
	return dst, true
}

// ID reads what AppendID wrote. The text is in the reader's data, or else is appended to buf.
func (r *Reader) ID(buf []byte) []byte {
	length := r.Uvarint()
	data, form := r.Bytes(length>>idFormBits), length&(1<<idFormBits-1)
	switch {
	case form == idPlain:
		return data
	case form == idHex:
		return unpack(slices.Grow(buf, 2*len(data)), data, lowerDigits)
	case len(data) != 16:
		r.fail()
		return nil
	}
	digits := lowerDigits
	if form == idUpperUUID {
		digits = upperDigits
	}
	buf = slices.Grow(buf, uuidLength+1)
	for _, size := range uuidGroups {
		buf, data = append(unpack(buf, data[:size], digits), '-'), data[size:]
	}
	return buf[:len(buf)-1]
}

func unpack(dst, data []byte, digits string) []byte {
	for _, b := range data {
		dst = append(dst, digits[b>>4], digits[b&0xf])
	}
	return dst
}
