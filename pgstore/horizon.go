package pgstore

import (
	"context"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idemkv/idemkv/idem"
)

// A retention bounds the horizon while it is in use: this store's and the latest
// always are. After that, no record settled since it was given up can have expired by it.
const horizonSQL = `SELECT greatest(created_at, (
		SELECT max(least({now} - retention_ns / 1000 * interval '1 microsecond', CASE WHEN retention_ns <> $2::bigint
			AND used_until < (SELECT max(used_until) FROM {schema}.idemkv_retentions) THEN used_until END))
		FROM {schema}.idemkv_retentions))
	FROM {schema}.idemkv_format`

// Horizon implements idem.Operable. It goes by the retentions of all replicas,
// past and present. It cannot know of a restore or of a failover that lost commits.
func (s *Store) Horizon(ctx context.Context) (idem.Horizon, error) {
	if err := s.usable(ctx); err != nil {
		return idem.Horizon{}, err
	}
	own := s.rules.Retention
	if s.opts.Tool {
		own = 0
	}
	var since pgtype.Timestamptz
	err := s.query(ctx, step{s.names.Replace(horizonSQL), []any{s.clock(), int64(own)}, into(&since)})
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

// noteRetention records that this store's retention is in use until the next sweep.
func (s *Store) noteRetention(ctx context.Context) error {
	if s.opts.Tool {
		return nil
	}
	err := s.query(ctx, command(s.names.Replace(noteRetentionSQL), s.clock(), int64(s.rules.Retention), s.opts.SweepEvery.Microseconds()))
	if isContention(err) { // another replica has just done it
		return nil
	}
	return err
}
