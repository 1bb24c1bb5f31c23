package pgstore

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"
)

// A step is one statement, and what reads its answer.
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

// runIn runs the step in an open transaction, and leaves its settings alone.
func (st step) runIn(ctx context.Context, tx pgx.Tx) error {
	args := append([]any{binaryMode(tx.Conn().Config())}, st.args...)
	rows, _ := tx.Query(ctx, st.sql, args...) // rows has the error
	return st.scan(rows)
}

// A sender is a pool of the store's own, or one of its connections.
type sender interface {
	SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
}

// send runs steps as one transaction, in one round trip.
func (s *Store) send(ctx context.Context, to sender, steps ...step) error {
	var batch pgx.Batch
	for _, st := range slices.Concat(s.overrides, steps) {
		batch.Queue(st.sql, st.args...).Query(st.scan)
	}
	return to.SendBatch(ctx, &batch).Close()
}

// query runs a step that does not go through the lanes.
func (s *Store) query(ctx context.Context, st step) error {
	return s.bounded(ctx, func(ctx context.Context) error { return s.send(ctx, s.link.Load().work, st) })
}

// bounded ends statements after Options.Timeout or at a failover, and gives their
// error its public kind.
func (s *Store) bounded(ctx context.Context, statements func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, s.opts.Timeout)
	defer cancel()
	return unavailable(ctx, s.link.Load().run(limited, statements))
}
