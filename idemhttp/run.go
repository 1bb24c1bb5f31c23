package idemhttp

import (
	"context"
	"errors"
	"net/http"

	"github.com/idemkv/idemkv/idem"
)

var (
	errOutcomeUnknown  = errors.New("idemhttp: the handler's answer does not tell whether it took effect")
	errNothingToReplay = errors.New("idemhttp: the response is too large, or not whole")
)

// An ending is what one run of the handler came to.
type ending struct {
	outcome    idem.UpdateKind
	replayable bool   // the response is whole, and was given to the store
	timedOut   bool   // the handler wrote nothing, and its context had ended
	blamed     bridge // this bridge kept the handler's answer from the recorder
	storeErr   error  // from settling without a result
}

// run calls the handler for a claim that was acquired, stores its response, and
// only then sends it.
func (x *exchange) run(claim *idem.Claim) *Problem {
	ctx, cancel := x.detach()
	defer cancel()
	rec := &recorder{client: x.w, limit: x.MaxResponseBytes}
	outer, attempt := AttemptFrom(ctx), new(Attempt)
	var end ending
	returned := false
	defer func() {
		if !returned && !rec.streaming && !rec.hijacked {
			x.answerPanic()
		}
	}()

	_, err := idem.Run(ctx, x.store, *claim, func(ctx context.Context, core *idem.Attempt) (idem.Result, error) {
		x.ran = true
		outer.beginEffect()
		attempt.core = core
		x.callHandler(context.WithValue(ctx, attemptKey{}, attempt), rec.writer())
		return x.conclude(ctx, attempt, rec, &end)
	})
	returned = true
	if !x.ran { // the claim took so long that it had to be renewed, and could not be
		return storeUnavailable(err)
	}
	outer.noteInnerRun(attempt, rec.response.Status, end.outcome)

	// ErrSettled means that the handler has stored an outcome by its token.
	if end.storeErr != nil {
		err = end.storeErr
	}
	lost := (end.storeErr != nil || errors.Is(err, idem.ErrNotStored)) && !errors.Is(err, idem.ErrSettled)
	if lost {
		x.Logger.ErrorContext(ctx, "idemhttp: outcome not stored", "request_id", x.req.RequestID, "status", rec.response.Status, "error", err)
	}
	switch {
	case end.blamed != noBridge:
		p := end.blamed.refusal()
		p.Detail = "this request may have taken effect: " + p.Detail
		return p
	case end.timedOut:
		return outcomeUnknown(&claim.Record)
	}
	rec.send(!isFinal(end.outcome) || end.replayable && !lost)
	return nil
}

// conclude fills in end once the handler has returned, and returns what makes
// idem.Run settle accordingly.
func (x *exchange) conclude(ctx context.Context, a *Attempt, rec *recorder, end *ending) (idem.Result, error) {
	end.outcome = idem.Abandon
	// net/http would turn this silence into a 200.
	end.timedOut = rec.response.Status == 0 && !rec.hijacked && ctx.Err() != nil
	end.blamed = x.bridgeThatHidAnswer(rec)
	if x.gin != nil && !end.timedOut {
		x.noteGinRun(ctx, a, end.blamed == noBridge)
	}
	if rec.hijacked || end.timedOut || end.blamed != noBridge {
		return idem.Result{}, errOutcomeUnknown
	}
	rec.finish()
	end.outcome = x.judge(ctx, a, rec)
	if !isFinal(end.outcome) {
		return idem.Result{}, verdict(a.core, end.outcome)
	}
	res, err := rec.response.Result()
	end.replayable = err == nil && !rec.streaming && (x.r.Method == http.MethodHead || rec.hasDeclaredLength())
	if end.replayable {
		return res, verdict(a.core, end.outcome)
	}
	// The operation finished with nothing to replay. After a plain error Run abandons
	// the record only if it is still open, so it never stores an empty result.
	update := idem.Update{Kind: end.outcome, NoResult: true, RequestID: x.req.RequestID}
	_, end.storeErr = x.store.Update(context.WithoutCancel(ctx), a.Token(), update)
	return idem.Result{}, errNothingToReplay
}

// verdict returns the error that makes idem.Run settle with outcome.
func verdict(a *idem.Attempt, outcome idem.UpdateKind) error {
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
	return errOutcomeUnknown
}
