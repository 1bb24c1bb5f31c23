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
// Return Step's error to give the operation the same outcome, or go on to undo the
// earlier steps in further ones. While a step is unknown no other step starts, and the
// record stays indeterminate, whatever the attempt returns. An Investigator
// ends that with Update.Step, unless the step is SafeToRepeat.
//
// Names are stored, and shown in errors and to operators. Each step of an operation
// needs its own, and each attempt must take the same steps. Steps can run concurrently.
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
	switch kind = a.judge.Conclude(res, err).Kind; kind {
	case Complete, Fail:
		res, noResult = encodeValue(value, err)
		return value, a.judge.Report(err, kind.leadsTo())
	case Release, Void: // returned from the attempt, a Void would speak for the other steps too
		return value, a.Release(a.judge.Report(err, StateFree))
	}
	return value, fmt.Errorf("%w, in step %q: %w", ErrIndeterminate, name, a.judge.Report(err, StateFree))
}

// A StepOption changes how Step works.
type StepOption func(*StepRecord)

// SafeToRepeat lets a step whose outcome is unknown run again, perhaps while its last
// run is still under way. Use it for an effect that deduplicates by itself. The run that
// was interrupted must have had the option too, since older code may not have deduplicated.
func SafeToRepeat() StepOption {
	return func(s *StepRecord) { s.SafeToRepeat = true }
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
		return value, a.Fail(step.Reason)
	}
	return value, a.Fail(nil)
}

// progress is an attempt's own copy of its record's steps. Attempt.writing guards it,
// so that the copies reach the store in the order in which they were made.
type progress struct {
	journal
	visits  map[string]visit
	unsaved bool // the store may hold something else than journal
}

// A visit is how far this attempt has come with one step.
type visit uint8

const (
	notVisited visit = iota
	running
	repeating // running, after a run whose outcome is unknown
	interrupted
	ended
)

func (v visit) underWay() bool { return v == running || v == repeating }

var errNoAttempt = fmt.Errorf("%w: Step has no attempt; pass AttemptFrom the request's own context, "+
	"and set Resume in the frontend's options if a request can lack a key", ErrInvalid)

func (a *Attempt) loadProgress() (*progress, error) {
	if a.progress == nil {
		j, err := a.claim.Record.Steps.decode()
		if err != nil {
			return nil, err
		}
		a.progress = &progress{journal: j, visits: map[string]visit{}}
	}
	return a.progress, nil
}

// startStep stores that step has started. If it has ended before, it fills in how.
func (a *Attempt) startStep(ctx context.Context, step *StepRecord) error {
	if a == nil {
		return errNoAttempt
	}
	if err := checkStepName(step.Name); err != nil {
		return err
	}
	a.writing.Lock()
	defer a.writing.Unlock()
	p, err := a.loadProgress()
	if err != nil {
		return err
	}
	known, visited := p.find(step.Name), p.visits[step.Name]
	switch {
	case a.returned:
		return errOver
	case visited == ended || visited.underWay():
		return fmt.Errorf("%w: this attempt already has a step %q; give each its own name", ErrInvalid, step.Name)
	case known != nil && known.State.Settled():
		*step, p.visits[step.Name] = *known, ended
		return nil
	case known != nil && (!known.SafeToRepeat || !step.SafeToRepeat):
		return errUnknownStep(step.Name)
	case known == nil && a.claim.Record.mayLackSteps() && !step.SafeToRepeat:
		return fmt.Errorf("%w: step %q may have run, since the record was restored or damaged", ErrIndeterminate, step.Name)
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case known != nil:
		p.visits[step.Name] = repeating
	default:
		if err := p.checkNothingPending(); err != nil {
			return err
		}
		p.Steps, p.visits[step.Name] = append(p.Steps, *step), running
	}
	p.noteOverlap(step.Name)
	if err := a.saveProgress(ctx); err != nil {
		p.takeBack(step.Name)
		return fmt.Errorf("idemkv: step %q did not start: %w", step.Name, err)
	}
	return nil
}

func errUnknownStep(name string) error {
	return fmt.Errorf("%w: step %q has started, and nobody has said how it ended", ErrIndeterminate, name)
}

// checkNothingPending keeps a new step from repeating an effect under another name: as
// a fallback for one that is unknown, or because a release has renamed it.
func (p *progress) checkNothingPending() error {
	for _, s := range p.Steps {
		switch visited := p.visits[s.Name]; {
		case visited.underWay():
		case !s.State.Settled():
			return errUnknownStep(s.Name)
		case visited == notVisited && !s.Overlapped: // concurrent steps come in any order
			return fmt.Errorf("%w: an earlier attempt took step %q, and this one has not; was it renamed or left out?", ErrIndeterminate, s.Name)
		}
	}
	return nil
}

func (p *progress) noteOverlap(name string) {
	own := p.find(name)
	for i := range p.Steps {
		if other := &p.Steps[i]; other != own && p.visits[other.Name].underWay() {
			own.Overlapped, other.Overlapped = true, true
		}
	}
}

// takeBack forgets a run that did nothing. An earlier run of the step stays unknown.
func (p *progress) takeBack(name string) {
	if p.visits[name] == running {
		p.remove(name)
	}
	p.visits[name] = interrupted
}

// endStep stores how a step's run has ended.
func (a *Attempt) endStep(ctx context.Context, name string, kind UpdateKind, res Result) error {
	a.writing.Lock()
	defer a.writing.Unlock()
	p := a.progress
	switch kind {
	case Complete, Fail:
		_ = p.find(name).end(kind, res) // a value that could not be encoded stays empty
		p.visits[name] = ended
	case Release:
		p.takeBack(name)
	case Void:
		p.remove(name)
		p.visits[name] = interrupted
	default:
		p.visits[name] = interrupted
		return nil
	}
	ctx = context.WithoutCancel(ctx)
	err := a.saveProgress(ctx)
	if step := p.find(name); errors.Is(err, ErrTooLarge) && step != nil {
		// Without a value, the entry is shorter than it was at its start.
		step.Value, step.Reason = nil, ""
		err = errors.Join(err, a.saveProgress(ctx))
	}
	if errors.Is(err, ErrSettled) { // the step has settled the record by its token, in its own transaction
		return nil
	}
	return err
}

// saveProgress needs a.writing. If it fails, the attempt's last update tries again.
func (a *Attempt) saveProgress(ctx context.Context) error {
	log := a.progress.encode()
	if len(log) > MaxStepLogBytes {
		return tooLarge("the log of steps", len(log), MaxStepLogBytes)
	}
	err := a.sendRenewal(ctx, Update{Kind: Renew, steps: log})
	a.progress.unsaved = err != nil
	return err
}

// UnknownStep returns an ErrIndeterminate if a step has started and not ended, in this attempt or an
// earlier one. The record then stays indeterminate, so a frontend must not give a final answer.
func (a *Attempt) UnknownStep() error {
	a.writing.Lock()
	defer a.writing.Unlock()
	return a.unknownStep()
}

func (a *Attempt) unknownStep() error {
	if a.progress == nil && !a.claim.Record.Steps.hasSteps() {
		return nil
	}
	p, err := a.loadProgress()
	if err != nil {
		return fmt.Errorf("%w: %w", ErrIndeterminate, err)
	}
	for _, s := range p.Steps {
		if !s.State.Settled() {
			return errUnknownStep(s.Name)
		}
	}
	return nil
}

// closeSteps is UnknownStep for a function that has returned. No step starts after it.
func (a *Attempt) closeSteps() error {
	a.writing.Lock()
	defer a.writing.Unlock()
	a.returned = true
	return a.unknownStep()
}
