package idemhttp

import (
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"mime"
	"net/http"
	"slices"
	"strings"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/wire"
)

// Fingerprints are stored, so a change to what fingerprint returns for any input turns
// retries across an upgrade into conflicts. docs/http-protocol.md has the definitions, and
// testdata pins them.
//
// Version 2 of a request is version 1 of the same request with its query and form in
// their canonical spelling. So the two share this label, and a request that is
// already spelled that way has the same fingerprint in both.
const fingerprintLabel = "idemhttp-fingerprint/1"

// hookLabel keeps what Options.FingerprintBody returns from matching a body with the same bytes.
const hookLabel = "idemhttp-fingerprint-body/1"

// A spelling says how a query or a form is hashed.
type spelling bool

const (
	asSent    spelling = false // version 1
	canonical spelling = true  // version 2
)

// The forms in which a body is compared.
const (
	formBytes     = 'b'
	formJSON      = 'j'
	formMultipart = 'm'
)

type digest = [sha256.Size]byte

// narrowsFingerprint reports whether the options leave a part of the request out.
func (o *Options) narrowsFingerprint() bool {
	return len(o.IgnoreFields) > 0 || o.FingerprintBody != nil
}

// fingerprint hashes the part of the request that the options compare.
func (o *Options) fingerprint(r *http.Request, body []byte) idem.Fingerprint {
	if !o.narrowsFingerprint() {
		return fingerprint(r, body, o.FingerprintHeaders)
	}
	ignored := ignoredFields(o.IgnoreFields)
	narrowed := *r
	narrowed.RequestURI, body = ignored.fromTarget(target(r)), ignored.fromBody(r.Header, body)
	if o.FingerprintBody != nil {
		unread, cleanUp := withBody(r.Context(), r, body)
		defer cleanUp()
		if chosen, err := o.FingerprintBody(unread, body); err == nil {
			narrowed.Header = http.Header{}
			maps.Copy(narrowed.Header, r.Header)
			narrowed.Header.Set("Content-Type", "application/json")
			narrowed.Header.Del("Content-Encoding")
			sum := fingerprint(&narrowed, chosen, o.FingerprintHeaders)
			return idem.FingerprintOf(append([]byte(hookLabel), sum[:]...))
		}
	}
	return fingerprint(&narrowed, body, o.FingerprintHeaders)
}

// fingerprintCost is the most memory that o.fingerprint needs beside the body.
func (o *Options) fingerprintCost(r *http.Request, body []byte) int64 {
	if o.narrowsFingerprint() { // a copy of the body, which may be JSON
		return (1 + jsonCostFactor) * int64(len(body))
	}
	return fingerprintCost(r, body)
}

// fingerprint hashes the whole request. headers are canonical names, sorted.
func fingerprint(r *http.Request, body []byte, headers []string) idem.Fingerprint {
	return canonical.fingerprint(r, body, headers)
}

// formerFingerprint is what earlier releases stored for the request.
func formerFingerprint(r *http.Request, body []byte, headers []string) idem.Fingerprint {
	return asSent.fingerprint(r, body, headers)
}

// fingerprintCost returns the most memory that a fingerprint needs beside the body, or
// zero if that is not worth counting. Only JSON is copied: other bodies are hashed in
// place, and a form's names take memory only for the moment in which they are sorted.
func fingerprintCost(r *http.Request, body []byte) int64 {
	if len(body) <= tinyBytes || len(r.Header["Content-Encoding"]) > 0 || !parseMedia(r.Header["Content-Type"]).isJSON() {
		return 0
	}
	return jsonCostFactor * int64(len(body))
}

// versionsMayDiffer is false if fingerprint and formerFingerprint agree for every body.
func versionsMayDiffer(r *http.Request) bool {
	sent := target(r)
	return parseMedia(r.Header["Content-Type"]).hasFields() || canonicalTarget(sent) != sent
}

func (s spelling) fingerprint(r *http.Request, body []byte, headers []string) idem.Fingerprint {
	media := parseMedia(r.Header["Content-Type"])
	encodings := r.Header["Content-Encoding"]
	form, sum := media.digest(body, len(encodings) > 0, s)
	uri := target(r)
	if s == canonical {
		uri = canonicalTarget(uri)
	}

	b := wire.AppendField(make([]byte, 0, 256), fingerprintLabel)
	b = wire.AppendField(b, r.Method)
	b = wire.AppendField(b, uri)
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
	return idem.FingerprintOf(b)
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

func (m media) isURLEncoded() bool { return m.name == "application/x-www-form-urlencoded" }

// hasFields reports whether the type is a form, in a charset whose ASCII bytes are ASCII.
func (m media) hasFields() bool {
	return (m.isURLEncoded() || m.name == "multipart/form-data") &&
		slices.Contains([]string{"", "utf-8", "us-ascii", "iso-8859-1"}, m.params["charset"])
}

// isDocument reports whether the type is JSON, XML or a form.
func (m media) isDocument() bool {
	return m.isJSON() || m.isMultipart() || m.isURLEncoded() ||
		strings.HasSuffix(m.name, "/xml") || strings.HasSuffix(m.name, "+xml")
}

// digest returns the digest of what body means, and the form in which it was hashed.
// It drops a boundary or a charset that does not count from m.
func (m media) digest(body []byte, compressed bool, s spelling) (form byte, sum digest) {
	respell := s == canonical && !compressed && m.hasFields()
	// Beyond ASCII the charset does count: without it, a Java servlet reads Latin-1.
	if respell && m.params["charset"] == "utf-8" && spellsASCII(body) {
		delete(m.params, "charset")
	}
	switch {
	case compressed: // compared as bytes
	case m.isJSON() && m.params["charset"] == "":
		if sum, ok := digestJSON(body); ok {
			return formJSON, sum
		}
	case m.isMultipart():
		if sum, ok := digestMultipart(body, m.params["boundary"], respell); ok {
			delete(m.params, "boundary")
			return formMultipart, sum
		}
	case respell:
		if sum, ok := digestForm(body); ok {
			return formBytes, sum
		}
	}
	return formBytes, sha256.Sum256(body)
}

func (m media) appendTo(b []byte) []byte {
	b = wire.AppendField(b, m.name)
	var params []string
	for _, name := range slices.Sorted(maps.Keys(m.params)) {
		params = append(params, name, m.params[name])
	}
	return appendList(appendList(b, params), m.unparsed)
}
