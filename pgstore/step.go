package pgstore

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv/driver"
)

// A step is one statement, and what reads its answer. It has nothing to do with idem.Step.
type step struct {
	sql  string
	args []any
	scan func(pgx.Rows) error
}

// command is a step whose rows do not matter.
func command(sql string, args ...any) step {
	return step{sql, args, func(rows pgx.Rows) error {
		rows.Close()
		return rows.Err()
	}}
}

// into scans an answer of one row.
func into(values ...any) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		_, err := pgx.CollectOneRow(rows, func(r pgx.CollectableRow) (struct{}, error) { return struct{}{}, r.Scan(values...) })
		return err
	}
}

// A selection is a statement that can also run in a caller's transaction, where
// its answer does not come as pgx.Rows. Each row is scanned into fields, and then visit is called.
type selection struct {
	sql    string
	args   []any
	fields []any
	visit  func() error
}

func (s selection) step() step {
	return step{s.sql, s.args, func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, s.fields, s.visit)
		return err
	}}
}

// A sender is a pool of the store's own, or one of its connections.
type sender interface {
	SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
}

// send runs steps as one transaction, in one round trip.
func (db *database) send(ctx context.Context, to sender, steps ...step) error {
	var batch pgx.Batch
	for _, st := range slices.Concat(db.overrides, steps) {
		batch.Queue(st.sql, st.args...).Query(st.scan)
	}
	return to.SendBatch(ctx, &batch).Close()
}

// transact sends the steps of a load or a swap. Its error is a driver.Failure, which tells
// whether anything can have been written, and whether a retry can help.
func (db *database) transact(ctx context.Context, steps ...step) error {
	sent := false
	err := db.bounded(ctx, func(ctx context.Context) error {
		return db.link.Load().work.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
			sent = true
			return replicated(conn, func() error { return db.send(ctx, conn, steps...) })
		})
	})
	if err == nil {
		return nil
	}
	rejected := isRejection(err)
	// If this connection is broken or leads to a demoted primary, the pool's others probably do
	// too, so replace them. After errSilent they are new already.
	if sent && !errors.Is(err, errSilent) && (!rejected || hasCode(err, readOnlyTransaction, unknownStatement)) {
		db.link.Load().work.Reset()
	}
	transient := hasCode(err, insufficientResources, operatorIntervention, readOnlyTransaction)
	return &driver.Failure{Err: err, NotWritten: !sent || rejected, Permanent: rejected && !transient}
}

// query runs a step of the store's own housekeeping.
func (db *database) query(ctx context.Context, st step) error {
	return db.bounded(ctx, func(ctx context.Context) error { return db.send(ctx, db.link.Load().work, st) })
}

// bounded ends statements after Options.Timeout or at a failover, and passes their
// error through unavailable.
func (db *database) bounded(ctx context.Context, statements func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, db.opts.Timeout)
	defer cancel()
	return unavailable(ctx, db.link.Load().run(limited, statements))
}
