package idemhttp

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"

	"github.com/idemkv/idemkv/idem"
)

// admit reads the request's body, scope and key. The caller closes x.body if it is set.
func (x *exchange) admit() (p *Problem) {
	// What the header alone can refuse is refused before the body is read.
	if x.Key == nil {
		if p = x.identify(headerKey(x.r.Header)); p != nil {
			return p
		}
	}
	if x.body, p = holdBody(x.w, x.r, x.MaxBodyBytes); p != nil {
		return p
	}
	if p = checkBody(x.r, x.body.bytes(), !x.KeyOnly || x.Key != nil); p != nil {
		return p
	}
	if x.Key != nil {
		return x.identify(x.Key(x.r, x.body.bytes()))
	}
	return nil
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
		if req.Reference, err = x.Reference(x.r, x.body.bytes()); err == nil {
			err = checkReferenceLength(req.Reference)
		}
		if err != nil {
			return newProblem(CodeReferenceInvalid, err.Error())
		}
	}
	req.Operation, req.Fingerprint = operation(x.r), idem.KeyOnly
	if !x.KeyOnly {
		req.Fingerprint = fingerprint(x.r, x.body.bytes(), x.FingerprintHeaders)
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
