package idemhttp

import (
	"bytes"
	"encoding/binary"
	"math/bits"

	"github.com/go-json-experiment/json/jsontext"
)

// The tokens of RFC 8259. A general decoder costs several times the hash that
// follows, so the common ones are read here; escapes and UTF-8 are left to jsontext.

// Multiplied by a byte, eachByte repeats it across a word.
const (
	eachByte = 0x0101010101010101
	highBits = 0x80 * eachByte
	wordSize = 8
)

// skipSpace returns the offset and value of the first byte from in[i] on that is not
// white space. At the end the value is zero, with which no token starts.
func skipSpace(in []byte, i int) (int, byte) {
	for ; i < len(in); i++ {
		if b := in[i]; b > ' ' || b != ' ' && b != '\n' && b != '\t' && b != '\r' {
			return i, b
		}
	}
	return i, 0
}

// notPlain is zero if word is all ASCII that stands for itself in a string. Otherwise
// its lowest set bit is in the first byte that is not.
func notPlain(word uint64) uint64 {
	// Flipping one bit puts the quote next to the control characters.
	return (((word ^ 0x02*eachByte) - 0x21*eachByte) | ((word ^ '\\'*eachByte) - eachByte) | word) & highBits
}

// copyPlain copies the ASCII without escapes that starts at in[i] to out[o:], which
// has a word to spare, and returns its length. It stops short of in's last word.
func copyPlain(out, in []byte, o, i int) (n int) {
	for ; i+n+wordSize <= len(in); n += wordSize {
		word := binary.LittleEndian.Uint64(in[i+n : i+n+wordSize])
		binary.LittleEndian.PutUint64(out[o+n:o+n+wordSize], word)
		if stops := notPlain(word); stops != 0 {
			return n + bits.TrailingZeros64(stops)>>3
		}
	}
	return n
}

// unquote writes the text of the string that in starts with to out, which is at least
// as long. It returns the length of each, or zeros if the string is invalid.
func unquote(out, in []byte) (written, read int) {
	// Only the first quote is searched for: if that is escaped, many more will be.
	read = 1 + bytes.IndexByte(in[1:], '"')
	for read > 0 && in[read-1] == '\\' {
		read--
	}
	for ; read < len(in) && in[read] != '"'; read++ {
		if in[read] == '\\' {
			read++
		}
	}
	read = min(read+1, len(in))
	text, err := jsontext.AppendUnquote(out[:0], in[:read])
	if err != nil {
		return 0, 0
	}
	return len(text), read
}

// scalarLength returns the length of the number or literal that in starts with, or zero.
func scalarLength(in []byte) int {
	if len(in) > 0 && in[0] > '9' {
		for _, literal := range [...]string{"true", "false", "null"} {
			if len(in) >= len(literal) && string(in[:len(literal)]) == literal {
				return len(literal)
			}
		}
	}
	start := skipEither(in, 0, '-', '-')
	end := skipDigits(in, start)
	if end == start || in[start] == '0' && end > start+1 {
		return 0
	}
	if start = skipEither(in, end, '.', '.'); start > end {
		if end = skipDigits(in, start); end == start {
			return 0
		}
	}
	if start = skipEither(in, end, 'e', 'E'); start > end {
		start = skipEither(in, start, '+', '-')
		if end = skipDigits(in, start); end == start {
			return 0
		}
	}
	return end
}

func skipEither(in []byte, i int, a, b byte) int {
	if i < len(in) && (in[i] == a || in[i] == b) {
		i++
	}
	return i
}

func skipDigits(in []byte, i int) int {
	for i < len(in) && in[i]-'0' <= 9 {
		i++
	}
	return i
}
