package idemhttp

import (
	"context"
	"net/http"
	"sync/atomic"

	"github.com/idemkv/idemkv"
)

// DefaultOutcome is what a status means unless Options.Outcome or the handler says otherwise.
func DefaultOutcome(status int) idemkv.UpdateKind {
	switch status {
	case http.StatusTemporaryRedirect, http.StatusPermanentRedirect, http.StatusUnauthorized, http.StatusForbidden,
		http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests:
		return idemkv.Release
	}
	switch status / 100 {
	case 2, 3:
		return idemkv.Complete
	case 4:
		return idemkv.Fail
	}
	return idemkv.Abandon // a 504 from a bank says nothing about the charge
}

// An Attempt is a handler's hold on its request's key. It is safe for concurrent
// use. A request that passed through unguarded has a nil Attempt, whose methods do
// nothing, so one handler serves requests with and without keys.
type Attempt struct {
	core    *idemkv.Attempt
	outcome atomic.Uint32
	refusal atomic.Int32 // the status with which an inner instance refused, having done nothing
}

func (a *Attempt) noteRefusal(status int) {
	if a != nil {
		a.refusal.Store(int32(status))
	}
}

type attemptKey struct{}

// AttemptFrom returns the attempt of the request whose context is ctx, or nil.
func AttemptFrom(ctx context.Context) *Attempt {
	a, _ := ctx.Value(attemptKey{}).(*Attempt)
	return a
}

// SetOutcome says what the response means, whatever its status: idemkv.Release
// for "nothing happened", Complete or Fail for "this is final", Abandon for "I do
// not know". The last call counts. A panic, a hijacked connection or silence after
// the context has ended still leaves the outcome unknown.
func (a *Attempt) SetOutcome(kind idemkv.UpdateKind) {
	if a != nil {
		a.outcome.Store(uint32(kind))
	}
}

// Checkpoint durably stores what a reconciler would need; see [idemkv.Attempt.Checkpoint].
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
func (a *Attempt) Record() idemkv.Record {
	if a == nil {
		return idemkv.Record{}
	}
	return a.core.Record()
}

// Token returns the token with which the handler can settle the record in its own
// database transaction, using Response.Result. Retries then get that response.
func (a *Attempt) Token() idemkv.Token {
	if a == nil {
		return idemkv.Token{}
	}
	return a.core.Token()
}
