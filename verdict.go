package idemkv

import (
	"errors"
	"fmt"
)

// A verdict is an error that tells one attempt's Run how to settle. Because it
// is returned and not set, it cannot outlive the situation that it describes.
type verdict struct {
	attempt  *Attempt
	kind     UpdateKind
	noResult bool
	cause    error
}

func (v *verdict) Error() string {
	if v.cause == nil {
		return "idemkv: attempt ended with " + v.kind.String()
	}
	return v.cause.Error()
}

func (v *verdict) Unwrap() error { return v.cause }

// Fail returns the error with which fn refuses the operation for good. The
// Result beside it is stored and replayed. Do's error matches ErrFailed and cause.
func (a *Attempt) Fail(cause error) error {
	if cause == nil {
		return &verdict{attempt: a, kind: Fail, cause: ErrFailed}
	}
	return &verdict{attempt: a, kind: Fail, cause: fmt.Errorf("%w: %w", ErrFailed, cause)}
}

// Release returns the error with which fn says that this attempt did nothing.
// Do's error matches cause, and is not nil even if that is.
func (a *Attempt) Release(cause error) error {
	return &verdict{attempt: a, kind: Release, cause: cause}
}

// Void returns the error with which fn says that it has checked, and that no
// attempt had any effect. Do's error matches cause, and is not nil even if that is.
func (a *Attempt) Void(cause error) error {
	return &verdict{attempt: a, kind: Void, cause: cause}
}

// conclude turns what fn returned into an update.
func (a *Attempt) conclude(res Result, err error) Update {
	if err == nil {
		return Update{Kind: Complete, Result: res}
	}
	// Only a plain chain counts. A verdict joined with another error, perhaps that
	// of a second try, no longer speaks for all that happened.
	for link := err; link != nil; link = errors.Unwrap(link) {
		v, ok := link.(*verdict) //nolint:errorlint // errors.As would look into joined errors
		if !ok || v.attempt != a {
			continue
		}
		u := Update{Kind: v.kind, NoResult: v.noResult}
		if v.kind == Fail && !v.noResult {
			u.Result = res
		}
		return u
	}
	return Update{Kind: Abandon}
}
