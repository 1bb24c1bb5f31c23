package idemhttp

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"net/url"
	"strings"
	"unicode/utf8"
)

// These are part of the stored fingerprint.
const (
	unreserved = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~"
	// optionallyEscaped have the same meaning with and without an escape. A comma or a
	// bar does not: OpenAPI and qs can split a list at the bare one only.
	optionallyEscaped = "!$'()*/:?@"
)

var (
	isUnreserved = byteSet(unreserved)
	// isFormByte leaves out the semicolon, which separates fields for some servers. It
	// also keeps out JSON and XML, which curl labels as a form unless told otherwise.
	isFormByte = byteSet(unreserved + optionallyEscaped + "%&+,=[]|")

	escapedInNames      = byteSet(optionallyEscaped + "[]")
	escapedInValues     = byteSet(optionallyEscaped + "=")
	escapedAfterBracket = byteSet(optionallyEscaped)
)

func byteSet(members string) *[256]bool {
	var set [256]bool
	for _, b := range []byte(members) {
		set[b] = true
	}
	return &set
}

// canonicalTarget returns a path and query with the query in its canonical spelling.
func canonicalTarget(target string) string {
	path, query, hasQuery := strings.Cut(target, "?")
	if !hasQuery {
		return target
	}
	var b strings.Builder
	b.Grow(len(target))
	b.WriteString(target[:len(path)+1])
	switch {
	case !writeCanonicalForm(&b, []byte(query)):
		return target
	case b.Len() == len(path)+1:
		return path
	}
	return b.String()
}

// digestForm returns the digest of a URL-encoded body's canonical spelling, if it has one.
func digestForm(body []byte) (sum digest, ok bool) {
	h := sha256.New()
	w := bufio.NewWriterSize(h, 512)
	if !writeCanonicalForm(w, body) {
		return sum, false
	}
	_ = w.Flush() // a hash never fails
	return digest(h.Sum(nil)), true
}

// A formWriter is a buffer that cannot fail.
type formWriter interface {
	io.Writer
	io.ByteWriter
}

// writeCanonicalForm writes the form with its fields sorted, and escaped as
// url.QueryEscape does it. It writes nothing and reports false if servers could
// disagree about what the fields are.
func writeCanonicalForm(w formWriter, form []byte) bool {
	count := bytes.Count(form, []byte("&")) + 1
	if count > maxFields {
		return false
	}
	for _, b := range form {
		if !isFormByte[b] {
			return false
		}
	}
	fields := make([]field, 0, count)
	for text := range bytes.SplitSeq(form, []byte("&")) {
		if len(text) == 0 {
			continue
		}
		escaped, _, _ := bytes.Cut(text, []byte("="))
		if len(escaped) > maxNameBytes*len("%00") || !isEscapedUTF8(escaped) {
			return false
		}
		name, _ := url.QueryUnescape(string(escaped)) // checked just above
		fields = append(fields, field{name, text})
	}
	sortFields(fields)

	for i, f := range fields {
		if i > 0 {
			_ = w.WriteByte('&')
		}
		name, value, hasValue := bytes.Cut(f.text, []byte("="))
		writeEscaped(w, name, escapedInNames)
		if hasValue {
			_ = w.WriteByte('=')
		}
		switch {
		case !isEscapedUTF8(value):
			_, _ = w.Write(value) // qs keeps such a value as it was sent, so its spelling counts
		case bytes.Contains(value, []byte("]")), bytes.Contains(value, []byte("%5D")), bytes.Contains(value, []byte("%5d")):
			writeEscaped(w, value, escapedAfterBracket) // qs ends the name at "]=", even in the value
		default:
			writeEscaped(w, value, escapedInValues)
		}
	}
	return true
}

// writeEscaped respells text, whose escapes are valid. It escapes the bytes in escape,
// and leaves other punctuation escaped or bare as it was.
func writeEscaped(w formWriter, text []byte, escape *[256]bool) {
	const hexDigits = "0123456789ABCDEF"
	for len(text) > 0 {
		plain := 0
		for plain < len(text) && text[plain] != '%' && !escape[text[plain]] {
			plain++
		}
		_, _ = w.Write(text[:plain])
		if plain == len(text) {
			return
		}
		var b byte
		switch b, text, _ = cutByte(text[plain:]); {
		case isUnreserved[b]:
			_ = w.WriteByte(b)
		case b == ' ':
			_ = w.WriteByte('+')
		default:
			_, _, _ = w.WriteByte('%'), w.WriteByte(hexDigits[b>>4]), w.WriteByte(hexDigits[b&0xf])
		}
	}
}

// isEscapedUTF8 reports whether the escapes in ASCII text are valid and spell UTF-8.
// Unlike url.QueryUnescape, it does not copy a value of many megabytes to find out.
func isEscapedUTF8(text []byte) bool {
	if bytes.IndexByte(text, '%') < 0 {
		return true
	}
	pending := make([]byte, 0, utf8.UTFMax)
	for len(text) > 0 {
		b, rest, ok := cutByte(text)
		if !ok {
			return false
		}
		if text, pending = rest, append(pending, b); utf8.FullRune(pending) {
			if !utf8.Valid(pending) {
				return false
			}
			pending = pending[:0]
		}
	}
	return len(pending) == 0
}

// cutByte returns the first byte that text spells, bare or as an escape.
func cutByte(text []byte) (b byte, rest []byte, ok bool) {
	if text[0] != '%' {
		return text[0], text[1:], true
	}
	if len(text) < len("%00") {
		return 0, nil, false
	}
	var decoded [1]byte
	_, err := hex.Decode(decoded[:], text[1:3])
	return decoded[0], text[3:], err == nil
}

// spellsASCII reports whether text has only ASCII, bare or escaped.
func spellsASCII(text []byte) bool {
	for i := range text {
		if b, _, ok := cutByte(text[i:]); ok && b >= utf8.RuneSelf {
			return false
		}
	}
	return true
}
