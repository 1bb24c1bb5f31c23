package admin

import (
	"mime"
	"net/http"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
)

// response wraps content in the envelope that idemhttp replays.
func (r *Result) response(kind idem.UpdateKind, content idem.Result) (idem.Result, error) {
	// A client that is told of an error after a charge may well charge again under a new key.
	switch {
	case kind == idem.Complete && (r.Status < 200 || r.Status > 399):
		return content, invalid("complete tells retries of a success, so its HTTP status must be 200 to 399, not %d", r.Status)
	case kind == idem.Fail && (r.Status < 400 || r.Status > 499):
		return content, invalid("fail tells retries of a final refusal, so its HTTP status must be 400 to 499, not %d", r.Status)
	case r.Body != "" && (r.Status == http.StatusNoContent || r.Status == http.StatusNotModified):
		return content, invalid("HTTP status %d cannot have a body", r.Status)
	}
	header := make(http.Header)
	if r.Body != "" || r.Type != "" {
		if bare, _, err := mime.ParseMediaType(content.Type); err != nil || !strings.Contains(bare, "/") {
			return content, invalid("the result's type must be a media type, such as application/json")
		}
		header.Set("Content-Type", content.Type)
	}
	for name, values := range r.Headers {
		canonical := http.CanonicalHeaderKey(name)
		switch {
		case name == "" || strings.ContainsFunc(name, notInHeaderName) || slices.ContainsFunc(values, hasInvisible):
			return content, invalid("a header has an invisible character, or one that HTTP does not allow")
		case canonical == "Content-Type" || canonical == "Content-Length" || canonical == "Content-Encoding":
			return content, invalid("%s follows from the result's type and body, and is not given as a header", canonical)
		case header[canonical] != nil:
			return content, invalid("header %s is given twice; give it once, with a list of values", canonical)
		}
		header[canonical] = values
	}
	if err := checkFinal(kind, r.Status, header); err != nil && !r.AsGiven {
		return content, err
	}
	res, err := idemhttp.Response{Status: r.Status, Header: header, Body: content.Body}.Result()
	if err != nil {
		return res, err
	}
	// The middleware decides which headers it keeps, so ask it what retries would get.
	replayed, err := idemhttp.ParseResult(res)
	for name := range header {
		if err == nil && replayed.Header[name] == nil {
			err = invalid("header %s is never replayed; leave it out", name)
		}
	}
	return res, err
}

// HeaderValues are the values of one header. Their JSON is a string, or a list of several.
type HeaderValues []string

// MarshalJSONTo implements json.MarshalerTo.
func (h HeaderValues) MarshalJSONTo(enc *jsontext.Encoder) error {
	if len(h) == 1 {
		return json.MarshalEncode(enc, h[0])
	}
	return json.MarshalEncode(enc, []string(h))
}

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (h *HeaderValues) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	if dec.PeekKind() == '[' {
		return json.UnmarshalDecode(dec, (*[]string)(h))
	}
	*h = make(HeaderValues, 1)
	return json.UnmarshalDecode(dec, &(*h)[0])
}

func notInHeaderName(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}
