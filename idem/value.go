package idem

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
)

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
