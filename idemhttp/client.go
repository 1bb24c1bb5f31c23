package idemhttp

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"

	"github.com/dunglas/httpsfv"
	"github.com/google/uuid"
)

// EnsureKey gives req a random key unless it has one, in Idempotency-Key or
// X-Idempotency-Key, and returns the key. Call it above any retry loop of your own,
// and save the key if the operation must survive a restart of the client.
func EnsureKey(req *http.Request) string {
	if key := keyIn(req.Header); key != "" {
		return key
	}
	key := uuid.NewString()
	setKey(req, key)
	return key
}

func setKey(req *http.Request, key string) {
	if req.Header == nil {
		req.Header = http.Header{}
	}
	req.Header[HeaderKey] = []string{key}
}

// keyHeaders are the headers that carry a key, in order of preference. Go's own
// transport knows both.
var keyHeaders = []string{HeaderKey, headerKeyAlias}

// keyIn finds the key also where it was put in the map under another spelling,
// since adding a second one would undo the caller's protection.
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
	if resp == nil {
		return false
	}
	return isReplay(resp) || resp.Request != nil && Replayed(resp.Request.Response)
}

func isReplay(resp *http.Response) bool { return resp.Header.Get(HeaderReplayed) == "true" }

// A SendError is the error of a Transport that tried and got no final response.
// The server may have acted, so send the request again only with this Key.
//
// http.Client.Timeout replaces the error with one of its own. With that, use
// EnsureKey to know the key beforehand.
type SendError struct {
	Key      string
	Attempts int
	Err      error
}

// Error leaves the key out.
func (e *SendError) Error() string {
	return fmt.Sprintf("idemhttp: outcome unknown after attempt %d: %v", e.Attempts, e.Err)
}

// Unwrap returns e.Err.
func (e *SendError) Unwrap() error { return e.Err }

// Timeout keeps url.Error.Timeout working, which does not unwrap.
func (e *SendError) Timeout() bool {
	cause, ok := errors.AsType[net.Error](e.Err)
	return ok && cause.Timeout()
}
