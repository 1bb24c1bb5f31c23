package idemhttp

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// An Attempt is a handler's hold on its request's key. It is safe for concurrent
// use. A request that passed through unguarded has a nil Attempt, whose methods do
// nothing, so one handler serves requests with and without keys.
type Attempt struct {
	core    *idem.Attempt
	outcome atomic.Uint32 // from SetOutcome
	verdict atomic.Uint32 // from NoteError
	// innerRuns counts the runs of an inner instance that may have acted. A run counts from
	// before it starts, so that one that is still under way when the handler answers is not missed.
	innerRuns atomic.Int64
	inner     atomic.Pointer[innerAnswer]
}

// An innerAnswer is the last answer of an instance of the middleware, with another
// key, that the handler has called.
type innerAnswer struct {
	status  int
	outcome idem.UpdateKind
}

func (a *Attempt) beginInnerRun() {
	if a != nil {
		a.innerRuns.Add(1)
	}
}

func (a *Attempt) noteInnerAnswer(status int, outcome idem.UpdateKind) {
	if a != nil {
		a.inner.Store(&innerAnswer{status, outcome})
	}
}

// noteInnerRun records an inner instance's answer, and stops counting its run if that did nothing.
func (a *Attempt) noteInnerRun(inner *Attempt, status int, outcome idem.UpdateKind) {
	if a == nil {
		return
	}
	if state, _ := inner.core.Final(); outcome == idem.Void && state == idem.StateFree || (outcome == idem.Release || outcome == idem.Fail) && !inner.mayHaveActed() {
		a.innerRuns.Add(-1)
	}
	a.noteInnerAnswer(status, outcome)
}

func (a *Attempt) mayHaveActed() bool { return a.innerRuns.Load() > 0 || a.core.MayHaveActed() }

type attemptKey struct{}

// AttemptFrom returns the attempt of the request whose context is ctx, or nil. For idem.Step, use idem.AttemptFrom.
func AttemptFrom(ctx context.Context) *Attempt {
	a, found := ctx.Value(attemptKey{}).(*Attempt)
	if !found {
		a, _ = idem.RequestContext(ctx).Value(attemptKey{}).(*Attempt)
	}
	return a
}

// SetOutcome says what the response means, whatever its status: idem.Release
// for "nothing happened", Complete or Fail for "this is final", Abandon for "I do
// not know". The last call counts. A panic, a hijacked connection or silence after
// the context has ended still leaves the outcome unknown.
func (a *Attempt) SetOutcome(kind idem.UpdateKind) {
	if a != nil {
		a.outcome.Store(uint32(kind))
	}
}

// NoteError takes the error that a handler ends with. If that is a verdict of the request's idem.Attempt,
// as from a failed or released Step, it says what an error response means. SetOutcome comes before it.
// idemecho and idemfiber call this with the error that a handler returns.
func (a *Attempt) NoteError(err error) {
	if a != nil && err != nil {
		a.verdict.Store(uint32(a.core.VerdictIn(err)))
	}
}

// stated returns what the handler has said of its response, or zero.
func (a *Attempt) stated(status int) idem.UpdateKind {
	if outcome := a.outcome.Load(); outcome != 0 || status < http.StatusBadRequest {
		return idem.UpdateKind(outcome)
	}
	verdict := idem.UpdateKind(a.verdict.Load())
	if verdict == idem.Release && a.innerRuns.Load() > 0 { // it may be a step's, which speaks only for that step
		return idem.Abandon
	}
	return verdict
}

// Checkpoint durably stores what a reconciler would need; see [idem.Attempt.Checkpoint].
func (a *Attempt) Checkpoint(ctx context.Context, checkpoint []byte) error {
	if a == nil {
		return nil
	}
	return a.core.Checkpoint(ctx, checkpoint)
}

// SetReference durably stores a business reference that was not known at the claim.
func (a *Attempt) SetReference(ctx context.Context, reference string) error {
	if a == nil {
		return nil
	}
	return a.core.SetReference(ctx, reference)
}

// Record returns the record as it was claimed. When Options.SafeToRerun runs the
// handler again, its Attempt is above 1 and it has the last checkpoint.
func (a *Attempt) Record() idem.Record {
	if a == nil {
		return idem.Record{}
	}
	return a.core.Record()
}

// Token returns the token with which the handler can settle the record in its own
// database transaction, using Response.Result. Retries then get that response.
func (a *Attempt) Token() idem.Token {
	if a == nil {
		return idem.Token{}
	}
	return a.core.Token()
}

// statusCancelled is what Connect, gRPC gateways and nginx answer for a call that was cut off.
const statusCancelled = 499

