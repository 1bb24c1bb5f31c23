package driver

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/idemkv/idemkv/idem"
)

// Update implements idem.Store. While the backend is away it keeps trying for its
// timeout, and with any kind but Renew also until the lease ends. Close ends that.
func (s *Store) Update(ctx context.Context, tok idem.Token, u idem.Update) (idem.Record, error) {
	rec, changed, err := s.update(ctx, tok, &u)
	s.meter.Updated(tok, &u, &rec, changed, err)
	return rec, err
}

func (s *Store) update(ctx context.Context, tok idem.Token, u *idem.Update) (idem.Record, bool, error) {
	if err := s.rules.CheckUpdate(tok, u); err != nil {
		return idem.Record{}, false, err
	}
	s.writing.Add(1)
	defer s.writing.Add(-1)
	c := change{
		id: ID{tok.Scope(), tok.Key()}, update: u, owned: s.owned.take(tok),
		rule: func(cur *idem.Stored, now time.Time) (idem.Stored, bool, error) {
			return s.rules.Update(cur, tok, u, now)
		},
	}
	err := s.apply(ctx, &c)
	if c.changed && c.next.State == idem.StateInFlight {
		s.owned.put(&c.next)
	} else if !errors.Is(err, idem.ErrUnavailable) && (u.Kind != idem.Renew || !c.owned.willReport) {
		s.owned.forget(tok)
	}
	return c.next.Record, c.changed, err
}

// Erase implements idem.Operable.
func (s *Store) Erase(ctx context.Context, scope, key, reason string) (idem.Record, error) {
	if err := cmp.Or(idem.CheckErasure(scope, key, reason), ctx.Err()); err != nil {
		return idem.Record{}, err
	}
	c := change{id: ID{scope, key}, rule: s.rules.Erase}
	err := s.apply(ctx, &c)
	if err == nil {
		s.meter.Erased(&c.next.Record, reason)
	}
	return c.next.Record, err
}

// A change applies Rules.Update or Rules.Erase to one key.
type change struct {
	id     ID
	rule   func(cur *idem.Stored, now time.Time) (next idem.Stored, changed bool, err error)
	update *idem.Update // nil for Erase
	owned  ownedRow
	doubt  error // of a try that may have been committed

	next    Row
	changed bool
}

// apply tries c until it has an answer. ctx is only for its trace, because a report on an
// effect must not be lost to a cancellation.
func (s *Store) apply(ctx context.Context, c *change) error {
	start := time.Now()
	_, err := backoff.Retry(s.life, func() (struct{}, error) {
		err := s.try(ctx, c)
		if !isTransient(err) || !s.hasTime(c, start, err) {
			err = backoff.Permanent(err)
		}
		return struct{}{}, err
	}, backoff.WithBackOff(newBackOff()), backoff.WithMaxElapsedTime(0))
	if err = backoff.LastError(err); errors.Is(err, context.Canceled) || errors.Is(err, idem.ErrClosed) {
		return cmp.Or(c.doubt, idem.ErrClosed)
	}
	return err
}

// hasTime reports whether a change that began at start gets another try after err.
func (s *Store) hasTime(c *change, start time.Time, err error) bool {
	switch {
	case time.Since(start) < s.limits.Timeout:
		return true
	case c.update == nil, c.update.Kind == idem.Renew, errors.Is(err, errHeld): // the transaction that holds a key is settling it
		return false
	case c.owned.leaseEnd.IsZero(): // claimed elsewhere, and the row could not be read yet
		return time.Since(start) < s.rules.Lease
	}
	return time.Now().Before(c.owned.leaseEnd)
}

