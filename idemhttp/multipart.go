package idemhttp

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"strings"
)

// maxBoundary is RFC 2046's limit. Parsers disagree about longer boundaries.
const maxBoundary = 70

// digestMultipart hashes the exact bytes between the delimiters. A parser would
// drop preambles and mend line ends, where the handler's parser might not, so
// anything but the plain layout is refused.
func digestMultipart(body []byte, boundary string) (sum digest, ok bool) {
	if boundary == "" || len(boundary) > maxBoundary || !printable(boundary) || strings.HasSuffix(boundary, " ") {
		return sum, false
	}
	delimiter, lineEnd := []byte("--"+boundary), []byte("\r\n")
	rest, ok := bytes.CutPrefix(body, delimiter)
	h, length := sha256.New(), make([]byte, 0, binary.MaxVarintLen64)
	for ok {
		if string(rest) == "--" || string(rest) == "--\r\n" {
			return digest(h.Sum(nil)), true
		}
		var part []byte
		part, rest, ok = bytes.Cut(rest, delimiter)
		// Without the empty line, a parser would read the next delimiter as a header.
		ok = ok && bytes.HasPrefix(part, lineEnd) && bytes.HasSuffix(part, lineEnd) && bytes.Contains(part, []byte("\r\n\r\n"))
		h.Write(binary.AppendUvarint(length, uint64(len(part))))
		h.Write(part)
	}
	return sum, false
}
