package idem

import (
	"context"
	"errors"
	"fmt"
)

// Step runs one effect of an operation that has several, at most once for the key.
// It stores in the attempt's record that the step has started, calls fn, and stores
// fn's value as DoValue would. In a later attempt (see Request.Resume), a step that
// has ended returns what it returned then, and fn is not called.
//
// What fn returns decides what becomes of the step:
//
//	nil             completed
//	a.Fail(err)     failed: a later attempt gets the value, ErrFailed and any Reason
//	a.Release(err)  it did nothing, and can run again
//	a.Void(err)     the same, and no earlier run of it did anything either
//	any other error unknown, as after a crash: Step's error matches ErrIndeterminate
//
// Return Step's error to give the operation the same outcome. Only after a failure can
// further steps run first, say to undo the earlier ones. While a step is unknown no other
// step starts, and the record stays indeterminate, whatever the attempt returns. An
// Investigator ends that with Update.Step, unless the step is SafeToRepeat.
//
// Names are stored, and shown in errors and to operators. Each step of an operation needs
// its own, and each attempt must take the same steps. For goroutines, see Concurrent.
func Step[T any](ctx context.Context, a *Attempt, name string, fn func(context.Context) (T, error), opts ...StepOption) (value T, err error) {
	step := StepRecord{Name: name, State: StateIndeterminate}
	for _, set := range opts {
		set(&step)
	}
	if err := a.startStep(ctx, &step); err != nil {
		return value, err
	}
	if step.State.Settled() {
		return replayStep[T](a, &step)
	}

	kind, res := Abandon, Result{}
	var noResult error
	defer func() { // also after a panic, which someone above may recover
		if notStored := errors.Join(noResult, a.endStep(ctx, name, kind, res)); notStored != nil {
			err = errors.Join(err, fmt.Errorf("%w: step %q: %w", ErrNotStored, name, notStored))
		}
	}()
	value, err = fn(ctx)
	if err == nil {
		kind = Complete
	} else if v := a.judge.verdictIn(err); v != nil && !v.ofStep {
		kind = v.kind
	}
	switch kind {
	case Complete:
		res, noResult = encodeValue(value, nil)
		return value, nil
	case Fail:
		res, noResult = encodeValue(value, err)
		return value, a.stepVerdict(Fail, a.judge.Report(err, StateFailed))
	case Release, Void: // returned from the attempt, a Void would speak for the other steps too
		return value, a.stepVerdict(Release, a.judge.Report(err, StateFree))
	}
	return value, fmt.Errorf("%w, in step %q: %w", ErrIndeterminate, name, a.judge.Report(err, StateFree))
}

func (a *Attempt) stepVerdict(kind UpdateKind, cause error) error {
	return &verdict{judge: &a.judge, kind: kind, cause: cause, ofStep: true}
}

// A StepOption changes how Step works.
type StepOption func(*StepRecord)

// SafeToRepeat lets a step whose outcome is unknown run again, perhaps while its last
// run is still under way. Use it for an effect that deduplicates by itself. The run that
// was interrupted must have had the option too, since older code may not have deduplicated.
func SafeToRepeat() StepOption {
	return func(s *StepRecord) { s.SafeToRepeat = true }
}

// Concurrent is for steps that goroutines take in no fixed order. Without it, a later
// attempt must come to the step before it starts any new one.
func Concurrent() StepOption {
	return func(s *StepRecord) { s.Overlapped = true }
}

func replayStep[T any](a *Attempt, step *StepRecord) (value T, err error) {
	if len(step.Value) > 0 {
		err = decodeJSON(step.Value, &value)
	} else if step.State == StateCompleted {
		err = errors.New("it has no value")
	}
	switch {
	case err != nil:
		return value, fmt.Errorf("idemkv: step %q has %s; %w as a %T: %w", step.Name, step.State, ErrNoResult, value, err)
	case step.State == StateCompleted:
		return value, nil
	case step.Reason != "":
		return value, a.stepVerdict(Fail, a.Fail(step.Reason))
	}
	return value, a.stepVerdict(Fail, ErrFailed)
}
