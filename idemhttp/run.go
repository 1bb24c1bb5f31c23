package idemhttp

import (
	"context"
	"errors"

	"github.com/idemkv/idemkv"
)

var errOutcomeUnknown = errors.New("idemhttp: the handler's answer does not tell whether it took effect")

// run calls the handler for a claim that was acquired, stores its response, and
// only then sends it.
func (x *exchange) run(claim *idemkv.Claim) *Problem {
	ctx, cancel := x.detach()
	defer cancel()
	rec := &recorder{client: x.w, limit: x.MaxResponseBytes}
	outcome, timedOut, whole := idemkv.Abandon, false, false

	_, err := idemkv.Run(ctx, x.store, *claim, func(ctx context.Context, core *idemkv.Attempt) (idemkv.Result, error) {
		x.ran = true
		attempt := &Attempt{core: core}
		x.callHandler(context.WithValue(ctx, attemptKey{}, attempt), rec.writer())
		// net/http would turn this silence into a 200.
		timedOut = rec.response.Status == 0 && !rec.hijacked && ctx.Err() != nil
		if timedOut || rec.hijacked {
			return idemkv.Result{}, errOutcomeUnknown
		}
		rec.finish()
		outcome = idemkv.UpdateKind(attempt.outcome.Load())
		// An inner refusal releases only if it was passed on, since the handler may have acted before it.
		if outcome == 0 && int(attempt.refusal.Load()) == rec.response.Status {
			outcome = idemkv.Release
			AttemptFrom(x.r.Context()).noteRefusal(rec.response.Status)
		}
		if outcome == 0 {
			outcome = x.Outcome(rec.response.Status)
			// A 408 or 499 for being cut off proves nothing. Err is last: its first call builds the context.
			if outcome != idemkv.Complete && ctx.Err() != nil {
				outcome = idemkv.Abandon
			}
		}
		var res idemkv.Result
		if isFinal(outcome) {
			var err error
			res, err = rec.response.Result()
			if whole = err == nil && !rec.streaming; !whole {
				return idemkv.Result{}, x.settleWithoutResult(ctx, core, outcome)
			}
		}
		return res, verdict(core, outcome)
	})

	if !x.ran { // the claim took so long that it had to be renewed, and could not be
		return storeUnavailable(err)
	}
	// ErrSettled means that the handler has stored an outcome by its token.
	lost := errors.Is(err, idemkv.ErrNotStored) && !errors.Is(err, idemkv.ErrSettled)
	if lost {
		x.Logger.ErrorContext(ctx, "idemhttp: outcome not stored", "request_id", x.req.RequestID, "status", rec.response.Status, "error", err)
	}
	if timedOut {
		return outcomeUnknown(&claim.Record)
	}
	rec.send(!isFinal(outcome) || whole && !lost)
	return nil
}

func isFinal(outcome idemkv.UpdateKind) bool {
	return outcome == idemkv.Complete || outcome == idemkv.Fail
}

// verdict returns the error that makes idemkv.Run settle with outcome.
func verdict(a *idemkv.Attempt, outcome idemkv.UpdateKind) error {
	switch outcome {
	case idemkv.Complete:
		return nil
	case idemkv.Fail:
		return a.Fail(nil)
	case idemkv.Release:
		return a.Release(nil)
	case idemkv.Void:
		return a.Void(nil)
	}
	return errOutcomeUnknown
}

// settleWithoutResult records that the operation finished with nothing to replay.
// It returns a plain error either way: Run then abandons the record only if it is
// still open, and never stores an empty result in place of the real one.
func (x *exchange) settleWithoutResult(ctx context.Context, a *idemkv.Attempt, outcome idemkv.UpdateKind) error {
	_, err := x.store.Update(ctx, a.Token(), idemkv.Update{Kind: outcome, NoResult: true, RequestID: x.req.RequestID})
	if err != nil {
		return errors.Join(idemkv.ErrNotStored, err)
	}
	return idemkv.ErrNoResult
}
