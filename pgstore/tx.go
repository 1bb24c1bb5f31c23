package pgstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// UpdateTx is Update inside the caller's transaction, so that a business write and
// the result commit together or not at all. tx must be on the store's database.
//
// If UpdateTx returns an error, it has rolled tx back. That includes
// idem.ErrStale after a take-over, and idem.ErrSettled for a repeated Complete
// or Fail, whose business write would otherwise be committed twice.
//
// Call it last: until tx ends, the lease cannot be renewed and the attempt cannot
// checkpoint. The observer and Stats see the update at once, even if tx never commits.
func (s *Store) UpdateTx(ctx context.Context, tx pgx.Tx, tok idem.Token, u idem.Update) (idem.Record, error) {
	if tx == nil {
		return idem.Record{}, fmt.Errorf("%w: the transaction is nil", idem.ErrInvalid)
	}
	t := &transaction{db: s.db, tx: tx}
	rec, err := driver.UpdateIn(ctx, s.Store, t, tok, u)
	if err != nil {
		t.Rollback(ctx)
	}
	return rec, err
}

// A Tx is the transaction that DoTx gives to its function. DoTx ends it: the
// function must call neither Commit nor Rollback.
type Tx struct {
	pgx.Tx
	record idem.Record
	judge  *idem.Judge
}

// Record returns the record as it was claimed.
func (tx *Tx) Record() idem.Record { return tx.record }

// Fail returns the error with which the function refuses the operation for good.
// Its writes are rolled back, and the Result beside the error is stored and
// replayed. DoTx's error matches idem.ErrFailed and cause.
func (tx *Tx) Fail(cause error) error { return tx.judge.Verdict(idem.Fail, cause) }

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
	t := &transaction{db: s.db, opts: opts}
	return driver.DoIn(ctx, s.Store, t, req, func(claimed idem.Record, judge *idem.Judge) (idem.Result, error) {
		return fn(ctx, &Tx{t.savepoint, claimed, judge})
	})
}

// A transaction is a driver.OwnTx on one of the caller's connections.
type transaction struct {
	db            *database
	opts          pgx.TxOptions
	tx, savepoint pgx.Tx
}

func (t *transaction) Swap(ctx context.Context, w *driver.Swap) error {
	err := t.run(ctx, t.db.writeStep(holding, t.db.writeOf(w)))
	if w.Applied = w.Applied && err == nil; isContention(err) {
		return fmt.Errorf("%w: %w", driver.ErrContention, err)
	}
	return err
}

func (t *transaction) Lock(ctx context.Context, row *driver.Row) error {
	if err := t.run(ctx, command("SELECT pg_advisory_xact_lock($1)", t.db.lockOf(row.ID()))); err != nil {
		return err
	}
	return t.run(ctx, t.db.loadStep(t.db.loadWhole, []*driver.Row{row}))
}

// run runs a step in the transaction, and leaves its settings alone.
func (t *transaction) run(ctx context.Context, st step) error {
	return t.db.bounded(ctx, func(ctx context.Context) error {
		rows, _ := t.tx.Query(ctx, st.sql, append([]any{binaryMode(t.tx.Conn().Config())}, st.args...)...) // rows has the error
		return st.scan(rows)
	})
}

func (t *transaction) Begin(ctx context.Context) error {
	return t.db.bounded(ctx, func(ctx context.Context) (err error) {
		t.tx, err = t.db.callers.BeginTx(ctx, t.opts)
		return err
	})
}

func (t *transaction) Savepoint(ctx context.Context) error {
	return t.db.bounded(ctx, func(ctx context.Context) (err error) {
		t.savepoint, err = t.tx.Begin(ctx)
		return err
	})
}

func (t *transaction) EndSavepoint(ctx context.Context, keep bool) error {
	end := t.savepoint.Rollback
	if keep {
		end = t.savepoint.Commit
	}
	err := t.db.bounded(ctx, end)
	if errors.Is(err, pgx.ErrTxClosed) {
		return fmt.Errorf("%w: the function given to DoTx called Commit or Rollback", idem.ErrInvalid)
	}
	return err
}

// Commit checks ctx, because a commit that times out reports success if the pool sends
// cancel requests, though the standby lacks it.
func (t *transaction) Commit(ctx context.Context) error {
	return t.db.bounded(ctx, func(ctx context.Context) error { return cmp.Or(t.tx.Commit(ctx), ctx.Err()) })
}

// Rollback works even if ctx has ended. If it fails, pgx closes the connection.
func (t *transaction) Rollback(ctx context.Context) {
	if t.tx != nil {
		_ = t.db.bounded(context.WithoutCancel(ctx), t.tx.Rollback)
	}
}
