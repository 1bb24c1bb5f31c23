package idemhttp

import (
	"crypto/sha256"
	"encoding/binary"
	"net/http"
	"strings"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/wire"
)

// Fingerprints are stored, so a change to what fingerprint returns for any input turns
// retries across an upgrade into conflicts. docs/http-protocol.md has the definitions, and
// testdata pins them.
//
// Version 2 of a request is version 1 of the same request with its query and form in
// their canonical spelling. So the two share this label, and a match between them
// means as much as a match within one.
const fingerprintLabel = "idemhttp-fingerprint/1"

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

// fingerprint stands for the request. headers are canonical names, sorted.
func fingerprint(r *http.Request, body []byte, headers []string) idem.Fingerprint {
	return canonical.fingerprint(r, body, headers)
}

// formerFingerprint is what earlier releases stored for the request.
func formerFingerprint(r *http.Request, body []byte, headers []string) idem.Fingerprint {
	return asSent.fingerprint(r, body, headers)
}

// versionsMayDiffer is false if fingerprint and formerFingerprint agree for every body.
func versionsMayDiffer(r *http.Request) bool {
	sent := target(r)
	return parseMedia(r.Header["Content-Type"]).hasFields() || canonicalTarget(sent) != sent
}

func (s spelling) fingerprint(r *http.Request, body []byte, headers []string) idem.Fingerprint {
	media := parseMedia(r.Header["Content-Type"])
	encodings := r.Header["Content-Encoding"]
	form, sum := byte(formBytes), digest{}
	if len(encodings) == 0 {
		form, sum = media.digest(body, s)
	} else {
		sum = sha256.Sum256(body)
	}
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
