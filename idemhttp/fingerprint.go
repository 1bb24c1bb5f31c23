package idemhttp

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"mime"
	"net/http"
	"slices"
	"strings"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/wire"
)

// Fingerprints are stored, so a change to anything in this file or in canonical.go
// turns retries across an upgrade into conflicts. docs/http.md has the definition,
// and testdata/fingerprints-v1.json pins it.
const fingerprintVersion = "idemhttp-fingerprint/1"

// The forms in which a body is compared.
const (
	formBytes     = 'b'
	formJSON      = 'j'
	formMultipart = 'm'
)

type digest = [sha256.Size]byte

// fingerprint stands for the request. headers are canonical names, sorted.
func fingerprint(r *http.Request, body []byte, headers []string) idemkv.Fingerprint {
	media := parseMedia(r.Header["Content-Type"])
	encodings := r.Header["Content-Encoding"]
	form, sum := byte(formBytes), digest{}
	if len(encodings) == 0 {
		form, sum = media.normalise(body)
	}
	if form == formBytes {
		sum = sha256.Sum256(body)
	}

	b := wire.AppendField(make([]byte, 0, 256), fingerprintVersion)
	b = wire.AppendField(b, r.Method)
	b = wire.AppendField(b, target(r))
	b = media.appendTo(b)
	b = appendList(b, encodings)
	b = append(append(b, form), sum[:]...)
	for _, name := range headers {
		values := r.Header[name]
		if name == "Host" { // which net/http moves out of the header
			values = []string{r.Host}
		}
		// Leaving an absent header out lets a server name a new one without
		// refusing the retries of clients that do not send it.
		if len(values) > 0 {
			b = appendList(wire.AppendField(b, name), values)
		}
	}
	return idemkv.FingerprintOf(b)
}

// target returns the path and query as the client sent them. r.URL will not do:
// behind http.StripPrefix it is the same for /v1/pay and /v2/pay.
func target(r *http.Request) string {
	if strings.HasPrefix(r.RequestURI, "/") {
		return r.RequestURI
	}
	if _, rest, absolute := strings.Cut(r.RequestURI, "://"); absolute {
		if i := strings.IndexAny(rest, "/?"); i >= 0 && rest[i] == '/' {
			return rest[i:]
		}
	}
	return r.URL.RequestURI()
}

// operation names the request in its record. It leaves out the query, which is payload.
func operation(r *http.Request) string {
	path, _, _ := strings.Cut(target(r), "?")
	name := r.Method + " " + path
	return name[:min(len(name), idemkv.MaxOperationBytes)]
}

func appendList(b []byte, list []string) []byte {
	b = binary.AppendUvarint(b, uint64(len(list)))
	for _, s := range list {
		b = wire.AppendField(b, s)
	}
	return b
}

// A media is a Content-Type: a name with parameters, or else the lines as they came.
type media struct {
	name     string
	params   map[string]string
	unparsed []string
}

func parseMedia(lines []string) media {
	if len(lines) != 1 {
		return media{unparsed: lines}
	}
	if lines[0] == "application/json" { // the usual one, without the parser's allocations
		return media{name: lines[0]}
	}
	name, params, err := mime.ParseMediaType(lines[0])
	if err != nil {
		return media{unparsed: lines}
	}
	m := media{name: name, params: params}
	if charset, ok := params["charset"]; ok {
		params["charset"] = strings.ToLower(charset)
		if m.isJSON() && params["charset"] == "utf-8" {
			delete(params, "charset")
		}
	}
	return m
}

func (m media) isJSON() bool {
	return m.name == "application/json" || strings.HasSuffix(m.name, "+json")
}

func (m media) isMultipart() bool { return strings.HasPrefix(m.name, "multipart/") }

// isDocument reports whether the type is JSON, XML or a form.
func (m media) isDocument() bool {
	return m.isJSON() || m.isMultipart() || m.name == "application/x-www-form-urlencoded" ||
		strings.HasSuffix(m.name, "/xml") || strings.HasSuffix(m.name, "+xml")
}

// normalise returns the digest of what body means, or formBytes if only its bytes
// can tell. It drops a boundary that no longer counts from m.
func (m media) normalise(body []byte) (form byte, sum digest) {
	switch {
	case m.isJSON() && m.params["charset"] == "":
		if sum, ok := digestJSON(body); ok {
			return formJSON, sum
		}
	case m.isMultipart():
		if sum, ok := digestMultipart(body, m.params["boundary"]); ok {
			delete(m.params, "boundary")
			return formMultipart, sum
		}
	}
	return formBytes, sum
}

func (m media) appendTo(b []byte) []byte {
	b = wire.AppendField(b, m.name)
	var params []string
	if len(m.params) > 0 {
		for _, name := range slices.Sorted(maps.Keys(m.params)) {
			params = append(params, name, m.params[name])
		}
	}
	return appendList(appendList(b, params), m.unparsed)
}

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
