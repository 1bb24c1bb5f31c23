// Package frontend has what idemhttp, idemgrpc and the frameworks' modules do alike.
package frontend

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// The defaults of each frontend's options.
const (
	DefaultWait       = 5 * time.Second
	DefaultMaxRunTime = 5 * time.Minute
)

// Detach returns a context that a client cannot end: stopping half way is what
// makes an outcome unknown.
func Detach(ctx context.Context, maxRunTime time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), maxRunTime)
}

// A Recovery is what a frontend's options let a retry do about an unknown outcome.
type Recovery struct {
	Store                      idem.Store
	Reconcile                  idem.Investigator
	ReconcileAfter, MaxRunTime time.Duration
	SafeToRerun                bool
	// Log is told why Reconcile has failed.
	Log func(error)
}

// Retry tries Reconcile or SafeToRerun once, after req was refused with idem.ErrIndeterminate
// and the record in refused. It returns the new answer, for which it may claim again.
func (r Recovery) Retry(ctx context.Context, req idem.Request, refused idem.Claim, again func() (idem.Claim, error)) (idem.Claim, error) {
	switch rec := &refused.Record; {
	case rec.Operation != req.Operation: // under KeyOnly it can be another route's, which this one cannot vouch for
		return refused, idem.ErrIndeterminate
	case r.Reconcile != nil:
		ctx, cancel := Detach(ctx, r.MaxRunTime)
		defer cancel()
		_, err := idem.Resolve(ctx, r.Store, *rec, r.Reconcile, idem.QuietPeriod(r.ReconcileAfter), idem.OnlyWhenQuiet())
		if err != nil && !errors.Is(err, idem.ErrStale) && !errors.Is(err, idem.ErrTooSoon) {
			r.Log(err)
		}
	case r.SafeToRerun && !rec.Steps.NeedsInvestigation(): // a run in vain would restart the quiet period
		req.TakeOver, req.IfAttempt = true, rec.AttemptID()
		if claim, err := r.Store.Claim(ctx, req); !errors.Is(err, idem.ErrStale) {
			return claim, err
		}
	default:
		return refused, idem.ErrIndeterminate
	}
	// The record has moved on, through this retry or another, or is still unknown.
	return again()
}

// IsFinal reports whether retries get a replay after outcome.
func IsFinal(outcome idem.UpdateKind) bool { return outcome == idem.Complete || outcome == idem.Fail }

// ErrOutcomeUnknown makes idem.Run abandon the record.
var ErrOutcomeUnknown = errors.New("idemkv: the handler's answer does not tell whether it took effect")

// Verdict returns the error that makes idem.Run settle with outcome.
func Verdict(a *idem.Attempt, outcome idem.UpdateKind) error {
	switch outcome {
	case idem.Complete:
		return nil
	case idem.Fail:
		return a.Fail(nil)
	case idem.Release:
		return a.Release(nil)
	case idem.Void:
		return a.Void(nil)
	}
	return ErrOutcomeUnknown
}

// SettleWithoutResult completes or fails a record whose answer cannot be replayed. The function
// given to idem.Run must then return a plain error. That makes Run try to abandon the
// record, which changes nothing once it is settled.
func SettleWithoutResult(ctx context.Context, s idem.Store, a *idem.Attempt, outcome idem.UpdateKind, requestID string) error {
	_, err := s.Update(context.WithoutCancel(ctx), a.Token(), idem.Update{Kind: outcome, NoResult: true, RequestID: requestID})
	return err
}

// Misleads reports whether a caller could wrongly take an answer to mean that nothing happened, free
// a key of its own, and call again with a new one. The answer must then say that it may have acted.
// state and steps are the record's, and suggested is what the answer's status means by default.
func Misleads(state idem.State, steps idem.StepLog, suggested idem.UpdateKind) bool {
	switch {
	case state == idem.StateFree:
		return false
	case suggested == idem.Fail:
		return state != idem.StateFailed || steps.HasCompleted()
	}
	return suggested == idem.Release
}

// Answered drops what is written after a response. Echo gives a returned error to its
// HTTPErrorHandler again, and one that does not check Committed would add a second body.
type Answered struct{ http.ResponseWriter }

// WriteHeader does nothing.
func (Answered) WriteHeader(int) {}

// Write discards p.
func (Answered) Write(p []byte) (int, error) { return len(p), nil }

// Unwrap is for http.ResponseController.
func (w Answered) Unwrap() http.ResponseWriter { return w.ResponseWriter }
