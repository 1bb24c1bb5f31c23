package admin

import (
	"mime"
	"net/http"
	"strings"
	"unicode"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

// response wraps content in the envelope that idemhttp replays.
func (r *Result) response(kind idemkv.UpdateKind, content idemkv.Result) (idemkv.Result, error) {
	// A client that is told of an error after a charge may well charge again under a new key.
	switch {
	case kind == idemkv.Complete && (r.Status < 200 || r.Status > 399):
		return content, invalid("complete tells retries of a success, so its HTTP status must be 200 to 399, not %d", r.Status)
	case kind == idemkv.Fail && (r.Status < 400 || r.Status > 499):
		return content, invalid("fail tells retries of a final refusal, so its HTTP status must be 400 to 499, not %d", r.Status)
	case r.Body != "" && (r.Status == http.StatusNoContent || r.Status == http.StatusNotModified):
		return content, invalid("HTTP status %d cannot have a body", r.Status)
	}
	header := make(http.Header)
	if r.Body != "" || r.Type != "" {
		if bare, _, err := mime.ParseMediaType(content.Type); err != nil || !strings.Contains(bare, "/") || hasControls(content.Type) {
			return content, invalid("the result's type must be a media type, such as application/json")
		}
		header.Set("Content-Type", content.Type)
	}
	for name, value := range r.Headers {
		switch canonical := http.CanonicalHeaderKey(name); {
		case name == "" || strings.ContainsFunc(name, notInHeaderName) || hasControls(value):
			return content, invalid("header %.60q has a character that HTTP does not allow", name)
		case canonical == "Content-Type" || canonical == "Content-Length":
			return content, invalid("%s follows from the result's type and body, and is not given as a header", canonical)
		case header[canonical] != nil:
			return content, invalid("header %s is given twice", canonical)
		}
		header.Set(name, value)
	}
	return idemhttp.Response{Status: r.Status, Header: header, Body: content.Body}.Result()
}

func notInHeaderName(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}

func hasControls(s string) bool { return strings.ContainsFunc(s, unicode.IsControl) }
