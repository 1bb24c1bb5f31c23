package pgstore

import (
	"cmp"
	"context"
	"database/sql"
	sqldriver "database/sql/driver"
	"fmt"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// An SQLTransaction is a *sql.Tx, or a library's wrapper of one, such as a gorm.Tx.
// A *sql.DB is not one, since it would commit the record on its own.
type SQLTransaction interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	Rollback() error
}

// UpdateSQLTx is [Store.UpdateTx] for a transaction of database/sql.
//
// If it returns an error, it has rolled back all of tx, whatever savepoints that has.
//
// database/sql rolls a transaction back when the context of its BeginTx ends. After an
// effect, begin it with context.WithoutCancel, so that the effect is recorded.
func (s *Store) UpdateSQLTx(ctx context.Context, tx SQLTransaction, tok idem.Token, u idem.Update) (idem.Record, error) {
	if tx == nil || tx == (*sql.Tx)(nil) {
		return idem.Record{}, errNilTx
	}
	return s.updateIn(ctx, &sqlConn{callers: tx}, tok, u)
}

// An SQLTx is the transaction that DoSQLTx gives to its function. DoSQLTx ends it: if
// the function calls Commit, that fails, and rolls everything back as Rollback does.
type SQLTx struct {
	*sql.Tx
	record idem.Record
	judge  *idem.Judge
}

// Record returns the record as it was claimed.
func (tx *SQLTx) Record() idem.Record { return tx.record }

// Fail is [Tx.Fail].
func (tx *SQLTx) Fail(cause error) error { return tx.judge.Verdict(idem.Fail, cause) }

var errNilDB = fmt.Errorf("%w: the *sql.DB is nil", idem.ErrInvalid)

// DoSQLTx is [Store.DoTx] on a connection of db. If that leads to another database than
// the store's, fn does not run. opts can be nil.
func (s *Store) DoSQLTx(ctx context.Context, db *sql.DB, req idem.Request, opts *sql.TxOptions,
	fn func(context.Context, *SQLTx) (idem.Result, error),
) (res idem.Result, replayed bool, err error) {
	if db == nil {
		return res, false, errNilDB
	}
	conn := &sqlConn{db: db, opts: opts}
	return driver.DoIn(ctx, s.Store, &transaction{db: s.db, conn: conn}, req, func(claimed idem.Record, judge *idem.Judge) (idem.Result, error) {
		return fn(ctx, &SQLTx{conn.own, claimed, judge})
	})
}

// An sqlConn is a callerConn for database/sql.
//
// In database/sql, a transaction is rolled back when the context of its BeginTx ends, and Commit
// and Rollback take no context. So begin gives the transaction one of its own, which is cancelled
// only if a begin, commit or rollback outlasts its ctx. A caller who hangs up cannot cut a commit short.
type sqlConn struct {
	callers SQLTransaction // for UpdateSQLTx; the other fields are for DoSQLTx

	db    *sql.DB
	opts  *sql.TxOptions
	own   *sql.Tx
	abort context.CancelFunc // ends own's context
}

func (c *sqlConn) queryRow(ctx context.Context, query string, args []any, into ...any) error {
	values, err := plainValues(args)
	if err != nil {
		return err
	}
	tx := c.callers
	if tx == nil {
		tx = c.own
	}
	// QueryRowContext would be shorter, but GORM's drops the error of preparing a statement.
	rows, err := tx.QueryContext(ctx, query, values...)
	if err != nil {
		return err
	}
	defer rows.Close()
	if !rows.Next() {
		return cmp.Or(rows.Err(), sql.ErrNoRows)
	}
	return cmp.Or(rows.Scan(into...), rows.Close())
}

// plainValues converts arguments to the few types that every driver takes.
func plainValues(args []any) (values []any, err error) {
	values = make([]any, len(args))
	for i, arg := range args {
		if bytes, ok := arg.([]byte); ok && bytes == nil {
			continue // NULL, whatever the driver makes of a nil slice
		}
		if values[i], err = sqldriver.DefaultParameterConverter.ConvertValue(arg); err != nil {
			return nil, err
		}
	}
	return values, nil
}

func (c *sqlConn) begin(ctx context.Context) error {
	var life context.Context
	life, c.abort = context.WithCancel(context.WithoutCancel(ctx))
	return c.within(ctx, func() (err error) {
		c.own, err = c.db.BeginTx(life, c.opts)
		return err
	})
}

// within aborts the transaction if ctx ends during call, and then returns ctx's error.
func (c *sqlConn) within(ctx context.Context, call func() error) error {
	stop := context.AfterFunc(ctx, c.abort)
	if err := call(); stop() {
		return err
	}
	return ctx.Err()
}

// The function gets the real *sql.Tx, whose Commit would store the claim and the function's
// writes without a result. The cursor prevents that. PostgreSQL runs the query of a
// cursor WITH HOLD at the commit, and this one fails, with a message that says why.
const (
	beginSavepointSQL = `DECLARE idemkv_no_commit CURSOR WITH HOLD FOR
		SELECT current_setting('idemkv: the function given to DoSQLTx must not commit'); SAVEPOINT idemkv`
	keepSavepointSQL = `RELEASE SAVEPOINT idemkv; CLOSE idemkv_no_commit`
	undoSavepointSQL = `ROLLBACK TO SAVEPOINT idemkv; ` + keepSavepointSQL
)

func (c *sqlConn) beginSavepoint(ctx context.Context) error {
	_, err := c.own.ExecContext(ctx, beginSavepointSQL)
	return err
}

func (c *sqlConn) endSavepoint(ctx context.Context, keep bool) error {
	end := undoSavepointSQL
	if keep {
		end = keepSavepointSQL
	}
	_, err := c.own.ExecContext(ctx, end)
	return err
}

func (c *sqlConn) commit(ctx context.Context) error { return c.within(ctx, c.own.Commit) }

func (c *sqlConn) rollback(ctx context.Context) error {
	if c.callers != nil {
		return c.callers.Rollback()
	}
	if c.abort != nil {
		defer c.abort()
	}
	if c.own == nil {
		return nil
	}
	return c.within(ctx, c.own.Rollback)
}
