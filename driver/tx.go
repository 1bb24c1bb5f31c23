package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/idemkv/idemkv/idem"
)

// A Tx is a transaction of the backend's database in which the caller also writes. It
// lets a store commit an effect together with its record.
type Tx interface {
	// Swap is Backend.Swap for one row, which the transaction then holds until it ends.
	Swap(ctx context.Context, w *Swap) error
	// Lock waits until the transaction holds a row's key, and loads the row.
	Lock(ctx context.Context, row *Row) error
}

// UpdateIn is s.Update inside tx. After any error the caller must roll tx back. A repeated
// Complete or Fail gets idem.ErrSettled, or the caller's own writes would be committed twice.
func UpdateIn(ctx context.Context, s *Store, tx Tx, tok idem.Token, u idem.Update) (rec idem.Record, err error) {
	if err = s.usable(ctx); err == nil {
		rec, err = s.updateIn(ctx, tx, tok, &u, s.owned.take(tok).row)
	}
	if running := idem.RunningAttempt(ctx, tok.Scope(), tok.Key()); running != nil && running.Token() == tok {
		s.owned.awaitReport(tok)
	} else if err == nil && u.Kind != idem.Renew { // the rest is up to tx, which needs no store
		s.owned.forget(tok)
	}
	s.meter.Updated(tok, &u, &rec, err == nil, err)
	return rec, err
}

// updateIn tries the remembered row, if there is one, and then the current.
func (s *Store) updateIn(ctx context.Context, tx Tx, tok idem.Token, u *idem.Update, remembered *Row) (idem.Record, error) {
	if err := s.rules.CheckUpdate(tok, u); err != nil {
		return idem.Record{}, err
	}
	for cur, loads := remembered, 0; loads <= eagerMisses; loads++ {
		if cur != nil {
			next, changed, refusal := s.rules.Update(&cur.Stored, tok, u, cur.Now)
			if changed {
				w := updateOf(cur, &next)
				if err := tx.Swap(ctx, w); err != nil {
					return idem.Record{}, err
				} else if w.Applied {
					return w.New.Record, nil
				}
			} else if cur != remembered {
				return next.Record, cmp.Or(refusal, idem.ErrSettled)
			}
		}
		cur = RowFor(ID{tok.Scope(), tok.Key()})
		if err := tx.Lock(ctx, cur); err != nil || cur.Err != nil {
			return idem.Record{}, cmp.Or(err, cur.Err)
		}
	}
	return idem.Record{}, fmt.Errorf("%w: the record changes while its key is locked", idem.ErrUnavailable)
}

// An OwnTx is a Tx that DoIn begins and ends. It can be begun again after a Rollback.
type OwnTx interface {
	Tx
	Begin(ctx context.Context) error
	// Savepoint comes before the function, and keeps it from committing the claim without a
	// result. EndSavepoint keeps or undoes what the function wrote.
	Savepoint(ctx context.Context) error
	EndSavepoint(ctx context.Context, keep bool) error
	Commit(ctx context.Context) error
	// Rollback does nothing if the transaction is not open.
	Rollback(ctx context.Context)
}

var errOwnKey = fmt.Errorf("%w: DoTx was called under the middleware or Do with the key that they hold; "+
	"settle that attempt in your own transaction with UpdateTx", idem.ErrInvalid)

// DoIn is idem.Do with the claim, the function's writes and the result in one transaction.
// After an error that is not a verdict of Fail, or a panic, the key is as it was before.
func DoIn(ctx context.Context, s *Store, tx OwnTx, req idem.Request,
	fn func(claimed idem.Record, judge *idem.Judge) (idem.Result, error),
) (res idem.Result, replayed bool, err error) {
	// The row tells whether an outer attempt is on this store, which it may know by a wrapper.
	if outer := idem.RunningAttempt(ctx, req.Scope, req.Key); outer != nil {
		if cur, err := s.load(ctx, ID{req.Scope, req.Key}); err == nil && cur.Token() == outer.Token() {
			return res, false, errOwnKey
		}
	}
	// Shutdown cannot see the row of an open transaction, so that counts as a write to its end.
	var open int64
	end := func() {
		tx.Rollback(ctx)
		s.writing.Add(-open)
		open = 0
	}
	defer end()
	claimed, err := s.acquire(ctx, &req, func(w *Swap) (err error) {
		open = 1
		s.writing.Add(open)
		if err = cmp.Or(s.admits(), ctx.Err()); err == nil {
			err = tx.Begin(ctx)
		}
		if err == nil {
			err = tx.Swap(ctx, w)
		}
		if !w.Applied {
			end() // a duplicate waits without a connection
		}
		if errors.Is(err, ErrContention) {
			return nil
		}
		return err
	})
	s.meter.Claimed(&req, &claimed.Record, err)
	if err != nil {
		return idem.Replay(&claimed.Record, err)
	}

	if err := tx.Savepoint(ctx); err != nil {
		return res, false, err
	}
	judge := new(idem.Judge)
	res, fnErr := fn(claimed.Clone().Record, judge)
	u := judge.Conclude(res, fnErr)
	if u.Kind != idem.Complete && u.Kind != idem.Fail {
		return idem.Result{}, false, judge.Report(fnErr, idem.StateFree)
	}
	rec, err := s.commitIn(ctx, tx, &claimed, &u)
	s.meter.Updated(claimed.Token(), &u, &rec, err == nil, err)
	if err != nil {
		return idem.Result{}, false, err
	}
	s.watches.wake(claimed.ID())
	return res, false, judge.Report(fnErr, rec.State)
}

// ErrContention is matched by an error of Tx.Swap after which the transaction can only be
// rolled back, because another one has changed the key. DoIn then starts again.
var ErrContention = errors.New("another transaction has changed the record")

func (s *Store) commitIn(ctx context.Context, tx OwnTx, claimed *Row, u *idem.Update) (rec idem.Record, err error) {
	if err = tx.EndSavepoint(ctx, u.Kind == idem.Complete); err == nil {
		rec, err = s.updateIn(ctx, tx, claimed.Token(), u, claimed)
	}
	ctx = context.WithoutCancel(ctx) // a commit that is cancelled may have happened
	if err != nil {
		return rec, err
	}
	defer idem.StartPhase(ctx, idem.PhaseSync).Stop()
	if err := tx.Commit(ctx); err != nil {
		return rec, err
	}
	// The caller's connection can report a commit that a failover would take back, or just has.
	cur, err := s.loadConfirmed(ctx, claimed.ID())
	if errors.Is(err, idem.ErrClosed) || err == nil && cur.Token() != claimed.Token() {
		err = fmt.Errorf("%w: the commit could not be confirmed", idem.ErrUnavailable)
	}
	return rec, err
}
