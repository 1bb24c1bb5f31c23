package pgstore

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/idemkv/idemkv/idem"
)

// Update implements idem.Store. While the database is away it keeps trying for
// Options.Timeout, and with any kind but Renew also until the lease ends. Close
// ends that.
func (s *Store) Update(_ context.Context, tok idem.Token, u idem.Update) (idem.Record, error) {
	rec, changed, err := s.update(tok, &u)
	s.meter.Updated(tok, &u, &rec, changed, err)
	return rec, err
}

// Complete is Update with the kind Complete.
func (s *Store) Complete(ctx context.Context, tok idem.Token, res idem.Result) error {
	return errorOf(s.Update(ctx, tok, idem.Update{Kind: idem.Complete, Result: res}))
}

// Fail is Update with the kind Fail.
func (s *Store) Fail(ctx context.Context, tok idem.Token, res idem.Result) error {
	return errorOf(s.Update(ctx, tok, idem.Update{Kind: idem.Fail, Result: res}))
}

// Release is Update with the kind Release.
func (s *Store) Release(ctx context.Context, tok idem.Token) error {
	return errorOf(s.Update(ctx, tok, idem.Update{Kind: idem.Release}))
}

// Abandon is Update with the kind Abandon.
func (s *Store) Abandon(ctx context.Context, tok idem.Token) error {
	return errorOf(s.Update(ctx, tok, idem.Update{Kind: idem.Abandon}))
}

func errorOf(_ idem.Record, err error) error { return err }

func (s *Store) update(tok idem.Token, u *idem.Update) (idem.Record, bool, error) {
	if err := s.rules.CheckUpdate(tok, u); err != nil {
		return idem.Record{}, false, err
	}
	owned := s.owned.take(tok)
	c := change{
		id: identity{tok.Scope(), tok.Key()}, remembered: owned.row, restamp: true,
		isOutcome: u.Kind != idem.Renew, leaseEnd: owned.leaseEnd,
		rule: func(cur *idem.Stored, now time.Time) (idem.Stored, bool, error) {
			return s.rules.Update(cur, tok, u, now)
		},
	}
	err := s.apply(&c)
	if c.changed && c.next.State == idem.StateInFlight {
		s.owned.put(&c.next)
	} else if isTransient(err) && time.Now().Before(owned.leaseEnd) {
		s.owned.set(tok, ownedRow{leaseEnd: owned.leaseEnd}) // for the outcome that follows a failed renewal
	}
	return c.next.Record, c.changed, err
}

// Erase implements idem.Operable. The old bytes stay in the table's files until
// VACUUM's space is used again, and in the write-ahead log and backups.
func (s *Store) Erase(ctx context.Context, scope, key, reason string) (idem.Record, error) {
	if err := cmp.Or(idem.CheckIdentity(scope, key), ctx.Err()); err != nil {
		return idem.Record{}, err
	}
	c := change{id: identity{scope, key}, rule: s.rules.Erase}
	err := s.apply(&c)
	if err == nil {
		s.meter.Erased(&c.next.Record, reason)
	}
	return c.next.Record, err
}

// A change applies Rules.Update or Rules.Erase to one key.
type change struct {
	id      identity
	rule    func(cur *idem.Stored, now time.Time) (next idem.Stored, changed bool, err error)
	restamp bool
	// remembered is what this process last wrote, and spares the first try its read.
	remembered *row
	// isOutcome has the change tried until leaseEnd, which is zero while it is unknown.
	isOutcome bool
	leaseEnd  time.Time
	// doubt is the error of a try that may have been committed.
	doubt error

	next    row
	changed bool
}

// apply tries c until it has an answer. It takes no context, because a report on
// an effect must not be lost to a cancellation.
func (s *Store) apply(c *change) error {
	start := time.Now()
	_, err := backoff.Retry(s.life, func() (struct{}, error) {
		err := s.try(c)
		if !isTransient(err) || !s.hasTime(c, start, err) {
			err = backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(newBackOff()), backoff.WithMaxElapsedTime(0))
	if errors.Is(err, context.Canceled) {
		return cmp.Or(c.doubt, idem.ErrClosed)
	}
	return err
}

// hasTime reports whether a change that began at start gets another try after err.
func (s *Store) hasTime(c *change, start time.Time, err error) bool {
	switch {
	case time.Since(start) < s.opts.Timeout:
		return true
	case !c.isOutcome || errors.Is(err, errHeld): // the transaction that holds a key is settling it
		return false
	case c.leaseEnd.IsZero(): // claimed elsewhere, and the row could not be read yet
		return time.Since(start) < s.rules.Lease
	}
	return time.Now().Before(c.leaseEnd)
}

func (s *Store) try(c *change) (err error) {
	cur, isCurrent := c.remembered, c.remembered == nil
	c.remembered = nil
	if isCurrent {
		if cur, err = s.load(context.Background(), c.id); err != nil {
			return err
		}
		if c.leaseEnd.IsZero() && !cur.LeaseUntil.IsZero() {
			c.leaseEnd = cur.leaseEnd()
		}
	}
	next, changed, refusal := c.rule(&cur.Stored, cur.seenAt)
	switch {
	case !changed && !isCurrent: // only the database can refuse
		return s.try(c)
	case c.doubt != nil && refusal != nil && !errors.Is(refusal, idem.ErrSettled):
		return backoff.Permanent(c.doubt) // a Release that went through looks like a take-over
	case refusal != nil:
		c.next = row{Stored: next}
		return refusal
	}

	// What the row shows already is written once more, unchanged. It may stem from
	// a write in doubt, and only a confirmed commit proves that the standby has it.
	w := s.writeOf(cur, &next)
	w.restamp = c.restamp && changed
	inDoubt, err := s.save(w)
	switch {
	case inDoubt:
		c.doubt = err
	case err == nil && w.applied:
		c.next, c.changed = w.next, changed || c.doubt != nil
	case err == nil && !isCurrent:
		return s.try(c)
	case err == nil:
		return errHeld
	}
	return err
}
