// Package frontend has what idemhttp and idemgrpc do alike, whatever the protocol.
package frontend

import (
	"context"
	"errors"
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
