package idemhttp

import (
	"net/http"
	"slices"
	"strings"
	"uuid"

	"github.com/dunglas/httpsfv"

	"github.com/idemkv/idemkv/internal/frontend"
)

// MaxKeyLength is the most characters that a key can have.
const MaxKeyLength = frontend.MaxKeyLength

// headerKeyAlias is the older name of HeaderKey.
const headerKeyAlias = "X-Idempotency-Key"

// keyHeaders carry a key, in order of preference. Go's own transport knows both.
var keyHeaders = []string{HeaderKey, headerKeyAlias}

// hasKey reports whether a request has a header for a key, valid or not.
func hasKey(header http.Header) bool {
	return len(header[HeaderKey]) > 0 || len(header[headerKeyAlias]) > 0
}

// headerKey returns the key in a request's header, or "" if there is none.
func headerKey(header http.Header) (string, error) {
	return frontend.ParseKey(slices.Concat(header[HeaderKey], header[headerKeyAlias]))
}

// EnsureKey gives req a random key unless it has one, in Idempotency-Key or
// X-Idempotency-Key, and returns the key. Call it above any retry loop of your own,
// and save the key if the operation must survive a restart of the client.
func EnsureKey(req *http.Request) string {
	if key := keyIn(req.Header); key != "" {
		return key
	}
	key := uuid.New().String()
	setKey(req, key)
	return key
}

func setKey(req *http.Request, key string) {
	if req.Header == nil {
		req.Header = http.Header{}
	}
	req.Header[HeaderKey] = []string{key}
}

// keyIn returns the key of an outgoing request, however the header's name is spelled.
// Missing one would add a second, random key, and undo the caller's protection.
func keyIn(header http.Header) string {
	for _, wanted := range keyHeaders {
		for name, values := range header {
			if strings.EqualFold(name, wanted) && len(values) > 0 && values[0] != "" {
				return values[0]
			}
		}
	}
	return ""
}

// withKeyQuoted returns a copy of header with Idempotency-Key as a quoted string.
func withKeyQuoted(header http.Header) (http.Header, error) {
	header = header.Clone()
	for name, values := range header {
		for i, key := range values {
			if !strings.EqualFold(name, HeaderKey) || strings.HasPrefix(key, `"`) {
				continue
			}
			var err error
			if values[i], err = httpsfv.Marshal(httpsfv.NewItem(key)); err != nil {
				return nil, invalid("the key cannot be quoted, since it is not printable ASCII")
			}
		}
	}
	return header, nil
}

// KeyOf returns the key that was sent to get resp, before any redirects if the
// last request had none.
func KeyOf(resp *http.Response) string {
	for ; resp != nil && resp.Request != nil; resp = resp.Request.Response {
		if key := keyIn(resp.Request.Header); key != "" {
			return key
		}
	}
	return ""
}

// Replayed reports whether resp, or a redirect that led to it, was a replay.
func Replayed(resp *http.Response) bool {
	return resp != nil && (isReplay(resp) || resp.Request != nil && Replayed(resp.Request.Response))
}

func isReplay(resp *http.Response) bool { return resp.Header.Get(HeaderReplayed) == "true" }
