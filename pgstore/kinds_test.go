package pgstore_test

import (
	"context"
	"database/sql"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

// A txKind is the library with which a service runs its transactions.
type txKind string

const (
	withPgx txKind = "pgx"
	withSQL txKind = "sql"
)

func eachKind(t *testing.T, test func(*testing.T, txKind)) {
	for _, kind := range []txKind{withPgx, withSQL} {
		t.Run(string(kind), func(t *testing.T) { test(t, kind) })
	}
}

func (k txKind) newService(t *testing.T, opts pgstore.Options) service {
	t.Helper()
	return k.newServiceOn(t, pgtest.Shared(t).Pool(t, 4), opts)
}

// newServiceOn gives database/sql a pool of its own, with the size and the settings of pool.
func (k txKind) newServiceOn(t *testing.T, pool *pgxpool.Pool, opts pgstore.Options) service {
	t.Helper()
	s := newServiceOn(t, pool, opts)
	if k == withSQL {
		s.db = stdlib.OpenDB(*pool.Config().ConnConfig)
		s.db.SetMaxOpenConns(int(pool.Config().MaxConns))
		t.Cleanup(func() { require.NoError(t, s.db.Close()) })
	}
	return s
}

func (s service) kind() txKind {
	if s.db != nil {
		return withSQL
	}
	return withPgx
}

func (s service) connectionsInUse() int {
	if s.db != nil {
		return s.db.Stats().InUse
	}
	return int(s.pool.Stat().AcquiredConns())
}

// An anyTx is a transaction of either kind.
type anyTx struct {
	pgx  pgx.Tx
	sql  *sql.Tx
	Fail func(error) error // under doTx
}

func (tx anyTx) Exec(ctx context.Context, query string) (err error) {
	if tx.sql != nil {
		_, err = tx.sql.ExecContext(ctx, query)
	} else {
		_, err = tx.pgx.Exec(ctx, query)
	}
	return err
}

func (tx anyTx) Commit(ctx context.Context) error {
	if tx.sql != nil {
		return tx.sql.Commit()
	}
	return tx.pgx.Commit(ctx)
}

func (tx anyTx) Rollback(ctx context.Context) error {
	if tx.sql != nil {
		return tx.sql.Rollback()
	}
	return tx.pgx.Rollback(ctx)
}

func (s service) beginTx(ctx context.Context) (tx anyTx, err error) {
	if s.db != nil {
		tx.sql, err = s.db.BeginTx(ctx, nil)
	} else {
		tx.pgx, err = s.pool.Begin(ctx)
	}
	return tx, err
}

// inTx commits what work does, unless it returns an error.
func (s service) inTx(ctx context.Context, work func(anyTx) error) error {
	tx, err := s.beginTx(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback(ctx) }()
	if err := work(tx); err != nil {
		return err
	}
	return tx.Commit(ctx)
}

func (s service) updateTx(ctx context.Context, tx anyTx, tok idemkv.Token, u idemkv.Update) (idemkv.Record, error) {
	if tx.sql != nil {
		return s.UpdateSQLTx(ctx, tx.sql, tok, u)
	}
	return s.UpdateTx(ctx, tx.pgx, tok, u)
}

type txFunc func(context.Context, anyTx) (idemkv.Result, error)

func (s service) doTx(ctx context.Context, req idemkv.Request, fn txFunc) (idemkv.Result, bool, error) {
	return s.doTxAt(ctx, req, "", fn)
}

var sqlLevels = map[pgx.TxIsoLevel]sql.IsolationLevel{
	pgx.ReadCommitted: sql.LevelReadCommitted, pgx.RepeatableRead: sql.LevelRepeatableRead, pgx.Serializable: sql.LevelSerializable,
}

func (s service) doTxAt(ctx context.Context, req idemkv.Request, level pgx.TxIsoLevel, fn txFunc) (idemkv.Result, bool, error) {
	if s.db != nil {
		return s.DoSQLTx(ctx, s.db, req, &sql.TxOptions{Isolation: sqlLevels[level]}, func(ctx context.Context, tx *pgstore.SQLTx) (idemkv.Result, error) {
			return fn(ctx, anyTx{sql: tx.Tx, Fail: tx.Fail})
		})
	}
	return s.DoTx(ctx, req, pgx.TxOptions{IsoLevel: level}, func(ctx context.Context, tx *pgstore.Tx) (idemkv.Result, error) {
		return fn(ctx, anyTx{pgx: tx, Fail: tx.Fail})
	})
}
