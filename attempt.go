package idemkv

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// An Attempt is one run of the function given to Do. It is safe for concurrent use.
type Attempt struct {
	store   Store
	claim   Claim
	running lazyContext // the function's

	// mu is held across each update, so that no renewal follows the last one.
	mu      sync.Mutex
	over    bool
	leased  time.Duration // when the write of the present lease was sent, by sinceStart
	renewal *time.Timer   // nil while the attempt is in its claim's nursery
	lapse   *time.Timer   // runs while renewals hang or fail
}

// minLapse keeps one slow sync from cancelling an attempt with a very short lease.
const minLapse = time.Second

var processStart = time.Now()

// sinceStart measures a claim's age on this process's clock, whichever the store uses.
func sinceStart() time.Duration { return time.Since(processStart) }

// startAttempt keeps a claim alive from now on. A claim that is due for renewal
// already, having waited in a batch or for a slow disk, may have been lost, so it
// is renewed before anything runs.
func startAttempt(ctx context.Context, s Store, claim *Claim) (*Attempt, error) {
	a := &Attempt{store: s, claim: *claim, running: lazyContext{parent: ctx}}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.leased = claim.granted
	due := a.until(1)
	if due <= 0 || a.leased == 0 {
		if err := a.noteLocked(ctx, Update{Kind: Renew}); err != nil {
			return nil, err
		}
		due = a.until(1)
	}
	if !claim.nursery.admit(a, due) {
		a.renewal = time.AfterFunc(due, a.renew)
	}
	return a, nil
}

// scheduleRenewal never blocks, since the nursery has others waiting.
func (a *Attempt) scheduleRenewal() {
	if !a.mu.TryLock() { // an update is being written
		time.AfterFunc(nurseryTime, a.scheduleRenewal)
		return
	}
	defer a.mu.Unlock()
	if !a.over {
		a.renewal = time.AfterFunc(a.until(1), a.renew)
	}
}

// until returns the time until that many thirds of the lease have passed.
func (a *Attempt) until(thirds time.Duration) time.Duration {
	return a.leased + a.claim.lease()/3*thirds - sinceStart()
}

func (c *Claim) lease() time.Duration {
	return max(c.Record.LeaseUntil.Sub(c.Record.UpdatedAt), time.Millisecond)
}

// Record returns the record as it was claimed. After a take-over its Attempt is
// above 1, and it has the last checkpoint of the earlier attempts.
func (a *Attempt) Record() Record { return a.claim.Record }

// Token returns the attempt's token, for settling it in a database transaction.
func (a *Attempt) Token() Token { return a.claim.Token }

// Checkpoint durably stores what a reconciler would need, such as the ID under
// which a payment is about to be sent. From then on Release no longer frees the
// key. After an error, do not start the step that the checkpoint announces.
func (a *Attempt) Checkpoint(ctx context.Context, checkpoint []byte) error {
	if len(checkpoint) == 0 {
		return fmt.Errorf("%w: Checkpoint is empty", ErrInvalid)
	}
	return a.note(ctx, Update{Kind: Renew, Checkpoint: checkpoint})
}

// SetReference durably stores a business reference that was not known at the claim.
func (a *Attempt) SetReference(ctx context.Context, reference string) error {
	if reference == "" {
		return fmt.Errorf("%w: Reference is empty", ErrInvalid)
	}
	return a.note(ctx, Update{Kind: Renew, Reference: reference})
}

func (a *Attempt) note(ctx context.Context, u Update) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.over {
		return fmt.Errorf("%w: its function has returned", ErrStale)
	}
	return a.noteLocked(ctx, u)
}

// noteLocked sends a renewal.
func (a *Attempt) noteLocked(ctx context.Context, u Update) error {
	sent := sinceStart()
	err := a.updateLocked(ctx, u)
	if err == nil {
		a.leased = sent
		a.stopLapseLocked()
	}
	return err
}

func (a *Attempt) updateLocked(ctx context.Context, u Update) error {
	u.RequestID = lastOf(a.claim.Record.RequestIDs)
	_, err := a.store.Update(ctx, a.claim.Token, u)
	if errors.Is(err, ErrStale) && !errors.Is(err, ErrSettled) {
		a.running.cancel(err)
	}
	return err
}

var errLeaseLapsed = fmt.Errorf("%w: its lease could not be renewed", ErrStale)

// renew runs when a third of the lease has passed. If no renewal succeeds in the
// other two thirds, someone may take over, so the function is cancelled.
func (a *Attempt) renew() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.over {
		return
	}
	if a.lapse == nil {
		a.lapse = time.AfterFunc(max(a.until(3), minLapse), func() { a.running.cancel(errLeaseLapsed) })
	}
	switch err := a.noteLocked(context.WithoutCancel(a.running.parent), Update{Kind: Renew}); {
	case err == nil:
		a.renewal.Reset(max(a.until(1), a.claim.lease()/10))
	case errors.Is(err, ErrStale):
		a.stopLapseLocked()
	default:
		a.renewal.Reset(a.claim.lease() / 10)
	}
}

func (a *Attempt) stopLapseLocked() {
	if a.lapse != nil {
		a.lapse.Stop()
		a.lapse = nil
	}
}

// settle ends the renewals and the function's context, and stores the outcome.
func (a *Attempt) settle(u Update) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.over = true
	if a.renewal == nil {
		a.claim.nursery.leave(a)
	} else {
		a.renewal.Stop()
	}
	a.stopLapseLocked()
	a.running.cancel(nil)
	return a.updateLocked(context.WithoutCancel(a.running.parent), u)
}
