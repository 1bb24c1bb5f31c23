package idemhttp

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"

	"github.com/felixge/httpsnoop"

	"github.com/idemkv/idemkv/idem"
)

// New returns middleware that runs a handler at most once for each scope and key,
// and gives retries the first response. It belongs inside authentication and
// authorisation, since a replay skips the handler. docs/http.md shows how to mount it
// in Gin, Echo and Fiber.
func New(store idem.Store, opts Options) (func(http.Handler) http.Handler, error) {
	if err := opts.resolve(store); err != nil {
		return nil, err
	}
	return func(next http.Handler) http.Handler {
		return &guard{Options: opts, store: store, next: next, bridge: callingBridge()}
	}, nil
}

type guard struct {
	Options
	store  idem.Store
	next   http.Handler
	bridge bridge
	// Whether next has ever answered behind Gin, and whether it has ever failed to.
	everAnswered, everSilent atomic.Bool
}

// An exchange is one guarded request on its way through the middleware.
type exchange struct {
	*guard
	w    http.ResponseWriter
	gin  ginWriter // nil unless w is or wraps Gin's writer
	r    *http.Request
	body *heldBody
	req  idem.Request
	ran  bool // the handler, under this exchange's claim
}

func (g *guard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	mayHaveKey := g.Key != nil || hasKey(r.Header)
	if !slices.Contains(g.Methods, r.Method) || !mayHaveKey && !g.RequireKey {
		g.next.ServeHTTP(w, r)
		return
	}
	x := exchange{guard: g, w: w, gin: ginWriterIn(w), r: r}
	x.req.RequestID = g.nameRequest(w, r)
	p := x.serve()
	if p == nil {
		return
	}
	x.stopGinIfUnsafe(nil)
	refuse := func(w http.ResponseWriter) { g.refuse(w, r, x.req.RequestID, p) }
	// An outer instance with another key must not store a refusal that will pass.
	switch outer := AttemptFrom(r.Context()); {
	case outer != nil && x.ran:
		outer.SetOutcome(idem.Abandon)
		refuse(w)
	case outer == nil || !p.Retryable && p.Code != CodeOutcomeUnknown:
		refuse(w)
	default:
		outer.noteInnerAnswer(httpsnoop.CaptureMetricsFn(w, refuse).Code, idem.Release)
	}
}

// serve answers the request, or returns the problem to answer it with.
func (x *exchange) serve() *Problem {
	defer func() {
		if x.body != nil {
			_ = x.body.Close()
		}
	}()
	if p := x.checkMount(); p != nil {
		return p
	}
	if p := x.admit(); p != nil {
		return p
	}
	if x.req.Key == "" || x.alreadyGuarded() {
		x.callHandler(x.r.Context(), x.w)
		return nil
	}
	if p := x.describe(); p != nil {
		return p
	}

	claim, err := x.claim()
	if err == nil {
		return x.run(&claim)
	}
	x.stopGinIfUnsafe(claim.Record.Checkpoint)
	switch {
	case errors.Is(err, idem.ErrCompleted):
		AttemptFrom(x.r.Context()).beginEffect() // so that an outer instance does not take a 410 for a failure
		return x.replay(&claim.Record)
	case errors.Is(err, idem.ErrFailed):
		return x.replay(&claim.Record)
	case errors.Is(err, idem.ErrConflict):
		return x.conflict(&claim.Record)
	case errors.Is(err, idem.ErrInFlight):
		return inFlight().about(&claim.Record)
	case errors.Is(err, idem.ErrIndeterminate):
		return outcomeUnknown(&claim.Record)
	}
	return storeProblem(err)
}

// alreadyGuarded reports whether an outer instance holds this very key. Claiming
// it again would wait for ourselves, and store the resulting 409 for good.
func (x *exchange) alreadyGuarded() bool {
	held := AttemptFrom(x.r.Context()).Token()
	return held.Key() == x.req.Key && held.Scope() == x.req.Scope
}

// detach returns a context that a client cannot end: stopping half way is what
// makes an outcome unknown.
func (x *exchange) detach() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(x.r.Context()), x.MaxRunTime)
}

func (x *exchange) callHandler(ctx context.Context, w http.ResponseWriter) {
	r := x.r.WithContext(ctx)
	r.Body = x.body
	defer func() {
		// net/http removes the temporary files of its own Request only.
		if r.MultipartForm != nil && r.MultipartForm != x.r.MultipartForm {
			_ = r.MultipartForm.RemoveAll()
		}
	}()
	x.next.ServeHTTP(w, r)
}
