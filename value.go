package idemkv

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
)

// JSONType is the Result.Type that DoValue stores.
const JSONType = "application/json"

// DoValue is Do for a Go value, which is stored with encoding/json. A retry gets
// what survives that, so the fields that matter must be exported. It also
// replays results without a type, such as a reconciler's, if they are JSON.
func DoValue[T any](ctx context.Context, s Store, req Request, fn func(context.Context, *Attempt) (T, error)) (value T, replayed bool, err error) {
	res, replayed, err := Do(ctx, s, req, func(ctx context.Context, a *Attempt) (Result, error) {
		var fnErr error
		value, fnErr = fn(ctx, a)
		kind := a.conclude(Result{}, fnErr).Kind
		if kind != Complete && kind != Fail {
			return Result{}, fnErr
		}
		body, err := json.Marshal(value)
		if err != nil { // the outcome is known all the same
			cause := errors.Join(fnErr, fmt.Errorf("%w: encoding a %T: %s", ErrNotStored, value, jsonProblem(err)))
			return Result{}, &verdict{attempt: a, kind: kind, noResult: true, cause: cause}
		}
		return Result{Type: JSONType, Body: body}, fnErr
	})
	if !replayed || errors.Is(err, ErrNoResult) {
		return value, replayed, err
	}
	if decodeErr := decodeValue(res, &value); decodeErr != nil {
		var zero T
		if err == nil {
			err = ErrCompleted
		}
		return zero, true, fmt.Errorf("%w; %w as a %T: %w", err, ErrNoResult, zero, decodeErr)
	}
	return value, true, err
}

func decodeValue[T any](res Result, value *T) error {
	if res.Type != JSONType && res.Type != "" {
		return fmt.Errorf("its type is %q", res.Type)
	}
	if !json.Valid(res.Body) {
		return errors.New("it is not JSON")
	}
	decoder := json.NewDecoder(bytes.NewReader(res.Body))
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