func (s *Store) try(ctx context.Context, c *change) (err error) {
	cur, isCurrent := c.owned.row, c.owned.row == nil
	if c.owned.row = nil; isCurrent {
		if cur, err = s.load(context.Background(), c.id); err != nil {
			return err
		}
		if c.owned.leaseEnd.IsZero() && !cur.LeaseUntil.IsZero() {
			c.owned.leaseEnd = cur.leaseEnd()
		}
	}
	next, changed, refusal := c.rule(&cur.Stored, cur.Now)
	if refusal != nil && isCurrent && s.limits.StaleLoads {
		if cur, err = loadWith(context.Background(), s.confirms, c.id); err != nil {
			return err
		}
		next, changed, refusal = c.rule(&cur.Stored, cur.Now)
	}
	switch {
	case !changed && !isCurrent: // only the backend's own row can refuse
		return s.try(ctx, c)
	case c.doubt != nil && refusal != nil && !errors.Is(refusal, idem.ErrSettled):
		return backoff.Permanent(c.doubt) // a Release that went through looks like a take-over
	case refusal != nil:
		c.next = Row{Stored: next}
		return refusal
	}

	// What the row shows already is written once more, unchanged. It may stem from a
	// write in doubt, and only a confirmed commit proves that a failover will keep it.
	w := updateOf(cur, &next)
	w.Restamp = w.Restamp && changed && c.update != nil
	syncing := idem.StartPhase(ctx, idem.PhaseSync)
	if err = s.save(w); err != nil || w.Applied { // a miss has written nothing
		syncing.Stop()
	}
	switch {
	case inDoubt(err):
		c.doubt = err
	case w.Applied:
		c.next, c.changed = w.New, changed || c.doubt != nil
	case err == nil && !isCurrent:
		return s.try(ctx, c)
	case err == nil:
		return errHeld
	}
	return err
}

// ownedRows remembers this process's attempts, so that an update needs no load and
// Shutdown knows whom to wait for. A row that is out of date costs a miss, and no more.
type ownedRows struct {
	mu      sync.Mutex
	rows    map[idem.Token]ownedRow
	pruneAt int // the size at which those whose lease has ended are dropped
}

type ownedRow struct {
	row      *Row      // nil if it is not kept
	leaseEnd time.Time // by this process's clock, which can be read while the backend is away
	// willReport is set if the attempt has settled in a transaction, but Do has yet to end it.
	willReport bool
}

// These bound the memory of attempts that are never settled here.
const (
	maxOwnedRows            = 1 << 14
	maxOwnedCheckpointBytes = 1 << 10
)

// leaseEnd converts the end of the lease of a row that was just read or written.
func (r *Row) leaseEnd() time.Time { return time.Now().Add(r.LeaseUntil.Sub(r.Now)) }

func (o *ownedRows) put(r *Row) {
	owned := ownedRow{leaseEnd: r.leaseEnd()}
	if len(r.Checkpoint)+len(r.Steps) <= maxOwnedCheckpointBytes {
		owned.row = r.Clone()
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.rows) >= o.pruneAt {
		o.pruneLocked()
	}
	if len(o.rows) >= maxOwnedRows {
		owned.row = nil
	}
	o.rows[r.Token()] = owned
}

func (o *ownedRows) pruneLocked() {
	leased, now := make(map[idem.Token]ownedRow), time.Now()
	for tok, owned := range o.rows {
		if owned.leaseEnd.After(now) {
			leased[tok] = owned
		}
	}
	o.rows, o.pruneAt = leased, max(2*len(leased), maxOwnedRows/2)
}

// take returns what is known of tok, which may be nothing. The row is the caller's from then on.
func (o *ownedRows) take(tok idem.Token) ownedRow {
	o.mu.Lock()
	defer o.mu.Unlock()
	owned := o.rows[tok]
	if owned.row != nil {
		o.rows[tok] = ownedRow{leaseEnd: owned.leaseEnd, willReport: owned.willReport}
	}
	return owned
}

func (o *ownedRows) awaitReport(tok idem.Token) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if owned, ok := o.rows[tok]; ok {
		o.rows[tok] = ownedRow{leaseEnd: owned.leaseEnd, willReport: true}
	}
}

func (o *ownedRows) forget(tok idem.Token) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.rows, tok)
}

// anyLeased returns one of the attempts whose lease has not ended.
func (o *ownedRows) anyLeased() (idem.Token, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for tok, owned := range o.rows {
		if time.Now().Before(owned.leaseEnd) {
			return tok, true
		}
		delete(o.rows, tok)
	}
	return idem.Token{}, false
}
