package idem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// An Attempt is one run of the function given to Do. It is safe for concurrent use.
type Attempt struct {
	store  Store
	claim  Claim
	judge  Judge
	parent context.Context
	outer  *Attempt                // the one whose function started this one, or nil
	cancel context.CancelCauseFunc // ends the function's context

	checkpointed atomic.Bool  // a checkpoint may have been stored
	calls        atomic.Int64 // see CountCall

	// writing is held across each update, so that no renewal follows the last one.
	// It is taken before mu.
	writing    sync.Mutex
	progress   *progress // nil until a step needs it
	final      State     // see Final
	finalSteps StepLog
	returned   bool // the function has returned, so no step may start

	// mu is never held across a call to the store, so the timers work while that hangs.
	mu      sync.Mutex
	over    bool          // settle has been called
	leased  time.Duration // when the write of the present lease was sent, by sinceStart
	renewal *time.Timer
	lapse   *time.Timer // cancels the function; set while a renewal is overdue
}

// minLapse keeps one slow sync from cancelling an attempt with a very short lease.
const minLapse = time.Second

var processStart = time.Now()

// sinceStart reads this process's monotonic clock. Leases are timed by it, whatever clock the store uses.
func sinceStart() time.Duration { return time.Since(processStart) }

// claimFrom is s.Claim, and makes sure that the claim knows when its lease began. Only an answer
// from Stored.Grant says so. For any other, the start of the call is the earliest possible time.
func claimFrom(ctx context.Context, s Store, req *Request) (Claim, error) {
	asked := sinceStart()
	claim, err := s.Claim(ctx, *req)
	claim.granted = cmp.Or(claim.granted, asked)
	return claim, err
}

