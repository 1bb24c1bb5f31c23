package pgstore

import (
	"context"
	"errors"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

// Claim implements idem.Store. A key that DoTx holds in an open transaction
// gets idem.ErrInFlight after a second, or after a longer Request.Wait, with a
// record that shows nothing but its identity and state.
func (s *Store) Claim(ctx context.Context, req idem.Request) (idem.Claim, error) {
	claim, err := s.claim(ctx, &req)
	s.meter.Claimed(&req, &claim.Record, err)
	return claim, err
}

func (s *Store) claim(ctx context.Context, req *idem.Request) (idem.Claim, error) {
	var claim idem.Claim
	got, err := s.acquire(ctx, req, func(cur *row, w *write) error {
		claim = w.next.Grant()
		return s.saveClaim(ctx, cur, w)
	})
	if err != nil {
		return idem.Claim{Record: got.Record}, err
	}
	s.owned.put(&got)
	claim.Record = got.Record // with the database's times
	return claim, nil
}

const (
	// eagerMisses is how many misses in a row are put down to a race, and not to a lock.
	eagerMisses = 3
	// heldPatience is how long a claim waits for a key that an open transaction holds.
	heldPatience = time.Second
)

// acquire returns the row that save has written for req, or a refusal and its record.
func (s *Store) acquire(ctx context.Context, req *idem.Request, save func(cur *row, w *write) error) (row, error) {
	id := identity{req.Scope, req.Key}
	if err := s.rules.CheckRequest(req); err != nil {
		return row{}, err
	}
	err := s.awaitUndo(ctx, id)
	waiting := waiter{start: time.Now()}
	defer waiting.stop(s)

	// A new key is spared its read, and a retry its write, by guessing that this
	// claim is like the last one.
	cur := &row{seenAt: time.Unix(0, 0)}
	if err == nil && (req.TakeOver || s.lastWasRetry.Load()) {
		cur, err = s.loadReplicated(ctx, id)
	}
	for misses := 0; err == nil; cur, err = s.loadReplicated(ctx, id) {
		next, refusal := s.rules.Claim(&cur.Stored, req, idem.NewFence(), cur.seenAt)
		if refusal != nil {
			if errors.Is(refusal, idem.ErrInFlight) && waiting.wait(ctx, s, id, cur.revision, req.Wait) {
				continue
			}
			s.lastWasRetry.Store(true)
			return row{Stored: next}, refusal
		}

		w := s.writeOf(cur, &next)
		w.restamp, w.fresh = true, !w.whileLive
		if err := save(cur, w); err != nil {
			return row{}, err
		}
		if w.applied {
			s.lastWasRetry.Store(false)
			return w.next, nil
		}
		if misses++; misses > eagerMisses && !waiting.wait(ctx, s, id, cur.revision, max(req.Wait, heldPatience)) {
			var held row
			held.Scope, held.Key, held.State = req.Scope, req.Key, idem.StateInFlight
			return held, idem.ErrInFlight
		}
	}
	return row{}, err
}

// saveClaim commits a claim. If it returns an error nobody will run the effect,
// so a claim that was written all the same is undone.
func (s *Store) saveClaim(ctx context.Context, cur *row, w *write) error {
	id := identityOf(&w.next.Record)
	j := s.newJob(ctx, id, w)
	if err := s.submit(j); err != nil {
		return err
	}
	if err := ctxwait.For(ctx, j.done); err != nil {
		undone := make(chan struct{})
		s.undoing.Store(id, undone)
		release := func() {
			s.undoing.CompareAndDelete(id, undone)
			close(undone)
		}
		if !s.spawn(func() { s.undo(j, cur, release) }) {
			release()
		}
		return err
	}
	if j.inDoubt {
		s.spawn(func() { s.undo(j, cur, func() {}) })
	}
	return j.err
}
