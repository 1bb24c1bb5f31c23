package idem

import (
	"errors"
	"fmt"
	"slices"
)

// A Judge turns what a function returns into the update for its record. Do has one
// for each run, and so does a store that runs functions itself, such as in a
// transaction. The zero value is ready. A Judge is known by its address, so that the
// verdict of a nested call cannot settle the outer one.
type Judge struct {
	_ byte // values without a size can share an address
}

// A verdict is an error that tells its judge how to settle. Because it is
// returned and not set, it cannot outlive the situation that it describes.
type verdict struct {
	judge *Judge
	kind  UpdateKind
	cause error
	// ofStep is set if Step returned it. Such a verdict does not settle an enclosing step.
	ofStep bool
}

func (v *verdict) Error() string {
	if v.cause == nil {
		return "idemkv: attempt ended with " + v.kind.String()
	}
	return v.cause.Error()
}

func (v *verdict) Unwrap() error { return v.cause }

// Verdict returns the error with which the function asks for Fail, Release or Void.
// It matches cause, and for Fail also ErrFailed.
func (j *Judge) Verdict(kind UpdateKind, cause error) error {
	switch {
	case kind == Fail && cause == nil:
		cause = ErrFailed
	case kind == Fail:
		cause = fmt.Errorf("%w: %w", ErrFailed, cause)
	}
	return &verdict{judge: j, kind: kind, cause: cause}
}

// Conclude returns the update for what the function returned: Complete without an
// error, the kind of one of j's own verdicts, and otherwise Abandon.
//
// A verdict counts only at the end of a plain chain of wrappers. Joined with another
// error, perhaps that of a second try, it no longer speaks for all that happened.
func (j *Judge) Conclude(res Result, err error) Update {
	if err == nil {
		return Update{Kind: Complete, Result: res}
	}
	switch v := j.verdictIn(err); {
	case v == nil:
		return Update{Kind: Abandon}
	case v.kind == Fail:
		return Update{Kind: Fail, Result: res}
	default:
		return Update{Kind: v.kind}
	}
}

func (j *Judge) verdictIn(err error) *verdict {
	for err != nil {
		switch link := err.(type) { //nolint:errorlint // errors.As would look into joined errors
		case *verdict:
			if link.judge == j {
				return link
			}
		case *ownError:
			err = link.cause
			continue
		}
		err = errors.Unwrap(err)
	}
	return nil
}

// HasVerdict reports whether err is or wraps an error from Attempt.Fail, Release or Void. Only
// the run that gets it can tell whether that is its own. If it is not, the outcome is unknown.
func HasVerdict(err error) bool {
	_, ok := errors.AsType[*verdict](err)
	return ok
}

// answers are the errors by which callers of Do learn what became of their record.
var answers = []error{
	ErrInFlight, ErrCompleted, ErrFailed, ErrIndeterminate, ErrTooSoon, ErrConflict, ErrNoResult,
	ErrNotStored, ErrInvalid, ErrTooLarge, ErrUnavailable, ErrQuarantined, ErrClosed,
}

// Report returns the function's error as its caller should get it, given the state
// in which the call left its own record.
//
// That error may stem from a nested call, and match ErrFailed or ErrUnavailable for
// another record. A consumer that believed it would acknowledge a message whose
// outcome is unknown. So such matches are hidden, and the record's own is added.
// Any other error is returned as it is.
func (*Judge) Report(err error, state State) error {
	if err == nil {
		return nil
	}
	var own error
	switch state {
	case StateFailed:
		own = ErrFailed
	case StateCompleted:
		own = ErrCompleted
	case StateIndeterminate:
		own = ErrIndeterminate
	}
	if slices.ContainsFunc(answers, func(answer error) bool { return answer != own && errors.Is(err, answer) }) { //nolint:errorlint // both are sentinels
		return &ownError{err, own}
	}
	return err
}

// An ownError matches what cause matches, except that of the errors in answers it
// matches only own. It has no Unwrap, since errors.Is would go on to the others.
type ownError struct{ cause, own error }

func (e *ownError) Error() string {
	if e.own == nil {
		return e.cause.Error()
	}
	return e.own.Error() + "; its function returned: " + e.cause.Error()
}

func (e *ownError) Is(target error) bool {
	if slices.Contains(answers, target) {
		return target == e.own
	}
	_, isReason := target.(Reason)
	return (!isReason || !e.hidesFailure()) && errors.Is(e.cause, target)
}

func (e *ownError) As(target any) bool {
	_, isReason := target.(*Reason)
	return (!isReason || !e.hidesFailure()) && errors.As(e.cause, target)
}

// hidesFailure reports whether a Reason in the cause is why another record has failed.
func (e *ownError) hidesFailure() bool {
	return !errors.Is(e.own, ErrFailed) && errors.Is(e.cause, ErrFailed)
}
