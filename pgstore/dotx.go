package pgstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/idemkv/idemkv/idem"
)

// A Tx is the transaction that DoTx gives to its function. DoTx ends it: the
// function must call neither Commit nor Rollback.
type Tx struct {
	pgx.Tx
	record idem.Record
	judge  idem.Judge
}

// Record returns the record as it was claimed.
func (tx *Tx) Record() idem.Record { return tx.record }

// Fail returns the error with which the function refuses the operation for good.
// Its writes are rolled back, and the Result beside the error is stored and
// replayed. DoTx's error matches idem.ErrFailed and cause.
func (tx *Tx) Fail(cause error) error { return tx.judge.Verdict(idem.Fail, cause) }

var errOwnKey = fmt.Errorf("%w: DoTx was called under the middleware or Do with the key that they hold; "+
	"settle that attempt in your own transaction with UpdateTx", idem.ErrInvalid)

// holdsKey reports whether the caller runs under an attempt on req's key in this very
// store. It goes by the record, since frontends can be given a wrapper of the store.
func (s *Store) holdsKey(ctx context.Context, req *idem.Request) bool {
	outer := idem.RunningAttempt(ctx, req.Scope, req.Key)
	if outer == nil {
		return false
	}
	cur, err := s.load(ctx, identity{req.Scope, req.Key})
	return err == nil && cur.Token() == outer.Token()
}

// DoTx is idem.Do for work that touches nothing but the store's database. The
// claim, fn's writes and the result are one transaction, on a connection of the
// pool given to Open. So there is no lease, and no outcome is ever unknown: after
// an error other than Tx.Fail, a panic or a crash, the key is as it was before.
//
// After idem.ErrUnavailable the commit may have happened. Retry with the same
// key, which replays it if so.
func (s *Store) DoTx(ctx context.Context, req idem.Request, opts pgx.TxOptions,
	fn func(context.Context, *Tx) (idem.Result, error),
) (res idem.Result, replayed bool, err error) {
	if s.holdsKey(ctx, &req) {
		return res, false, errOwnKey
	}
	var tx pgx.Tx
	end := func() {
		if tx != nil {
			rollback(ctx, tx, s.opts.Timeout)
			tx = nil
		}
	}
	defer end()
	claimed, err := s.acquire(ctx, &req, func(_ *row, w *write) (err error) {
		if err := s.usable(ctx); err != nil {
			return err
		}
		err = s.link.Load().run(ctx, func(ctx context.Context) (err error) {
			tx, err = s.callers.BeginTx(ctx, opts)
			return err
		})
		if err != nil {
			return unavailable(ctx, err)
		}
		err = s.bounded(ctx, func(ctx context.Context) error { return s.writeIn(ctx, tx, w) })
		if err != nil || !w.applied {
			end() // a duplicate waits without a connection
		}
		if isContention(err) {
			w.applied, err = false, nil
		}
		return err
	})
	s.meter.Claimed(&req, &claimed.Record, err)
	if err != nil {
		if errors.Is(err, idem.ErrCompleted) && !claimed.NoResult {
			return claimed.Result, true, nil
		}
		return claimed.Result, errors.Is(err, idem.ErrCompleted) || errors.Is(err, idem.ErrFailed), err
	}
	res, err = s.runIn(ctx, tx, &claimed, fn)
	return res, false, err
}

// runIn runs fn under a savepoint, which keeps it from committing the claim
// without a result, and commits tx if there is an outcome to store.
func (s *Store) runIn(ctx context.Context, tx pgx.Tx, claimed *row, fn func(context.Context, *Tx) (idem.Result, error)) (idem.Result, error) {
	savepoint, err := tx.Begin(ctx)
	if err != nil {
		return idem.Result{}, unavailable(ctx, err)
	}
	given := &Tx{Tx: savepoint, record: claimed.detached().Record}
	res, fnErr := fn(ctx, given)

	u, endSavepoint := given.judge.Conclude(res, fnErr), savepoint.Commit
	switch u.Kind {
	case idem.Complete:
	case idem.Fail:
		endSavepoint = savepoint.Rollback
	default:
		return idem.Result{}, given.judge.Report(fnErr, idem.StateFree)
	}
	var rec idem.Record
	if err = s.bounded(ctx, endSavepoint); errors.Is(err, pgx.ErrTxClosed) {
		err = fmt.Errorf("%w: the function given to DoTx called Commit or Rollback", idem.ErrInvalid)
	}
	if err == nil {
		rec, err = s.updateIn(ctx, tx, claimed.Token(), &u, claimed)
	}
	if err == nil {
		// A cancelled commit may have happened. One that timed out reports success if the
		// pool sends cancel requests, though the standby lacks it.
		err = s.bounded(context.WithoutCancel(ctx), func(ctx context.Context) error { return cmp.Or(tx.Commit(ctx), ctx.Err()) })
	}
	if err == nil { // on the pool's connection, a cancelled wait for the standby passes for success
		if _, err = s.loadReplicated(context.WithoutCancel(ctx), identityOf(&rec)); errors.Is(err, idem.ErrClosed) {
			err = fmt.Errorf("%w: it was closed before the commit was confirmed", idem.ErrUnavailable)
		}
	}
	s.meter.Updated(claimed.Token(), &u, &rec, err == nil, err)
	if err != nil {
		return idem.Result{}, err
	}
	s.watches.wake(identityOf(&rec))
	return res, given.judge.Report(fnErr, rec.State)
}
