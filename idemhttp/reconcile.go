package idemhttp

import (
	"errors"

	"github.com/idemkv/idemkv/idem"
)

// claim asks for the key, and once tries the route's way out of an unknown outcome.
func (x *exchange) claim() (idem.Claim, error) {
	ctx := x.r.Context()
	claim, err := x.claimKey()
	// Under KeyOnly the record can be another route's, which this one cannot vouch for.
	if !errors.Is(err, idem.ErrIndeterminate) || claim.Record.Operation != x.req.Operation {
		return claim, err
	}
	switch {
	case string(claim.Record.Checkpoint) == unansweredInGin: // which the route would take for its own checkpoint
		return claim, err
	case x.Reconcile != nil:
		x.reconcile(&claim.Record)
	case x.SafeToRerun:
		rerun := x.req
		rerun.TakeOver, rerun.IfAttempt = true, claim.Record.AttemptID()
		if claim, err = x.store.Claim(ctx, rerun); !errors.Is(err, idem.ErrStale) {
			return claim, err
		}
	default:
		return claim, err
	}
	// The record has moved on, through this request or another retry, or is still unknown.
	return x.claimKey()
}

func (x *exchange) reconcile(rec *idem.Record) {
	ctx, cancel := x.detach()
	defer cancel()
	_, err := idem.Resolve(ctx, x.store, *rec, x.Reconcile, idem.QuietPeriod(x.ReconcileAfter), idem.OnlyWhenQuiet())
	if err != nil && !errors.Is(err, idem.ErrStale) && !errors.Is(err, idem.ErrTooSoon) {
		x.Logger.ErrorContext(ctx, "idemhttp: outcome not reconciled", "request_id", x.req.RequestID, "error", err)
	}
}
