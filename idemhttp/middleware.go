package idemhttp

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"

	"github.com/felixge/httpsnoop"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// New returns middleware that runs a handler at most once for each scope and key,
// and gives retries the first response. It belongs inside authentication and
// authorisation, since a replay skips the handler. For Gin, Echo and Fiber, use the
// modules idemgin, idemecho and idemfiber.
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
	next   http.Handler // nil in an Adapter
	bridge bridge
	// Whether next has ever answered behind Gin, and whether it has ever failed to.
	everAnswered, everSilent atomic.Bool
}

// An exchange is one guarded request on its way through the middleware.
type exchange struct {
	*guard
	w      http.ResponseWriter
	gin    ginWriter // nil unless w is or wraps Gin's writer
	r      *http.Request
	chain  Chain // nil unless an Adapter serves the request
	body   []byte
	held   bool // the framework holds body, and the handler reads it there
	memory share
	req    idem.Request
	called bool // the handler
	ran    bool // the handler, under this exchange's claim
}

func (g *guard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if g.ignores(r.Method, hasKey(r.Header)) {
		g.next.ServeHTTP(w, r)
		return
	}
	x := exchange{guard: g, w: w, gin: ginWriterIn(w), r: r}
	x.answer()
	if !x.called {
		setRoute(r, routeIn(g.next, r))
	}
}

// ignores reports whether a request goes straight to the handler.
func (g *guard) ignores(method string, hasKeyHeader bool) bool {
	// Under Resume, a request without a key goes on, since its handler needs an attempt for its steps.
	return !slices.Contains(g.Methods, method) || !hasKeyHeader && g.Key == nil && !g.RequireKey && !g.Resume
}

// answer gives the client the handler's response, a replay or a refusal.
func (x *exchange) answer() {
	g, w, r := x.guard, x.w, x.r
	x.memory.budget = g.Budget
	x.req.RequestID = g.nameRequest(w, r)
	p := x.serve()
	if p == nil {
		return
	}
	x.stopGinIfUnsafe(idem.Record{})
	refuse := func(w http.ResponseWriter) { g.refuse(w, r, x.req.RequestID, p) }
	// An outer instance with another key must not store a temporary refusal as its answer.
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
	if p := x.checkMount(); p != nil {
		return p
	}
	buffer := bodyBuffers.Get().(*bodyBuffer)
	defer func() {
		x.body = nil
		buffer.reset()
		bodyBuffers.Put(buffer)
		x.memory.shrinkTo(0)
	}()
	if p := x.admit(buffer); p != nil {
		return p
	}
	if x.req.Key == "" || x.alreadyGuarded() {
		ctx := x.r.Context()
		if x.Resume {
			ctx = idem.WithoutKey(ctx)
		}
		x.callHandler(ctx, nil)
		return nil
	}
	forBody := x.memory.held
	if p := x.describe(); p != nil {
		return p
	}

	claim, err := x.claim()
	if !errors.Is(err, idem.ErrConflict) { // no more fingerprints are needed
		x.memory.shrinkTo(forBody)
	}
	if err == nil {
		return x.run(&claim)
	}
	x.stopGinIfUnsafe(claim.Record)
	switch {
	case errors.Is(err, idem.ErrCompleted), errors.Is(err, idem.ErrFailed):
		return x.replay(&claim.Record)
	case errors.Is(err, idem.ErrConflict):
		return x.conflict(&claim.Record)
	case errors.Is(err, idem.ErrInFlight):
		return inFlight().about(&claim.Record)
	case errors.Is(err, idem.ErrIndeterminate):
		return outcomeUnknown(&claim.Record)
	case errors.Is(err, idem.ErrQuarantined):
		return outcomeUnknown(&claim.Record).because(err)
	}
	return storeProblem(err)
}

// alreadyGuarded reports whether an outer instance holds this very key. Claiming
// it again would wait for ourselves, and store the resulting 409 for good.
func (x *exchange) alreadyGuarded() bool {
	held := AttemptFrom(x.r.Context()).Token()
	return held.Key() == x.req.Key && held.Scope() == x.req.Scope
}

// callHandler runs the handler, whose response goes to rec or, if that is nil, to the client.
func (x *exchange) callHandler(ctx context.Context, rec *recorder) Answer {
	r, cleanUp := withBody(x.memory.passOn(ctx), x.r, x.body)
	defer cleanUp()
	if x.held {
		r.Body = x.r.Body
	}
	x.called = true
	defer func() { setRoute(x.r, r.Pattern) }()
	switch {
	case x.chain == nil && rec == nil:
		x.next.ServeHTTP(x.w, r)
	case x.chain == nil:
		x.next.ServeHTTP(rec.writer(), r)
	case rec == nil:
		x.chain.Pass(r)
	default:
		answer := x.chain.Run(rec.writer(), r)
		if answer == Written && rec.response.Status == 0 { // but not to the recorder
			return Unseen
		}
		return answer
	}
	return Written
}

var errNothingToReplay = errors.New("idemhttp: the response is too large, or not whole")

