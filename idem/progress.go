package idem

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// progress is an attempt's own copy of its record's steps. Attempt.writing guards it,
// so that the copies reach the store in the order in which they were made.
type progress struct {
	journal
	visits map[string]visit
	// lost is the error of a step that was refused because it may have run, though journal does not show it.
	lost error
	// failedAt is Attempt.calls at the moment that a step failed, for RefusedByStep. The next step
	// or checkpoint sets it to nil.
	failedAt *int64
	unsaved  bool // the last save failed, so the store's steps may differ from journal
}

// A visit is how far this attempt has come with one step.
type visit uint8

const (
	notVisited visit = iota
	running
	repeating   // running, after a run whose outcome is unknown
	interrupted // asked for, but it did nothing or its outcome is unknown
	ended       // completed or failed, in this attempt or an earlier one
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

// startStep stores that step has started. If the step has already ended, startStep
// instead fills in step with its outcome.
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
	p.failedAt = nil
	known, visited := p.find(step.Name), p.visits[step.Name]
	switch {
	case a.returned:
		return errOver
	case visited == ended || visited.underWay():
		return fmt.Errorf("%w: this attempt already has a step %q; give each its own name", ErrInvalid, step.Name)
	case known != nil && known.State.Settled():
		*step, p.visits[step.Name] = *known, ended
		a.noteEnd(known)
		return nil
	case known != nil && (!known.SafeToRepeat || !step.SafeToRepeat):
		return errUnknownStep(step.Name)
	case known == nil && a.claim.Record.mayLackSteps() && !step.SafeToRepeat:
		p.lost = fmt.Errorf("%w: step %q may have run, since the record was restored or damaged", ErrIndeterminate, step.Name)
		return p.lost
	case ctx.Err() != nil:
		p.visits[step.Name] = interrupted
		return context.Cause(ctx)
	case known != nil:
		p.visits[step.Name] = repeating
	default:
		if err := p.checkNothingPending(); err != nil {
			return err
		}
		// This step may be the fallback for a released one. A retry would run that one too.
		if released := p.released(); released != "" && visited != interrupted {
			return a.stepVerdict(Release, fmt.Errorf("idemkv: step %q waits for step %q, which did nothing; to go on without a step, fail it", step.Name, released))
		}
		p.Began, p.Steps, p.visits[step.Name] = true, append(p.Steps, *step), running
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
// a fallback for one that is unknown, or because a new version of the code has renamed it.
func (p *progress) checkNothingPending() error {
	if p.lost != nil {
		return p.lost
	}
	for _, s := range p.Steps {
		switch visited := p.visits[s.Name]; {
		case visited.underWay():
		case !s.State.Settled():
			return errUnknownStep(s.Name)
		case visited == notVisited && !s.Overlapped: // concurrent steps come in any order
			return errLeftOut(s.Name)
		}
	}
	return nil
}

func errLeftOut(name string) error {
	return fmt.Errorf("%w: an earlier attempt took step %q, and this one has not; was it renamed or left out?", ErrIndeterminate, name)
}

// released returns a step that this attempt has asked for, and that has yet to run, or "".
func (p *progress) released() string {
	for name, visited := range p.visits {
		if visited == interrupted && p.find(name) == nil {
			return name
		}
	}
	return ""
}

func (p *progress) noteOverlap(name string) {
	own := p.find(name)
	for i := range p.Steps {
		if other := &p.Steps[i]; other != own && p.visits[other.Name].underWay() {
			own.Overlapped, own.encoded, other.Overlapped, other.encoded = true, nil, true, nil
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
		a.noteEnd(p.find(name))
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
		step.Value, step.Reason, step.encoded = nil, "", nil
		err = errors.Join(err, a.saveProgress(ctx))
	}
	if errors.Is(err, ErrSettled) { // the step has settled the record by its token, in its own transaction
		return nil
	}
	return err
}

func (a *Attempt) noteEnd(step *StepRecord) {
	if a.progress.failedAt = nil; step.State == StateFailed {
		a.progress.failedAt = new(a.calls.Load())
	}
}

// saveProgress stores the steps. If it fails, the attempt's last update tries again. The
// caller must hold a.writing.
func (a *Attempt) saveProgress(ctx context.Context) error {
	log := a.progress.encode()
	if len(log) > MaxStepLogBytes {
		return tooLarge("the log of steps", len(log), MaxStepLogBytes)
	}
	err := a.sendRenewal(ctx, Update{Kind: Renew, steps: log})
	a.progress.unsaved = err != nil
	return err
}

// UnknownStep returns an ErrIndeterminate if a step has started and not ended, or if this attempt has left
// out one that an earlier attempt completed. The record then stays indeterminate, so a frontend must not give a final answer.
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
	// Skipping a step skips those inside it, which the log cannot tell from those beside it.
	mayBeInside := slices.ContainsFunc(p.Steps, func(s StepRecord) bool { return s.Overlapped && p.visits[s.Name] == ended })
	for _, s := range p.Steps {
		switch {
		case !s.State.Settled():
			return errUnknownStep(s.Name)
		case s.State == StateCompleted && p.visits[s.Name] == notVisited && (!s.Overlapped || !mayBeInside):
			return errLeftOut(s.Name)
		}
	}
	return p.lost
}

// RefusedByStep reports whether the last thing that this attempt did was a step that failed. A
// frontend then takes a refusal as final, even one that could otherwise mean "not yet".
func (a *Attempt) RefusedByStep() bool {
	a.writing.Lock()
	defer a.writing.Unlock()
	p := a.progress
	return p != nil && p.failedAt != nil && *p.failedAt == a.calls.Load() && p.released() == ""
}

// closeSteps is UnknownStep for a function that has returned. No step starts after it.
func (a *Attempt) closeSteps() error {
	a.writing.Lock()
	defer a.writing.Unlock()
	a.returned = true
	return a.unknownStep()
}
