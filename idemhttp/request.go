package idemhttp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/idemkv/idemkv/idem"
)

// admit reads the request's body, scope and key.
func (x *exchange) admit(buffer *bytes.Buffer) (p *Problem) {
	// What the header alone can refuse is refused before the body is read.
	if x.Key == nil {
		if p = x.identify(headerKey(x.r.Header)); p != nil {
			return p
		}
	}
	if x.body, p = readBody(x.w, x.r, x.MaxBodyBytes, buffer); p != nil {
		return p
	}
	if p = checkBody(x.r, x.body, !x.KeyOnly || x.Key != nil); p != nil {
		return p
	}
	if x.Key != nil {
		return x.identify(x.extract(x.Key))
	}
	return nil
}

// extract gives e a request whose body is unread. On the original, FormValue would
// find no key, and the request would pass through unguarded.
func (x *exchange) extract(e Extractor) (string, error) {
	r, cleanUp := withBody(x.r.Context(), x.r, x.body)
	defer cleanUp()
	return e(r, x.body)
}

// identify sets the record's identity, unless the request has no key and needs none.
func (x *exchange) identify(key string, err error) (p *Problem) {
	if err == nil {
		err = checkKeyLength(key)
	}
	switch {
	case err != nil:
		return newProblem(CodeKeyInvalid, err.Error())
	case key != "":
		x.req.Key = key
		x.req.Scope, p = x.scopeOf(x.r)
		return p
	case !x.RequireKey:
		return nil
	case x.Key != nil:
		return newProblem(CodeKeyMissing, "the request lacks the field that identifies it")
	}
	return newProblem(CodeKeyMissing, "send an Idempotency-Key header, with a new value such as a UUID for each operation")
}

func (o *Options) scopeOf(r *http.Request) (string, *Problem) {
	scope := o.Scope(r)
	if scope == "" {
		return "", newProblem(CodeScopeMissing, "idempotency keys belong to an authenticated caller")
	}
	return scope, nil
}

// describe fills in the rest of the claim.
func (x *exchange) describe() *Problem {
	req := &x.req
	if x.Reference != nil {
		var err error
		if req.Reference, err = x.extract(x.Reference); err == nil {
			err = checkReferenceLength(req.Reference)
		}
		if err != nil {
			return newProblem(CodeReferenceInvalid, err.Error())
		}
	}
	req.Operation, req.Fingerprint = operation(x.r), idem.KeyOnly
	if !x.KeyOnly {
		req.Fingerprint = fingerprint(x.r, x.body, x.FingerprintHeaders)
	}
	// The store keeps these strings, and servers built on fasthttp reuse the bytes behind them.
	for _, s := range []*string{&req.Scope, &req.Key, &req.Reference, &req.RequestID} {
		*s = strings.Clone(*s)
	}
	req.Wait, req.Retention, req.Lease = x.Wait, x.Retention, x.Lease
	return nil
}

func checkReferenceLength(reference string) error {
	if len(reference) > idem.MaxReferenceBytes {
		return fmt.Errorf("the reference has more than %d bytes", idem.MaxReferenceBytes)
	}
	return nil
}

// operation names the request in its record. It leaves out the query, which is payload.
func operation(r *http.Request) string {
	path, _, _ := strings.Cut(target(r), "?")
	name := r.Method + " " + path
	return name[:min(len(name), idem.MaxOperationBytes)]
}

// nameRequest returns the request's ID, and tells the client unless outer
// middleware has a header of that name.
func (o *Options) nameRequest(w http.ResponseWriter, r *http.Request) string {
	outer := w.Header().Get(HeaderRequestID)
	id := cmp.Or(outer, r.Header.Get(HeaderRequestID))
	if o.RequestID != nil {
		id = o.RequestID(r)
	}
	if id == "" || len(id) > idem.MaxRequestIDBytes || !printable(id) {
		id = rand.Text()
	}
	if outer == "" {
		w.Header()[HeaderRequestID] = []string{id}
	}
	return id
}

// trustedLength is how much memory a Content-Length can reserve until that many bytes have arrived.
const trustedLength = 1 << 20

