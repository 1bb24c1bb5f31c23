package idemhttp

import (
	"context"
	"sync/atomic"

	"github.com/idemkv/idemkv/idem"
)

// An Attempt is a handler's hold on its request's key. It is safe for concurrent
// use. A request that passed through unguarded has a nil Attempt, whose methods do
// nothing, so one handler serves requests with and without keys.
type Attempt struct {
	core    *idem.Attempt
	outcome atomic.Uint32
	// These count the steps that may have acted. A step counts from before it starts,
	// so that one that is still under way when the handler answers is not missed.
	sends   atomic.Int64 // tries through a Transport
	effects atomic.Int64 // checkpoints, and runs of an inner instance
	inner   atomic.Pointer[innerAnswer]
}

// An innerAnswer is the last answer of an instance of the middleware, with another
// key, that the handler has called.
type innerAnswer struct {
	status  int
	outcome idem.UpdateKind
}

func (a *Attempt) beginEffect() {
	if a != nil {
		a.effects.Add(1)
	}
}

// countSend is called with 1 before a try, and with -1 after one that did nothing.
func (a *Attempt) countSend(delta int64) {
	if a != nil {
		a.sends.Add(delta)
	}
}

func (a *Attempt) noteInnerAnswer(status int, outcome idem.UpdateKind) {
	if a != nil {
		a.inner.Store(&innerAnswer{status, outcome})
	}
}

// noteInnerRun ends the step that began when inner's handler was called.
func (a *Attempt) noteInnerRun(inner *Attempt, status int, outcome idem.UpdateKind) {
	if a == nil {
		return
	}
	if outcome == idem.Void || (outcome == idem.Release || outcome == idem.Fail) && !inner.mayHaveActed() {
		a.effects.Add(-1)
	}
	a.noteInnerAnswer(status, outcome)
}

// mayHaveSent reports whether a server upstream may have acted on this request, in
// this attempt or an earlier one.
func (a *Attempt) mayHaveSent() bool { return a.Record().Attempt > 1 || a.sends.Load() > 0 }

func (a *Attempt) mayHaveActed() bool { return a.mayHaveSent() || a.effects.Load() > 0 }

type attemptKey struct{}

// AttemptFrom returns the attempt of the request whose context is ctx, or nil.
func AttemptFrom(ctx context.Context) *Attempt {
	a, _ := ctx.Value(attemptKey{}).(*Attempt)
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

// Checkpoint durably stores what a reconciler would need; see [idem.Attempt.Checkpoint].
func (a *Attempt) Checkpoint(ctx context.Context, checkpoint []byte) error {
	if a == nil {
		return nil
	}
	a.beginEffect()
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
