package pgstore

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// A callerConn is all that differs between a transaction of pgx and one of database/sql.
// Each method returns when its context ends. On a transaction that the caller has begun,
// only queryRow and rollback are called.
type callerConn interface {
	// queryRow scans an answer of one row, whose columns are text.
	queryRow(ctx context.Context, query string, args []any, into ...any) error
	begin(ctx context.Context) error
	beginSavepoint(ctx context.Context) error
	endSavepoint(ctx context.Context, keep bool) error
	commit(ctx context.Context) error
	// rollback can be called at any time, and again.
	rollback(ctx context.Context) error
}

// A transaction is a driver.OwnTx on one of the caller's connections.
type transaction struct {
	db   *database
	conn callerConn
	// ownPool says that conn is from the pool that the store was opened on, so its place needs no check.
	ownPool bool
}

var (
	errNilTx         = fmt.Errorf("%w: the transaction is nil", idem.ErrInvalid)
	errEndedByCaller = fmt.Errorf("%w: the function given to DoTx or DoSQLTx called Commit or Rollback", idem.ErrInvalid)
	// A failover can cause this too, so it is not ErrInvalid.
	errElsewhere = fmt.Errorf("%w: the transaction is on another database than the store", idem.ErrUnavailable)
)

func (s *Store) updateIn(ctx context.Context, conn callerConn, tok idem.Token, u idem.Update) (idem.Record, error) {
	t := &transaction{db: s.db, conn: conn}
	rec, err := driver.UpdateIn(ctx, s.Store, t, tok, u)
	if err != nil {
		t.Rollback(ctx)
	}
	return rec, err
}

func (t *transaction) Swap(ctx context.Context, w *driver.Swap) error {
	err := t.run(ctx, t.db.writing(holding, t.db.writeOf(w)))
	if isContention(err) {
		return fmt.Errorf("%w: %w", driver.ErrContention, err)
	}
	return err
}

func (t *transaction) Lock(ctx context.Context, row *driver.Row) error {
	if err := t.run(ctx, selection{sql: "SELECT pg_advisory_xact_lock($1::bigint)", args: []any{t.db.lockOf(row.ID())}}); err != nil {
		return err
	}
	return t.run(ctx, t.db.loading(t.db.loadWhole, []*driver.Row{row}))
}

// typeMaps decode rows. A pgtype.Map is not safe for concurrent use.
var typeMaps = sync.Pool{New: func() any { return pgtype.NewMap() }}

// run runs a statement that returns at most one row, and leaves the transaction's settings alone.
//
// Drivers disagree on arrays and times, and their text depends on DateStyle and
// bytea_output. So the server sends the row in its binary format, written in hex,
// which every driver passes on unchanged. A second column has the transaction's place; see placeSQL.
func (t *transaction) run(ctx context.Context, s selection) error {
	where := t.db.placeSQL
	if t.ownPool {
		where = "''"
	}
	query := "WITH answer AS (" + s.sql + ") SELECT " + where + ", coalesce((SELECT encode(record_send(answer), 'hex') FROM answer), '')"
	return t.db.bounded(ctx, func(ctx context.Context) error {
		var place, row string
		if err := t.conn.queryRow(ctx, query, s.args, &place, &row); err != nil {
			return err
		}
		if !t.ownPool {
			if err := t.db.checkPlace(ctx, place); err != nil {
				return err
			}
		}
		if row == "" || s.visit == nil {
			return nil
		}
		binary, err := hex.DecodeString(row)
		if err != nil {
			return err
		}
		types := typeMaps.Get().(*pgtype.Map)
		defer typeMaps.Put(types)
		if err := types.Scan(pgtype.RecordOID, pgtype.BinaryFormatCode, binary, pgtype.CompositeFields(s.fields)); err != nil {
			return err
		}
		return s.visit()
	})
}

// placeSQL returns a store's place: the creation time and OID of its table idemkv_format, and
// the database's name. A restart or a failover changes none of those. It tells the store from
// tables of the same name in another database, where a completed key would look new.
const placeSQL = `encode(coalesce((SELECT timestamptz_send(min(created_at)) || oidsend(min(tableoid)) FROM {schema}.idemkv_format), '') ||
	convert_to(current_database(), 'UTF8'), 'hex')`

// findPlace notes where the store's own connections lead.
func (db *database) findPlace(ctx context.Context) error {
	var own string
	err := db.query(ctx, step{sql: "SELECT " + db.placeSQL, scan: into(&own)})
	if err == nil {
		db.place.Store(&own)
	}
	return err
}

// checkPlace returns nil if place is the store's. It looks again before it refuses, since the tables may have been made anew.
func (db *database) checkPlace(ctx context.Context, place string) error {
	if place == *db.place.Load() {
		return nil
	}
	if err := db.findPlace(ctx); err != nil || place == *db.place.Load() {
		return err
	}
	return errElsewhere
}

func (t *transaction) Begin(ctx context.Context) error { return t.db.bounded(ctx, t.conn.begin) }

func (t *transaction) Savepoint(ctx context.Context) error {
	return t.db.bounded(ctx, t.conn.beginSavepoint)
}

func (t *transaction) EndSavepoint(ctx context.Context, keep bool) error {
	err := t.db.bounded(ctx, func(ctx context.Context) error { return t.conn.endSavepoint(ctx, keep) })
	if errors.Is(err, pgx.ErrTxClosed) || errors.Is(err, sql.ErrTxDone) {
		return errEndedByCaller
	}
	return err
}

// Commit also fails if ctx has ended. A SQL driver may then have cancelled the wait for the
// standby, and PostgreSQL reports such a commit as a success though the standby lacks it.
func (t *transaction) Commit(ctx context.Context) error {
	return t.db.bounded(ctx, func(ctx context.Context) error { return cmp.Or(t.conn.commit(ctx), ctx.Err()) })
}

// Rollback works even if ctx has ended.
func (t *transaction) Rollback(ctx context.Context) {
	_ = t.db.bounded(context.WithoutCancel(ctx), t.conn.rollback)
}
