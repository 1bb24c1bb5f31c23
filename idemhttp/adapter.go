package idemhttp

import (
	"net/http"
	"slices"
	"strings"

	"github.com/idemkv/idemkv/idem"
)

// An Adapter is the middleware as a framework's own middleware calls it. Services do not
// need it: they use New, or idemgin, idemecho or idemfiber, which are built on it.
//
// The Adapter decides everything. The framework's middleware describes each request as a
// Chain, and must run no later handler unless the Adapter calls Pass or Run.
type Adapter struct{ guard guard }

// A Chain is one request in a framework, with the handlers that follow the middleware.
// The Adapter calls at most one of Pass and Run, once, on the goroutine that called Serve.
type Chain interface {
	// Scope takes the place of Options.Scope.
	Scope() string
	// Body returns the request's whole body if the framework holds it already.
	// The request's Body is then neither read nor replaced.
	Body() (body []byte, held bool)
	// Pass runs the handlers unguarded, with r's context and body.
	Pass(r *http.Request)
	// Run runs the handlers with r's context and body, and writes their response to w,
	// which holds it back until it is stored.
	Run(w http.ResponseWriter, r *http.Request) Answer
}

// An Answer says how much of what the client gets was written in Chain.Run.
type Answer uint8

const (
	// Unseen means that the client is answered some other way, or that the handler is still
	// running. The outcome is unknown, and the Adapter sends nothing.
	Unseen Answer = iota
	// Written means that the whole response was written.
	Written
	// Silent means that the handlers ended without an error or a response, which is an empty 200.
	Silent
	// Deferred means that outer middleware has yet to render the handler's error. The outcome is
	// unknown unless the handler has set it, and the Adapter passes on only the headers.
	Deferred
)

// NewAdapter is New for a framework. Options.Scope must be nil, since each Chain has the scope.
func NewAdapter(store idem.Store, opts Options) (*Adapter, error) {
	if opts.Scope != nil {
		return nil, invalid("Options.Scope would be ignored, since the scope comes from the framework's context")
	}
	if err := opts.resolveAllButScope(store); err != nil {
		return nil, err
	}
	outcome := opts.Outcome
	opts.Outcome = func(status int) idem.UpdateKind {
		// Frameworks' timeout middleware can answer 408 while the handler goes on to charge.
		if kind := outcome(status); status != http.StatusRequestTimeout || kind != idem.Release {
			return kind
		}
		return idem.Abandon
	}
	return &Adapter{guard{Options: opts, store: store}}, nil
}

// Ignores reports whether Serve would do nothing but call Pass with the same request.
// It saves building an http.Request where the framework has none. hasHeader must ignore case.
func (a *Adapter) Ignores(method string, hasHeader func(name string) bool) bool {
	return a.guard.ignores(method, slices.ContainsFunc(keyHeaders, hasHeader))
}

// Serve answers r on w, with the chain's response, a replay or a refusal.
func (a *Adapter) Serve(w http.ResponseWriter, r *http.Request, chain Chain) {
	if a.guard.ignores(r.Method, hasKey(r.Header)) {
		chain.Pass(r)
		return
	}
	x := exchange{guard: &a.guard, w: w, r: r, chain: chain}
	x.answer()
}

// ServeLookup answers r as NewLookup's handler does, within scope.
func (a *Adapter) ServeLookup(w http.ResponseWriter, r *http.Request, scope string) {
	lookup := lookupHandler{a.guard.Options, a.guard.store}
	scope = strings.Clone(scope) // the framework may reuse its bytes while a store still has it
	lookup.Scope = func(*http.Request) string { return scope }
	lookup.ServeHTTP(w, r)
}
