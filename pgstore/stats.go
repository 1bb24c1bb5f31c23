package pgstore

import (
	"context"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idemkv/idemkv/idem"
)

const gaugesSQL = `SELECT
		(SELECT CASE WHEN count(*) < 100000 THEN count(*) ELSE greatest(count(*), (SELECT reltuples::bigint FROM pg_class WHERE oid = $2::text::regclass)) END
			FROM (SELECT FROM {records} LIMIT 100000) counted),
		count(*) FILTER (WHERE ` + isInFlight + `), count(*) FILTER (WHERE ` + isIndeterminate + `),
		{now}, min(created_at) FILTER (WHERE ` + isIndeterminate + `),
		pg_total_relation_size($2::text::regclass), pg_indexes_size($2::text::regclass)
	FROM {records} WHERE lease_until IS NOT NULL AND ` + isLive

// Stats implements idem.Operable, and returns the counters even beside an error.
// Past 100,000, Records is PostgreSQL's estimate. Waiters are this process's,
// IndexBytes is a part of DiskBytes, and SyncLatency includes the round trip.
func (s *Store) Stats(ctx context.Context) (idem.Stats, error) {
	stats := s.meter.Stats()
	stats.Waiters = s.watches.waiters.Load()
	if err := s.usable(ctx); err != nil {
		return stats, err
	}
	var now, oldest pgtype.Timestamptz
	err := s.query(ctx, step{
		s.names.Replace(gaugesSQL), []any{s.clock(), s.names.Replace("{records}")},
		into(&stats.Records, &stats.InFlight, &stats.Indeterminate, &now, &oldest, &stats.DiskBytes, &stats.IndexBytes),
	})
	if oldest.Valid {
		stats.OldestIndeterminate = now.Time.Sub(oldest.Time)
	}
	return stats, err
}
