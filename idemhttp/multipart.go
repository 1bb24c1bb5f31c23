package idemhttp

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"regexp"
	"strings"
)

// These are part of the stored fingerprint.
const (
	// maxBoundary is RFC 2046's limit. Parsers disagree about longer boundaries.
	maxBoundary = 70
	// maxFiles is where PHP stops taking files. Beyond it, the order decides which it sees.
	maxFiles = 20
	// maxPartHeaderBytes bounds the work of finding a part's name.
	maxPartHeaderBytes = 2048
)

// digestMultipart hashes the exact bytes between the delimiters. A parser would
// drop preambles and mend line ends, where the handler's parser might not, so
// anything but the plain layout is refused. With reorder, the parts are sorted as
// the fields of a form.
func digestMultipart(body []byte, boundary string, reorder bool) (sum digest, ok bool) {
	if boundary == "" || len(boundary) > maxBoundary || !printable(boundary) || strings.HasSuffix(boundary, " ") {
		return sum, false
	}
	delimiter, lineEnd := []byte("--"+boundary), []byte("\r\n")
	rest, ok := bytes.CutPrefix(body, delimiter)
	h, length := sha256.New(), make([]byte, 0, binary.MaxVarintLen64)
	var parts []field // not yet hashed
	flush := func() {
		for _, part := range parts {
			h.Write(binary.AppendUvarint(length, uint64(len(part.text))))
			h.Write(part.text)
		}
		parts = parts[:0]
	}
	for ok {
		if string(rest) == "--" || string(rest) == "--\r\n" {
			if reorder && nameParts(parts) {
				sortFields(parts)
			}
			flush()
			return digest(h.Sum(nil)), true
		}
		var part []byte
		part, rest, ok = bytes.Cut(rest, delimiter)
		// Without the empty line, a parser would read the next delimiter as a header.
		ok = ok && bytes.HasPrefix(part, lineEnd) && bytes.HasSuffix(part, lineEnd) && bytes.Contains(part, []byte("\r\n\r\n"))
		if parts = append(parts, field{text: part}); !reorder || len(parts) > maxFields {
			reorder = false
			flush()
		}
	}
	return sum, false
}

// plainPartHeader matches the headers that HTTP libraries write for a part, and captures
// the name and any file name. mime.ParseMediaType accepts more, such as backslashes,
// name*= and a second name inside the file name, in which parsers find different names.
var plainPartHeader = func() *regexp.Regexp {
	const (
		others   = `(?:\r\ncontent-(?:type|length|transfer-encoding):[^\r\n:]*)*`
		name     = `name=("[^"\\%;\r\n]*"|[\w.-]+)`
		filename = `(?:; ?filename\*?=(?:"[^"\\;\r\n]*"|[\w.%'-]+))`
	)
	return regexp.MustCompile(`(?i)^` + others + `\r\ncontent-disposition: ?form-data; ?` + name + `(` + filename + `*)` + others + `$`)
}()

// nameParts sets the name of each part, or reports false if their order must stay.
func nameParts(parts []field) bool {
	files := 0
	for i, part := range parts {
		header, _, _ := bytes.Cut(part.text, []byte("\r\n\r\n"))
		if len(header) > maxPartHeaderBytes {
			return false
		}
		match := plainPartHeader.FindSubmatch(header)
		if match == nil {
			return false
		}
		parts[i].name = string(bytes.Trim(match[1], `"`))
		if len(match[2]) > 0 {
			files++
		}
	}
	return files <= maxFiles
}
