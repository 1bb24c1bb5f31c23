package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// Beside the records, the store keeps house: it sweeps, notes its retention for Horizon, and counts.

const sweepBatch = 1000

// The lock checks again that a row has expired, so a key that was just claimed
// anew keeps its record. Skipping locked rows lets replicas share the work.
const sweepSQL = `DELETE FROM {records} WHERE ctid = ANY (ARRAY(
	SELECT ctid FROM {records} WHERE expires_at <= {now} ORDER BY expires_at LIMIT $2::bigint FOR UPDATE SKIP LOCKED))`

// Sweep deletes expired records, a thousand to a transaction, and returns how many.
// The store calls it in the background. It only frees space: an expired record is
// absent whether or not it has been swept. Any number of replicas can sweep at once.
func (s *Store) Sweep(ctx context.Context) (swept int, err error) { return driver.Sweep(ctx, s.Store) }

func (db *database) SweepEvery() time.Duration { return db.opts.SweepEvery }

func (db *database) SweepSome(ctx context.Context) (deleted int, more bool, err error) {
	err = db.query(ctx, step{db.names.Replace(sweepSQL), []any{db.clock(), sweepBatch}, func(rows pgx.Rows) error {
		rows.Close()
		deleted = int(rows.CommandTag().RowsAffected())
		return rows.Err()
	}})
	switch {
	case isContention(err): // with another sweeper, if the default isolation was raised after Open
		return 0, false, nil
	case err != nil:
		return 0, false, err
	}
	return deleted, deleted == sweepBatch, nil
}

// A retention bounds the horizon while it is in use: this store's and the latest
// always are. After that, no record settled since it was given up can have expired by it.
const horizonSQL = `SELECT greatest(created_at, (
		SELECT max(least({now} - retention_ns / 1000 * interval '1 microsecond', CASE WHEN retention_ns <> $2::bigint
			AND used_until < (SELECT max(used_until) FROM {schema}.idemkv_retentions) THEN used_until END))
		FROM {schema}.idemkv_retentions))
	FROM {schema}.idemkv_format`

// Horizon goes by the retentions of all replicas,
// past and present. It cannot know of a restore or of a failover that lost commits.
func (db *database) Horizon(ctx context.Context) (idem.Horizon, error) {
	own := db.opts.Retention
	if db.opts.Tool {
		own = -1 // no retention is this one's
	}
	var since pgtype.Timestamptz
	err := db.query(ctx, step{db.names.Replace(horizonSQL), []any{db.clock(), int64(own)}, into(&since)})
	return idem.Horizon{Since: timeOf(since)}, err
}

// The latest retention before this one is taken to have been in use until now,
// in case its replicas could not say so.
const noteRetentionSQL = `WITH latest AS (
		UPDATE {schema}.idemkv_retentions SET used_until = {now}
		WHERE retention_ns <> $2::bigint AND used_until = (SELECT max(used_until) FROM {schema}.idemkv_retentions) AND used_until < {now})
	INSERT INTO {schema}.idemkv_retentions AS r
	VALUES ($2::bigint, {now} + $3::bigint * interval '1 microsecond')
	ON CONFLICT (retention_ns) DO UPDATE SET used_until = greatest(r.used_until, excluded.used_until)`

// NoteRetention records that this store's retention is in use until the next sweep.
func (db *database) NoteRetention(ctx context.Context) error {
	if db.opts.Tool {
		return nil
	}
	err := db.query(ctx, command(db.names.Replace(noteRetentionSQL), db.clock(), int64(db.opts.Retention), db.opts.SweepEvery.Microseconds()))
	if isContention(err) { // another replica has just done it
		return nil
	}
	return err
}

const gaugesSQL = `SELECT
		(SELECT CASE WHEN count(*) < 100000 THEN count(*) ELSE greatest(count(*), (SELECT reltuples::bigint FROM pg_class WHERE oid = $2::text::regclass)) END
			FROM (SELECT FROM {records} LIMIT 100000) counted),
		count(*) FILTER (WHERE ` + isInFlight + `), count(*) FILTER (WHERE ` + isIndeterminate + `),
		{now}, min(created_at) FILTER (WHERE ` + isIndeterminate + `),
		pg_total_relation_size($2::text::regclass), pg_indexes_size($2::text::regclass)
	FROM {records} WHERE lease_until IS NOT NULL AND ` + isLive

// Gauges counts up to 100,000 records, and past that takes PostgreSQL's estimate.
// IndexBytes is a part of DiskBytes.
func (db *database) Gauges(ctx context.Context, stats *idem.Stats) error {
	var now, oldest pgtype.Timestamptz
	err := db.query(ctx, step{
		db.names.Replace(gaugesSQL), []any{db.clock(), db.names.Replace("{records}")},
		into(&stats.Records, &stats.InFlight, &stats.Indeterminate, &now, &oldest, &stats.DiskBytes, &stats.IndexBytes),
	})
	if oldest.Valid {
		stats.OldestIndeterminate = now.Time.Sub(oldest.Time)
	}
	return err
}
