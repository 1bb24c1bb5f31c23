package idem

import (
	"context"
	"errors"
	"fmt"
)

// Do runs fn at most once for req's key, however often and however concurrently
// it is called, and gives retries the first result with replayed set.
//
// It renews the lease while fn runs, and cancels fn's context if ownership is
// lost. What fn returns decides what becomes of the key:
//
//	nil                  completed: retries get the result
//	attempt.Fail(err)    failed: retries get the result and ErrFailed
//	attempt.Release(err) free: this attempt did nothing, and a retry runs fn
//	attempt.Void(err)    free: no attempt did anything
//	any other error      indeterminate, as after a panic: an error does not
//	                     prove that nothing happened
//
// Do returns fn's error, or a refusal of Store.Claim other than ErrCompleted. If
// the outcome cannot be stored, it returns fn's result with ErrNotStored. The errors
// of this package always describe this call's own record: if fn returns those of a
// nested call, Do's error no longer matches them.
func Do(ctx context.Context, s Store, req Request, fn func(context.Context, *Attempt) (Result, error)) (res Result, replayed bool, err error) {
	return do(ctx, s, &req, fn, nil)
}

func do(ctx context.Context, s Store, req *Request, fn func(context.Context, *Attempt) (Result, error), encode encoder) (res Result, replayed bool, err error) {
	claim, err := claimFrom(ctx, s, req)
	if err != nil {
		return Replay(&claim.Record, err)
	}
	res, err = run(ctx, s, &claim, fn, encode)
	return res, false, err
}

// Replay returns what Do returns for a claim that was refused, given the claim's record.
func Replay(rec *Record, refusal error) (res Result, replayed bool, err error) {
	completed := errors.Is(refusal, ErrCompleted)
	if completed && !rec.NoResult {
		return rec.Result, true, nil
	}
	return rec.Result, completed || errors.Is(refusal, ErrFailed), refusal
}

// Run is the second half of Do, for a claim that has been acquired. It serves
// those who need the Record of a refusal, or who claim in batches. If a third
// of the claim's lease has passed, Run renews it first, and does not run fn if
// that fails.
func Run(ctx context.Context, s Store, claim Claim, fn func(context.Context, *Attempt) (Result, error)) (Result, error) {
	if claim.Token.IsZero() {
		return Result{}, fmt.Errorf("%w: Run needs a claim that was acquired", ErrInvalid)
	}
	return run(ctx, s, &claim, fn, nil)
}

// An encoder makes the result for an outcome that is final, given the function's error.
type encoder func(fnErr error) (Result, error)

func run(ctx context.Context, s Store, claim *Claim, fn func(context.Context, *Attempt) (Result, error), encode encoder) (Result, error) {
	running, a, err := startAttempt(ctx, s, claim)
	if err != nil {
		return Result{}, err
	}
	returned := false
	defer func() {
		if !returned { // a panic or runtime.Goexit, which goes on from here
			_, _ = a.settle(Update{Kind: Abandon}) // failing that, the lease runs out
		}
	}()
	res, fnErr := fn(running, a)
	u := a.judge.Conclude(res, fnErr)

	// A known outcome is stored even if its result cannot be, or the key would be left indeterminate.
	var noResult error
	if encode != nil && u.Kind.leadsTo().Settled() {
		u.Result, noResult = encode(fnErr)
		u.NoResult = noResult != nil
	}
	returned = true
	rec, storeErr := a.settle(u)
	if errors.Is(storeErr, ErrTooLarge) {
		u.Result, u.NoResult, noResult = Result{}, true, storeErr
		rec, storeErr = a.settle(u)
	}

	// ErrSettled after a plain error: fn settled by its token, say in its own transaction.
	if u.Kind == Abandon && errors.Is(storeErr, ErrSettled) {
		storeErr = nil
	}
	if storeErr != nil && u.Kind == Fail && !rec.State.Settled() {
		rec.State = StateFailed // the refusal is real, and ErrNotStored says the rest
	}
	err = a.judge.Report(fnErr, rec.State)
	if notStored := errors.Join(noResult, storeErr); notStored != nil {
		return res, errors.Join(err, fmt.Errorf("%w: %w", ErrNotStored, notStored))
	}
	return res, err
}