// An ending is what one run of the handler came to.
type ending struct {
	answer     Answer
	outcome    idem.UpdateKind
	replayable bool   // the response is whole, and was given to the store
	timedOut   bool   // the handler wrote nothing, and its context had ended
	unfounded  bool   // the handler gave a final answer, while one of its steps is unknown
	blamed     bridge // this bridge kept the handler's answer from the recorder
	storeErr   error  // from settling without a result
}

// run calls the handler for a claim that was acquired, stores its response, and
// only then sends it.
func (x *exchange) run(claim *idem.Claim) *Problem {
	ctx, cancel := frontend.Detach(x.r.Context(), x.MaxRunTime)
	defer cancel()
	rec := &recorder{client: x.w, limit: x.MaxResponseBytes}
	outer, attempt := AttemptFrom(ctx), new(Attempt)
	var end ending
	returned := false
	defer func() {
		// Echo's Recover writes its 500 to the recorder, which would leave the client an empty 200.
		if !returned && x.bridge == echoBridge && !rec.streaming && !rec.hijacked {
			http.Error(x.w, http.StatusText(http.StatusInternalServerError), http.StatusInternalServerError)
		}
	}()

	_, err := idem.Run(ctx, x.store, *claim, func(ctx context.Context, core *idem.Attempt) (idem.Result, error) {
		x.ran = true
		outer.beginInnerRun()
		attempt.core = core
		end.answer = x.callHandler(context.WithValue(ctx, attemptKey{}, attempt), rec)
		return x.conclude(ctx, attempt, rec, &end)
	})
	returned = true
	if !x.ran { // the claim took so long that it had to be renewed, and could not be
		return storeUnavailable(err)
	}
	outer.noteInnerRun(attempt, rec.response.Status, end.outcome)

	err = cmp.Or(end.storeErr, err)
	// ErrSettled is no loss: the handler has stored an outcome itself, by its token.
	lost := (end.storeErr != nil || errors.Is(err, idem.ErrNotStored)) && !errors.Is(err, idem.ErrSettled)
	if lost {
		x.Logger.ErrorContext(ctx, "idemhttp: outcome not stored", "request_id", x.req.RequestID, "status", rec.response.Status, "error", err)
	}
	switch state, steps := attempt.core.Final(); {
	case end.answer == Deferred && state != idem.StateFree: // the status is yet to be chosen
		x.w.Header().Set(HeaderMayHaveActed, "true")
	case end.answer != Unseen && rec.response.Status != 0 && !rec.streaming:
		markIfMisleading(x.w.Header(), state, steps, effectiveStatus(rec.response.Status, rec.header))
	}
	switch {
	case end.answer == Unseen:
		return nil
	case end.answer == Deferred:
		rec.sendHeader(end.outcome == idem.Release || end.outcome == idem.Void)
		return nil
	case end.blamed != noBridge:
		p := end.blamed.refusal()
		p.Detail = "this request may have taken effect: " + p.Detail
		return p
	case end.timedOut, end.unfounded && !rec.streaming:
		return outcomeUnknown(&claim.Record)
	}
	rec.send(!frontend.IsFinal(end.outcome) || end.replayable && !lost)
	return nil
}

// conclude fills in end once the handler has returned. Its result and error tell
// idem.Run how to settle the record.
func (x *exchange) conclude(ctx context.Context, a *Attempt, rec *recorder, end *ending) (idem.Result, error) {
	end.outcome = idem.Abandon
	// net/http would turn this silence into a 200.
	end.timedOut = rec.response.Status == 0 && !rec.hijacked && ctx.Err() != nil
	end.blamed = x.bridgeThatHidAnswer(rec)
	if x.gin != nil && !end.timedOut {
		x.noteGinRun(ctx, a, end.blamed == noBridge)
	}
	if end.answer == Unseen || rec.hijacked || end.timedOut || end.blamed != noBridge {
		return idem.Result{}, frontend.ErrOutcomeUnknown
	}
	rec.finish()
	if end.answer == Deferred { // the recorder's 200 means nothing
		end.outcome = cmp.Or(a.stated(http.StatusInternalServerError), idem.Abandon)
	} else {
		end.outcome = x.judge(ctx, a, rec)
	}
	if end.unfounded = frontend.IsFinal(end.outcome) && a.core.UnknownStep() != nil; end.unfounded {
		end.outcome = idem.Abandon
	}
	if !frontend.IsFinal(end.outcome) {
		return idem.Result{}, frontend.Verdict(a.core, end.outcome)
	}
	res, err := rec.response.Result()
	end.replayable = err == nil && end.answer != Deferred && !rec.streaming &&
		(x.r.Method == http.MethodHead || rec.hasDeclaredLength())
	if end.replayable {
		return res, frontend.Verdict(a.core, end.outcome)
	}
	end.storeErr = frontend.SettleWithoutResult(ctx, x.store, a.core, end.outcome, x.req.RequestID)
	return idem.Result{}, errNothingToReplay
}
