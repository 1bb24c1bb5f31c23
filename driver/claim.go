package driver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

// Claim implements idem.Store. A key that an open transaction holds gets
// idem.ErrInFlight after a second, or after a longer Request.Wait, with a record that
// shows nothing but its identity and state.
func (s *Store) Claim(ctx context.Context, req idem.Request) (idem.Claim, error) {
	claim, err := s.claim(ctx, &req)
	s.meter.Claimed(&req, &claim.Record, err)
	return claim, err
}

func (s *Store) claim(ctx context.Context, req *idem.Request) (idem.Claim, error) {
	var claim idem.Claim
	got, err := s.acquire(ctx, req, func(w *Swap) error {
		s.writing.Add(1) // before admits, so that Shutdown either sees this claim or refuses it
		defer s.writing.Add(-1)
		claim = w.New.Grant()
		if err := s.admits(); err != nil {
			return err
		}
		syncing := idem.StartPhase(ctx, idem.PhaseSync)
		err := s.saveClaim(ctx, w)
		if err != nil || w.Applied { // a miss has written nothing
			syncing.Stop()
		}
		return err
	})
	if err != nil {
		return idem.Claim{Record: got.Record}, err
	}
	claim.Record = got.Record // with the backend's times
	return claim, nil
}

const (
	// eagerMisses is how many misses in a row are put down to a race, and not to a lock.
	eagerMisses = 3
	// heldPatience is how long a claim waits for a key that an open transaction holds.
	heldPatience = time.Second
)

// acquire returns the row that save has written for req, or a refusal and its record.
func (s *Store) acquire(ctx context.Context, req *idem.Request, save func(*Swap) error) (Row, error) {
	id := ID{req.Scope, req.Key}
	if err := s.rules.CheckRequest(req); err != nil {
		return Row{}, err
	}
	var waiter Waiter
	defer waiter.Leave()

	// Guessing that this claim is like the last one spares a new key its load, and a retry
	// its swap. On PostgreSQL, always swapping first halves the rate of replays, and always
	// loading first costs new keys a tenth of theirs.
	cur, err := &Row{Now: unknownNow}, s.awaitUndo(ctx, id)
	if err == nil && (req.TakeOver || s.lastWasRetry.Load() || s.draining.Load()) {
		cur, err = s.loadConfirmed(ctx, id)
	}
	for misses := 0; err == nil; cur, err = s.loadConfirmed(ctx, id) {
		next, refusal := s.rules.Claim(&cur.Stored, req, idem.NewFence(), cur.Now)
		if refusal != nil {
			if errors.Is(refusal, idem.ErrInFlight) && s.awaitChange(ctx, cur, waiter.Stay(&s.waiting, req.Wait)) {
				continue
			}
			s.lastWasRetry.Store(true)
			return Row{Stored: next}, refusal
		}

		w := swapOf(cur, &next)
		w.Restamp, w.Fresh = true, !w.WhileLive()
		if err := save(w); err != nil {
			return Row{}, err
		}
		if w.Applied {
			s.lastWasRetry.Store(false)
			return w.New, nil
		}
		if misses++; misses > eagerMisses && !s.awaitChange(ctx, cur, waiter.Stay(&s.waiting, max(req.Wait, heldPatience))) {
			held := RowFor(id)
			held.State = idem.StateInFlight
			return *held, idem.ErrInFlight
		}
	}
	return Row{}, err
}

// saveClaim commits a claim. If it returns an error nobody will run the effect, so a
// claim that was written all the same is undone.
func (s *Store) saveClaim(ctx context.Context, w *Swap) error {
	id := w.New.ID()
	j, err := s.swaps.submit(ctx, w, w.size())
	if err != nil {
		return err
	}
	if err := ctxwait.For(ctx, j.done); err != nil && s.remote != nil {
		undone := make(chan struct{})
		s.undoing.Store(id, undone)
		s.undoLater(j, func() {
			s.undoing.CompareAndDelete(id, undone)
			close(undone)
		})
		return err
	}
	if w.Applied {
		s.owned.put(&w.New)
		return nil
	}
	if inDoubt(j.err) {
		s.undoLater(j, func() {})
	}
	return j.err
}

// awaitUndo keeps a retry in this process from seeing a claim that was just cancelled.
func (s *Store) awaitUndo(ctx context.Context, id ID) error {
	if undone, ok := s.undoing.Load(id); ok {
		return ctxwait.For(ctx, undone.(chan struct{}))
	}
	return nil
}

func (s *Store) undoLater(j *job[*Swap], tried func()) {
	s.writing.Add(1) // once Close has begun, nobody reads the count
	started := s.spawn(func() {
		defer s.writing.Add(-1)
		s.undo(j, tried)
	})
	if !started {
		tried()
	}
}

// undo puts back what the claim in j has replaced, and calls tried once a retry need no
// longer wait for that. If it never succeeds the claim stands, and its lease runs out.
func (s *Store) undo(j *job[*Swap], tried func()) {
	<-j.done
	claim := j.item
	done := !claim.Applied && !inDoubt(j.err) || claim.Applied && s.takeBack(claim) == nil
	if tried(); done {
		return
	}
	_, err := backoff.Retry(s.life, func() (none struct{}, err error) {
		if s.remote != nil {
			err = s.remote.Quiesce(s.life, claim.New.ID())
		}
		if err == nil {
			err = s.takeBack(claim)
		}
		return none, err
	}, backoff.WithBackOff(newBackOff()), backoff.WithMaxElapsedTime(min(max(claim.New.Lease, s.limits.Timeout), time.Hour)))
	if err != nil {
		s.opts.Logger.Warn("idemkv: a claim that nobody owns may remain, and would become indeterminate", "error", backoff.LastError(err))
	}
}

var errHeld = fmt.Errorf("%w: a transaction held the record for too long", idem.ErrUnavailable)

// takeBack returns nil if the key no longer shows the claim.
func (s *Store) takeBack(claim *Swap) error {
	back := swapOf(&claim.New, &claim.Old.Stored)
	if claim.Fresh {
		back.New.Stored = RowFor(claim.New.ID()).Stored
	}
	if err := s.save(back); err != nil || back.Applied {
		return err
	}
	cur, err := s.load(context.Background(), claim.New.ID())
	if err == nil && cur.Revision == claim.New.Revision && cur.Live(cur.Now) {
		return errHeld
	}
	return err
}

func newBackOff() backoff.BackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval: time.Millisecond, MaxInterval: 200 * time.Millisecond, Multiplier: 2, RandomizationFactor: 0.5,
	}
}
