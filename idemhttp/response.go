package idemhttp

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
	"github.com/idemkv/idemkv/internal/wire"
)

// ResultType is the Type of the results that Response.Result returns. The number
// is the version of their layout, which docs/http-protocol.md describes.
const ResultType = resultTypePrefix + "1"

const resultTypePrefix = "idemhttp/"

// How a stored header meets one of the same name from outer middleware.
const (
	headerReplaces = iota
	headerExtends
)

// A Response is what a retry gets. The middleware stores one for each request;
// so can a reconciler, or a handler that settles in its own transaction.
type Response struct {
	// Status is 200 to 999. Zero means 200.
	Status int
	// Header includes trailers, under names that start with http.TrailerPrefix.
	Header http.Header
	Body   []byte

	// extends names the headers whose values follow those of outer middleware.
	extends []string
}

// Result returns the response in the form that is stored, which has no credentials,
// such as Set-Cookie, and no headers about one connection or exchange, such as Date.
func (r Response) Result() (idem.Result, error) {
	status := cmp.Or(r.Status, http.StatusOK)
	if !isFinalStatus(status) {
		return idem.Result{}, invalid("Response.Status is %d, and must be 200 to 999", status)
	}
	names := make([]string, 0, 16)
	hopByHop := listedNames(r.Header["Connection"])
	for name := range r.Header {
		if !frontend.IsForFirstCaller(name) && !frontend.ContainsFold(hopByHop, strings.TrimPrefix(name, http.TrailerPrefix)) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	head := make([]byte, 0, 256)
	for _, name := range names {
		mode := byte(headerReplaces)
		if slices.Contains(r.extends, name) {
			mode = headerExtends
		}
		head = appendList(append(wire.AppendField(head, name), mode), r.Header[name])
	}
	b := make([]byte, 0, 2*binary.MaxVarintLen32+len(head)+len(r.Body))
	b = wire.AppendField(binary.AppendUvarint(b, uint64(status)), head)
	return idem.Result{Type: ResultType, Body: append(b, r.Body...)}, nil
}

func listedNames(lines []string) (names []string) {
	for _, line := range lines {
		for name := range strings.SplitSeq(line, ",") {
			names = append(names, http.CanonicalHeaderKey(strings.TrimSpace(name)))
		}
	}
	return names
}

func isFinalStatus(status int) bool { return status >= 200 && status <= 999 }

// ParseResult is the inverse of Response.Result. The Body shares res.Body's
// memory. A result of another Type is ErrInvalid, or ErrNewerFormat if a later
// release wrote it, and one that does not parse is ErrDamaged.
func ParseResult(res idem.Result) (Response, error) {
	switch {
	case !strings.HasPrefix(res.Type, resultTypePrefix):
		return Response{}, invalid("the result's Type is not %s", ResultType)
	case res.Type != ResultType:
		return Response{}, fmt.Errorf("idemhttp: %w: this release reads only %s", idem.ErrNewerFormat, ResultType)
	}
	envelope := wire.NewReader(res.Body)
	status, headBytes := int(min(envelope.Uvarint(), 1000)), envelope.Field()
	r := Response{Status: status, Header: http.Header{}, Body: envelope.Rest()}

	head := wire.NewReader(headBytes)
	knownModes := true
	for head.Len() > 0 {
		name, mode, values := string(head.Field()), head.Byte(), make([]string, head.Count())
		for i := range values {
			values[i] = string(head.Field())
		}
		r.Header[name] = values
		if mode == headerExtends {
			r.extends = append(r.extends, name)
		}
		knownModes = knownModes && mode <= headerExtends
	}
	if envelope.Bad() || head.Bad() || !knownModes || !isFinalStatus(status) {
		return Response{}, fmt.Errorf("idemhttp: stored response: %w", idem.ErrDamaged)
	}
	return r, nil
}

// Send writes the response to w. A handler that has stored r itself answers with
// it, so that the first caller and a retry get the same.
func (r Response) Send(w http.ResponseWriter) {
	r.Header = r.Header.Clone()
	r.setHeader(w.Header())
	r.write(w)
}

// setHeader puts r's headers into dst, which then shares their slices.
func (r Response) setHeader(dst http.Header) {
	for name, values := range r.Header {
		if slices.Contains(r.extends, name) {
			values = slices.Concat(dst[name], values)
		}
		dst[name] = values
	}
}

func (r Response) write(w http.ResponseWriter) {
	w.WriteHeader(cmp.Or(r.Status, http.StatusOK))
	if len(r.Body) > 0 {
		_, _ = w.Write(r.Body) // a client that is gone will retry
	}
}