// bodyBuffers saves a tenth of the time that the replay of a large request takes.
var bodyBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// readBody reads the whole body into an empty buffer, so that nothing is claimed for half a request.
func readBody(w http.ResponseWriter, r *http.Request, limit int64, body *bytes.Buffer) ([]byte, *Problem) {
	if r.ContentLength > limit {
		return nil, bodyTooLarge(limit)
	}
	if r.Body == nil {
		return nil, nil
	}
	body.Grow(int(min(r.ContentLength, trustedLength)) + bytes.MinRead)
	src := http.MaxBytesReader(w, r.Body, limit)
	if r.ContentLength > trustedLength {
		if _, err := io.CopyN(body, src, trustedLength); err == nil { // src repeats an error below
			body.Grow(int(r.ContentLength-trustedLength) + bytes.MinRead)
		}
	}
	_, err := body.ReadFrom(src)
	if err == nil {
		return slices.Clip(body.Bytes()), nil // beyond it lie an earlier request's bytes
	}
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, bodyTooLarge(tooLarge.Limit)
	}
	if errors.Is(err, http.ErrBodyReadAfterClose) {
		return nil, misconfigured(errBodyConsumed)
	}
	return nil, newProblem(CodeBodyUnreadable, "this request did nothing; send it again unchanged")
}

// withBody returns a copy of r whose body is unread. cleanUp does for the copy what net/http
// does for its own Request: it closes the body, and removes a parsed form's temporary files.
func withBody(ctx context.Context, r *http.Request, body []byte) (own *http.Request, cleanUp func()) {
	held := &heldBody{rest: bytes.NewReader(body)}
	own = r.WithContext(ctx)
	own.Body = held
	return own, func() {
		_ = held.Close()
		if own.MultipartForm != nil && own.MultipartForm != r.MultipartForm {
			_ = own.MultipartForm.RemoveAll()
		}
	}
}

// A heldBody is a body in pooled memory. Like net/http's, it cannot be read once it is
// closed. The lock keeps a goroutine that outlives its handler from reading the next request's bytes.
type heldBody struct {
	mu   sync.Mutex
	rest *bytes.Reader // nil once closed
}

func (b *heldBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rest == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	return b.rest.Read(p)
}

func (b *heldBody) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.rest = nil
	return nil
}

func bodyTooLarge(limit int64) *Problem {
	return newProblem(CodeBodyTooLarge, fmt.Sprintf("the limit is %d bytes", limit))
}

var (
	errBodyConsumed = errors.New("outer middleware has read the request body without putting it back, so requests cannot be told apart; " +
		"if it replaces the body, it must set Request.ContentLength")
	errBodyInDoubt = errors.New("a body of unknown length is empty, as it would be if outer middleware had read it")
)

// checkBody refuses a request whose body may have had more than rest, since two
// different requests could then look the same. compared says whether the body has
// a part in telling requests apart.
func checkBody(r *http.Request, rest []byte, compared bool) *Problem {
	short := r.ContentLength > int64(len(rest))
	switch {
	case (short || len(r.PostForm) > 0 || r.MultipartForm != nil) && isSpent(r, rest):
		return misconfigured(errBodyConsumed)
	case !compared:
		return nil
	case short && !mayBeDecompressed(r):
		return misconfigured(errBodyConsumed)
	case r.ContentLength < 0 && isSpent(r, rest):
		// net/http offers no way to tell a drained body from one that was sent empty.
		return newProblem(CodeMisconfigured, "this request did nothing; if its body is empty, send it with Content-Length: 0").because(errBodyInDoubt)
	}
	return nil
}

// mayBeDecompressed reports whether ContentLength may describe other bytes than those
// of the body. Decompressing middleware keeps Content-Encoding or removes Content-Length.
func mayBeDecompressed(r *http.Request) bool {
	return len(r.Header["Content-Encoding"]) > 0 || len(r.Header["Content-Length"]) == 0
}

// isSpent reports whether rest is no more than a parser would leave behind.
func isSpent(r *http.Request, rest []byte) bool {
	return len(rest) == 0 || len(bytes.TrimLeft(rest, " \t\r\n")) == 0 && parseMedia(r.Header["Content-Type"]).isDocument()
}
