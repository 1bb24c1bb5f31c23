package idem

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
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
	if u.Kind == Release {
		u.Kind = a.VerdictIn(fnErr)
	}
	if unknown := a.closeSteps(); unknown != nil && u.Kind != Abandon && u.Kind != Void {
		u, res, fnErr = Update{Kind: Abandon}, Result{}, errors.Join(unknown, fnErr)
	}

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

	if u.Kind == Void && a.final == StateFree { // its calls did nothing, so the enclosing attempts must not count them
		a.outer.CountCall(-a.calls.Load())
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

// JSONType is the Result.Type that DoValue stores.
const JSONType = "application/json"

// failureType is the Result.Type of a failure with a Reason. Its body is a storedFailure.
const failureType = "application/vnd.idemkv.failure+json"

type storedFailure[T any] struct {
	Reason Reason `json:"reason"`
	Value  T      `json:"value"`
}

// A Reason is a cause of failure that DoValue stores and replays. Other causes reach
// only the first caller, since their text may not be fit to keep.
//
//	const ErrNoFunds = idem.Reason("insufficient funds")
//	return receipt, attempt.Fail(ErrNoFunds) // for each retry too, errors.Is(err, ErrNoFunds)
type Reason string

// Error returns the reason's text.
func (r Reason) Error() string { return string(r) }

// DoValue is Do for a Go value, which is stored with encoding/json. A retry gets
// what survives that, so the fields that matter must be exported. A failure keeps
// its value too, and its cause if that is or wraps a Reason. DoValue also replays
// results without a type, such as a reconciler's, if they are JSON.
func DoValue[T any](ctx context.Context, s Store, req Request, fn func(context.Context, *Attempt) (T, error)) (value T, replayed bool, err error) {
	res, replayed, err := do(ctx, s, &req, func(ctx context.Context, a *Attempt) (_ Result, err error) {
		value, err = fn(ctx, a)
		return Result{}, err
	}, func(fnErr error) (Result, error) { return encodeValue(value, fnErr) })
	if !replayed || errors.Is(err, ErrNoResult) {
		return value, replayed, err
	}
	stored, decodeErr := decodeValue[T](res)
	switch {
	case decodeErr != nil:
		return value, true, fmt.Errorf("%w; %w as a %T: %w", cmp.Or(err, ErrCompleted), ErrNoResult, value, decodeErr)
	case err != nil && stored.Reason != "":
		err = fmt.Errorf("%w: %w", err, stored.Reason)
	}
	return stored.Value, true, err
}

func encodeValue[T any](value T, fnErr error) (res Result, err error) {
	if reason, ok := errors.AsType[Reason](fnErr); ok {
		res.Type = failureType
		res.Body, err = json.Marshal(storedFailure[T]{reason, value})
	} else {
		res.Type = JSONType
		res.Body, err = json.Marshal(value)
	}
	if err != nil {
		return Result{}, fmt.Errorf("encoding a %T: %s", value, jsonProblem(err))
	}
	return res, nil
}

func decodeValue[T any](res Result) (stored storedFailure[T], err error) {
	switch res.Type {
	case failureType:
		err = decodeJSON(res.Body, &stored)
	case JSONType, "":
		err = decodeJSON(res.Body, &stored.Value)
	default:
		err = fmt.Errorf("its type is %q", res.Type)
	}
	return stored, err
}

func decodeJSON[T any](body []byte, value *T) error {
	if !json.Valid(body) {
		return errors.New("it is not JSON")
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber() // an amount in an untyped field keeps every digit
	if err := decoder.Decode(value); err != nil {
		return errors.New(jsonProblem(err))
	}
	return nil
}

// jsonProblem describes an error of encoding/json, whose own text can quote the result.
func jsonProblem(err error) string {
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Sprintf("a stored value does not fit a %v", mismatch.Type)
	}
	if unsupported, ok := errors.AsType[*json.UnsupportedTypeError](err); ok {
		return unsupported.Error()
	}
	return fmt.Sprintf("encoding/json refuses it with a %T", err)
}
