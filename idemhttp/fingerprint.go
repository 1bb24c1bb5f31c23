package idemhttp

import (
	"crypto/sha256"
	"encoding/binary"
	"net/http"
	"strings"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/wire"
)

// Fingerprints are stored, so a change to what fingerprint returns for any input turns
// retries across an upgrade into conflicts. docs/http-protocol.md has the definition, and
// testdata/fingerprints-v1.json pins it.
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

func appendList(b []byte, list []string) []byte {
	b = binary.AppendUvarint(b, uint64(len(list)))
	for _, s := range list {
		b = wire.AppendField(b, s)
	}
	return b
}
