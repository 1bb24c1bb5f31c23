package pgstore

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
)

const sweepBatch = 1000

// The lock checks again that a row has expired, so a key that was just claimed
// anew keeps its record. Skipping locked rows lets replicas share the work.
const sweepSQL = `DELETE FROM {records} WHERE ctid = ANY (ARRAY(
	SELECT ctid FROM {records} WHERE expires_at <= {now} ORDER BY expires_at LIMIT $2::bigint FOR UPDATE SKIP LOCKED))`

// Sweep deletes expired records, a thousand to a transaction, and returns how many.
// The store calls it in the background. It only frees space: an expired record is
// absent whether or not it has been swept. Any number of replicas can sweep at once.
func (s *Store) Sweep(ctx context.Context) (swept int, err error) {
	sql := s.names.Replace(sweepSQL)
	for deleted := sweepBatch; deleted == sweepBatch; swept += deleted {
		if err := s.usable(ctx); err != nil {
			return swept, err
		}
		err := s.query(ctx, step{sql, []any{s.clock(), sweepBatch}, func(rows pgx.Rows) error {
			rows.Close()
			deleted = int(rows.CommandTag().RowsAffected())
			return rows.Err()
		}})
		if isContention(err) { // with another sweeper, if the default isolation was raised after Open
			return swept, nil
		} else if err != nil {
			return swept, err
		}
		s.meter.Expired(deleted)
	}
	return swept, nil
}

func (s *Store) maintain() {
	for s.sleep(s.opts.SweepEvery) {
		noteErr := s.noteRetention(s.life)
		_, sweepErr := s.Sweep(s.life)
		if err := errors.Join(noteErr, sweepErr); err != nil && s.life.Err() == nil {
			s.opts.Logger.Warn("pgstore: sweeping expired records failed", "error", err)
		}
	}
}
