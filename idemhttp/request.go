package idemhttp

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// admit reads the request's body, scope and key.
func (x *exchange) admit(buffer *bodyBuffer) (p *Problem) {
	// If the header alone is reason to refuse the request, the body is not read.
	if x.Key == nil {
		if p = x.identify(headerKey(x.r.Header)); p != nil {
			return p
		}
	}
	if p = x.readBody(buffer); p != nil {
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
		err = frontend.CheckKeyLength(key)
	}
	switch {
	case err != nil:
		return newProblem(CodeKeyInvalid, err.Error())
	case key != "":
		x.req.Key = key
		x.req.Scope, p = checkScope(x.scope())
		return p
	case !x.RequireKey:
		return nil
	case x.Key != nil:
		return newProblem(CodeKeyMissing, "the request lacks the field that identifies it")
	}
	return newProblem(CodeKeyMissing, "send an Idempotency-Key header, with a new value such as a UUID for each operation")
}

func (x *exchange) scope() string {
	if x.chain != nil {
		return x.chain.Scope()
	}
	return x.Scope(x.r)
}

func checkScope(scope string) (string, *Problem) {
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
		// This stays counted until the claim is answered, since a conflict needs more fingerprints.
		if !x.memory.take(x.r.Context(), x.fingerprintCost(x.r, x.body), int64(len(x.body))) {
			return overloaded()
		}
		req.Fingerprint = x.fingerprint(x.r, x.body)
	}
	// The store keeps these strings, and servers built on fasthttp reuse the bytes behind them.
	for _, s := range []*string{&req.Scope, &req.Key, &req.Reference, &req.RequestID} {
		*s = strings.Clone(*s)
	}
	req.Wait, req.Retention, req.Lease = x.Wait, x.Retention, x.Lease
	req.Resume, req.OnlyAfterStep = x.Resume, true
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
	id = frontend.RequestID(id)
	if outer == "" {
		w.Header()[HeaderRequestID] = []string{id}
	}
	return id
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