// DefaultOutcome is what a status means unless Options.Outcome or the handler says
// otherwise. Once something may have acted, the middleware overrules both it and
// Options.Outcome where they would free the key, or fail it for a status that can
// mean "not yet".
func DefaultOutcome(status int) idem.UpdateKind {
	switch status {
	case http.StatusTemporaryRedirect, http.StatusPermanentRedirect, http.StatusUnauthorized, http.StatusForbidden,
		http.StatusRequestTimeout, http.StatusPreconditionFailed, http.StatusTooEarly, http.StatusPreconditionRequired,
		http.StatusTooManyRequests:
		return idem.Release
	case statusCancelled:
		return idem.Abandon
	}
	switch status / 100 {
	case 2, 3:
		return idem.Complete
	case 4:
		return idem.Fail
	}
	return idem.Abandon // a 504 from a bank says nothing about the charge
}

// judge returns what the handler's finished answer proves about its attempt.
func (x *exchange) judge(ctx context.Context, a *Attempt, rec *recorder) idem.UpdateKind {
	if stated := a.stated(rec.response.Status); stated != 0 {
		return stated
	}
	status, header := effectiveStatus(rec.response.Status, rec.header), rec.response.Header
	outcome := x.Outcome(status)
	inner := a.inner.Load()
	passedOn := inner != nil && inner.status == rec.response.Status // the handler passed on an inner instance's answer
	if passedOn {
		outcome = inner.outcome
	} else if outcome == idem.Fail && invitesRetry(status, header) {
		outcome = idem.Release
	}
	switch {
	case outcome == idem.Complete:
		return outcome
	case ctx.Err() != nil: // an answer to being cut off proves nothing
		return idem.Abandon
	case !a.mayHaveActed(), outcome == idem.Fail && a.core.RefusedByStep() && a.innerRuns.Load() == 0:
		return outcome
	case outcome != idem.Fail, canMeanNotYet(status, header):
		return idem.Abandon
	case !passedOn && a.core.MayHaveCalled() && status == http.StatusUnprocessableEntity: // a bank's "this key was used", by an earlier try
		return idem.Abandon
	}
	return idem.Fail
}

// invitesRetry reports whether a status that is otherwise final asks for the same request again.
func invitesRetry(status int, header http.Header) bool {
	return (status == http.StatusBadRequest || status == http.StatusConflict) && header.Get("Retry-After") != ""
}

// canMeanNotYet reports whether a refusal could turn into a success with time.
func canMeanNotYet(status int, header http.Header) bool {
	return status == http.StatusNotFound || pointsToAnotherRequest(status) ||
		DefaultOutcome(status) != idem.Fail || header.Get("Retry-After") != ""
}

// pointsToAnotherRequest reports whether a server gives this status when an earlier
// request with the same key is running, or has finished.
func pointsToAnotherRequest(status int) bool {
	return status == http.StatusConflict || status == http.StatusGone || status == http.StatusLocked
}

func markIfMisleading(header http.Header, state idem.State, steps idem.StepLog, status int) {
	if frontend.Misleads(state, steps, DefaultOutcome(status)) {
		header.Set(HeaderMayHaveActed, "true")
	}
}

// cleanlyRefused reports whether the result of one send proves that the server did nothing.
func cleanlyRefused(resp *http.Response, err error) bool {
	if err != nil {
		failed, ok := errors.AsType[*net.OpError](err)
		return ok && failed.Op == "dial"
	}
	// Connect sends trailers as headers with a prefix. A timeout middleware can answer 408 while its handler goes on.
	status, header := resp.StatusCode, resp.Header
	if len(header[HeaderMayHaveActed]) > 0 || len(header["Trailer-"+HeaderMayHaveActed]) > 0 || status == http.StatusRequestTimeout {
		return false
	}
	outcome := DefaultOutcome(status)
	if outcome == idem.Fail { // with Retry-After, it may be a server's own way to say "in progress"
		return !pointsToAnotherRequest(status) && header.Get("Retry-After") == ""
	}
	return outcome == idem.Release
}

// grpcStatuses has the HTTP status for each gRPC code that says what happened.
// RESOURCE_EXHAUSTED is left out, since a reply that is too large also gets it.
var grpcStatuses = map[string]int{
	"0":  http.StatusOK,
	"3":  http.StatusBadRequest,   // INVALID_ARGUMENT
	"5":  http.StatusNotFound,     // NOT_FOUND
	"6":  http.StatusConflict,     // ALREADY_EXISTS
	"7":  http.StatusForbidden,    // PERMISSION_DENIED
	"9":  http.StatusBadRequest,   // FAILED_PRECONDITION
	"11": http.StatusBadRequest,   // OUT_OF_RANGE
	"16": http.StatusUnauthorized, // UNAUTHENTICATED
}

// effectiveStatus looks behind gRPC's 200, which it sends for errors too. header includes the trailers.
func effectiveStatus(status int, header http.Header) int {
	if status != http.StatusOK {
		return status
	}
	for name, values := range header {
		if len(values) == 0 || !strings.EqualFold(strings.TrimPrefix(name, http.TrailerPrefix), "Grpc-Status") {
			continue
		}
		if meant, known := grpcStatuses[values[0]]; known {
			return meant
		}
		return http.StatusInternalServerError
	}
	return status
}