// startAttempt keeps a claim alive from now on, and returns the context for its
// work. A claim that is due for renewal already, having waited in a batch or for a
// slow disk, may have been lost, so it is renewed before anything runs.
func startAttempt(ctx context.Context, s Store, claim *Claim) (context.Context, *Attempt, error) {
	a := &Attempt{store: s, claim: *claim, parent: ctx, outer: AttemptFrom(ctx), leased: claim.granted}
	running, cancel := context.WithCancelCause(ctx)
	a.cancel = cancel
	if a.leased == 0 || a.untilRenewal() <= 0 {
		if err := a.note(ctx, Update{Kind: Renew}); err != nil {
			cancel(err)
			return nil, nil, err
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.renewal = time.AfterFunc(a.untilRenewal(), a.renew)
	return context.WithValue(running, attemptKey{}, a), a, nil
}

// A lease is renewed after a third of its time, and again after each tenth if that fails.
// That leaves room for several tries.
const (
	renewalsPerLease = 3
	retriesPerLease  = 10
)

func (a *Attempt) untilRenewal() time.Duration {
	return a.leased + a.claim.Lease()/renewalsPerLease - sinceStart()
}

func (a *Attempt) untilLapse() time.Duration { return a.leased + a.claim.Lease() - sinceStart() }

// Lease returns the length of the claim's lease. It falls back on the record's times only for
// a claim that did not come from Stored.Grant, since the wall clock can step between them.
func (c *Claim) Lease() time.Duration {
	if c.leasedFor > 0 {
		return max(c.leasedFor, time.Millisecond)
	}
	if c.Record.LeaseUntil.IsZero() {
		return DefaultLease
	}
	return max(c.Record.LeaseUntil.Sub(c.Record.UpdatedAt), time.Millisecond)
}

// Record returns the record as it was claimed. After a take-over its Attempt is
// above 1, and it has the last checkpoint of the earlier attempts.
func (a *Attempt) Record() Record { return a.claim.Record }

// Token returns the attempt's token, for settling it in a database transaction.
func (a *Attempt) Token() Token { return a.claim.Token }

// Fail returns the error with which fn refuses the operation for good. The
// Result beside it is stored and replayed. Do's error matches ErrFailed and cause.
func (a *Attempt) Fail(cause error) error { return a.judge.Verdict(Fail, cause) }

// Release returns the error with which fn says that this attempt did nothing.
// Do's error matches cause, and is not nil even if cause is.
func (a *Attempt) Release(cause error) error { return a.judge.Verdict(Release, cause) }

// Void returns the error with which fn says that it has checked, and that no
// attempt had any effect, apart from completed steps. Do's error matches cause, and is
// not nil even if cause is.
func (a *Attempt) Void(cause error) error { return a.judge.Verdict(Void, cause) }

// VerdictIn returns the outcome that err asks for if it is a verdict of this attempt, and otherwise zero.
// It is for a frontend whose handlers return errors.
func (a *Attempt) VerdictIn(err error) UpdateKind {
	switch v := a.judge.verdictIn(err); {
	case v == nil:
		return 0
	case v.ofStep && v.kind == Release && a.calls.Load() > 0: // a step's Release says nothing of the calls outside that step
		return Abandon
	default:
		return v.kind
	}
}

// Final returns the state and the steps with which the attempt has left its record, once Do or Run
// has returned. If the store did not answer, the state is StateIndeterminate.
func (a *Attempt) Final() (State, StepLog) { return a.final, a.finalSteps }

// Checkpoint durably stores what a reconciler would need, such as the ID under
// which a payment is about to be sent. From then on Release no longer frees the
// key. After an error, do not start the step that the checkpoint announces.
func (a *Attempt) Checkpoint(ctx context.Context, checkpoint []byte) error {
	if len(checkpoint) == 0 {
		return fmt.Errorf("%w: Checkpoint is empty", ErrInvalid)
	}
	a.checkpointed.Store(true)
	return a.note(ctx, Update{Kind: Renew, Checkpoint: checkpoint})
}

// SetReference durably stores a business reference that was not known at the claim.
func (a *Attempt) SetReference(ctx context.Context, reference string) error {
	if reference == "" {
		return fmt.Errorf("%w: Reference is empty", ErrInvalid)
	}
	return a.note(ctx, Update{Kind: Renew, Reference: reference})
}

// note sends a renewal, once any other update has ended.
func (a *Attempt) note(ctx context.Context, u Update) error {
	a.writing.Lock()
	defer a.writing.Unlock()
	if a.progress != nil && len(u.Checkpoint) > 0 {
		a.progress.failedAt = nil // the attempt goes on after its failed step
	}
	return a.sendRenewal(ctx, u)
}

var errOver = fmt.Errorf("%w: its function has returned", ErrStale)

// sendRenewal sends an update that extends the lease. The caller must hold a.writing.
func (a *Attempt) sendRenewal(ctx context.Context, u Update) error {
	if a.over { // set under both locks
		return errOver
	}
	sent := sinceStart()
	rec, err := a.send(ctx, u)
	if err == nil && u.steps != "" && rec.Steps != u.steps.orNone() {
		err = fmt.Errorf("%w: this store does not keep steps", ErrInvalid)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if err == nil {
		a.leased = sent
	}
	if err == nil || errors.Is(err, ErrStale) {
		a.stopLapseLocked()
	}
	return err
}

// send passes an update to the store, and cancels the function if ownership is lost. The
// caller must hold a.writing.
func (a *Attempt) send(ctx context.Context, u Update) (Record, error) {
	u.RequestID = a.claim.Record.RequestID()
	// An investigator's checkpoint says that it has acted outside any step, so no retry may resume from the steps.
	if steps := cmp.Or(u.steps, a.claim.Record.Steps); a.claim.investigates && steps != "" && (len(u.Checkpoint) > 0 || a.checkpointed.Load()) {
		u.steps = steps.notResumable()
	}
	rec, err := a.store.Update(ctx, a.claim.Token, u)
	if errors.Is(err, ErrStale) && !errors.Is(err, ErrSettled) {
		a.cancel(err)
	}
	return rec, err
}

var errLeaseLapsed = fmt.Errorf("%w: its lease could not be renewed", ErrStale)

// renew runs when a third of the lease has passed. If no renewal succeeds in the
// other two thirds, someone may take over, so the function is cancelled.
func (a *Attempt) renew() {
	a.mu.Lock()
	due := !a.over && a.untilRenewal() <= 0
	if due && a.lapse == nil {
		a.lapse = time.AfterFunc(max(a.untilLapse(), minLapse), func() { a.cancel(errLeaseLapsed) })
	}
	a.mu.Unlock()

	var err error
	if due && a.writing.TryLock() { // otherwise the update under way renews the lease, or ends it
		err = a.sendRenewal(context.WithoutCancel(a.parent), Update{Kind: Renew})
		a.writing.Unlock()
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.over && !errors.Is(err, ErrStale) {
		a.renewal.Reset(max(a.untilRenewal(), a.claim.Lease()/retriesPerLease))
	}
}

func (a *Attempt) stopLapseLocked() {
	if a.lapse != nil {
		a.lapse.Stop()
		a.lapse = nil
	}
}

// settle ends the renewals and the function's context, and stores the outcome.
func (a *Attempt) settle(u Update) (Record, error) {
	a.writing.Lock()
	defer a.writing.Unlock()
	a.mu.Lock()
	a.over = true
	a.renewal.Stop()
	a.stopLapseLocked()
	a.mu.Unlock()
	a.cancel(nil)
	if a.progress != nil && a.progress.unsaved && u.steps == "" {
		u.steps = a.progress.encode()
	}
	rec, err := a.send(context.WithoutCancel(a.parent), u)
	if a.final, a.finalSteps = rec.State, rec.Steps; err != nil && !errors.Is(err, ErrSettled) {
		a.final = StateIndeterminate
	}
	return rec, err
}
