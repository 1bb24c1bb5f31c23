package pgstore

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// UpdateTx is Update inside the caller's transaction, so that a business write and
// the result commit together or not at all. A tx on another database is refused.
//
// If UpdateTx returns an error, it has rolled tx back. That includes
// idem.ErrStale after a take-over, and idem.ErrSettled for a repeated Complete
// or Fail, whose business write would otherwise be committed twice.
//
// Call it last: until tx ends, the lease cannot be renewed and the attempt cannot
// checkpoint. The observer and Stats see the update at once, even if tx never commits.
// Inside an operation's last idem.Step, set Update.AllSteps.
func (s *Store) UpdateTx(ctx context.Context, tx pgx.Tx, tok idem.Token, u idem.Update) (idem.Record, error) {
	if tx == nil {
		return idem.Record{}, errNilTx
	}
	return s.updateIn(ctx, &pgxConn{tx: tx}, tok, u)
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
	conn := &pgxConn{pool: s.db.callers, opts: opts}
	return driver.DoIn(ctx, s.Store, &transaction{db: s.db, conn: conn, ownPool: true}, req, func(claimed idem.Record, judge *idem.Judge) (idem.Result, error) {
		return fn(ctx, &Tx{conn.savepoint, claimed, judge})
	})
}

// A pgxConn is a callerConn for pgx.
type pgxConn struct {
	pool          *pgxpool.Pool
	opts          pgx.TxOptions
	tx, savepoint pgx.Tx
}

func (c *pgxConn) queryRow(ctx context.Context, query string, args []any, into ...any) error {
	return c.tx.QueryRow(ctx, query, append([]any{binaryMode(c.tx.Conn().Config())}, args...)...).Scan(into...)
}

func (c *pgxConn) begin(ctx context.Context) (err error) {
	c.tx, err = c.pool.BeginTx(ctx, c.opts)
	return err
}

// beginSavepoint makes the function's Commit harmless: it only releases the savepoint.
func (c *pgxConn) beginSavepoint(ctx context.Context) (err error) {
	c.savepoint, err = c.tx.Begin(ctx)
	return err
}

func (c *pgxConn) endSavepoint(ctx context.Context, keep bool) error {
	if keep {
		return c.savepoint.Commit(ctx)
	}
	return c.savepoint.Rollback(ctx)
}

func (c *pgxConn) commit(ctx context.Context) error { return c.tx.Commit(ctx) }

// If rollback fails, pgx closes the connection.
func (c *pgxConn) rollback(ctx context.Context) error {
	if c.tx == nil {
		return nil
	}
	return c.tx.Rollback(ctx)
}
