package pgstore

import (
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idemkv/idemkv/idem"
)

type identity struct{ scope, key string }

func identityOf(rec *idem.Record) identity { return identity{rec.Scope, rec.Key} }

// A row is a key's record as it was at one moment of the database's clock. A key
// without a record has the state StateFree and no revision.
type row struct {
	idem.Stored
	// revision is random rather than counted, so that it recurs neither when a key
	// is used again nor after a failover.
	revision int64
	seenAt   time.Time
	// writer is the transaction that wrote the row, if the server has a synchronous standby.
	writer pgtype.Uint32
}

func (r *row) exists() bool { return r.State != idem.StateFree }

// leaseEnd returns when the lease of a row that was just seen ends, by this process's clock.
func (r *row) leaseEnd() time.Time { return time.Now().Add(r.LeaseUntil.Sub(r.seenAt)) }

// detached returns a copy of an open row that shares no slice with it.
func (r *row) detached() *row {
	own := *r
	own.RequestIDs, own.Checkpoint = slices.Clone(r.RequestIDs), slices.Clone(r.Checkpoint)
	return &own
}

// loadSQL reads one row for each identity, in order, whether it has a record or not.
// OFFSET 0 makes each a lookup by key. The subqueries hide the arrays' length from
// the planner, which would otherwise plan every short one anew.
func loadSQL(payload string) string {
	return selectRow + payload + ` FROM unnest((SELECT $2::bytea[]), (SELECT $3::bytea[])) WITH ORDINALITY w(scope, key, n)
		LEFT JOIN LATERAL (SELECT *, xmin AS xid FROM {records} WHERE key = w.key AND scope = w.scope OFFSET 0) r ON true
		ORDER BY n`
}

// loadOneSQL is loadSQL for one identity, and much cheaper to start.
const loadOneSQL = selectRow + withPayload + ` FROM (SELECT) w
	LEFT JOIN (SELECT *, xmin AS xid FROM {records}) r ON scope = $2::bytea AND key = $3::bytea`

const (
	selectRow = `SELECT {now}, CASE WHEN current_setting('synchronous_standby_names') <> '' THEN xid END,
		revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns, attempt, state, no_result,
		operation, fingerprint, fence, request_id, later_request_ids, reference, result_type, `
	withPayload    = "checkpoint, result"
	withoutPayload = "NULL::bytea, NULL::bytea"
)

func identityArrays(ids []identity) (scopes, keys [][]byte) {
	scopes, keys = make([][]byte, len(ids)), make([][]byte, len(ids))
	for i, id := range ids {
		scopes[i], keys[i] = []byte(id.scope), []byte(id.key)
	}
	return scopes, keys
}

// loadStep is a statement from loadSQL, which leaves its rows in loaded.
func (s *Store) loadStep(sql string, loaded *[]row, ids ...identity) step {
	scopes, keys := identityArrays(ids)
	return step{sql, []any{s.clock(), scopes, keys}, func(rows pgx.Rows) (err error) {
		*loaded, err = scanRows(rows, ids)
		return err
	}}
}

func scanRows(rows pgx.Rows, ids []identity) ([]row, error) {
	var (
		now, created, updated, leaseUntil, expires                                          pgtype.Timestamptz
		revision, lease, retention, attempt, state                                          pgtype.Int8
		noResult                                                                            pgtype.Bool
		operation, fingerprint, fence, requestID, reference, resultType, checkpoint, result []byte
		writer                                                                              pgtype.Uint32
		laterIDs                                                                            [][]byte
	)
	loaded := make([]row, 0, len(ids))
	_, err := pgx.ForEachRow(rows, []any{
		&now, &writer, &revision, &created, &updated, &leaseUntil, &expires, &lease, &retention, &attempt, &state, &noResult,
		&operation, &fingerprint, &fence, &requestID, &laterIDs, &reference, &resultType, &checkpoint, &result,
	}, func() error {
		id, r := ids[len(loaded)], row{revision: revision.Int64, seenAt: timeOf(now), writer: writer}
		if revision.Valid {
			r.Record = idem.Record{
				Scope: id.scope, Key: id.key, Operation: string(operation), State: idem.State(state.Int64),
				NoResult: noResult.Bool, Result: idem.Result{Type: string(resultType), Body: result},
				RequestIDs: requestIDsOf(requestID, laterIDs), Reference: string(reference),
				Attempt: int(attempt.Int64), Checkpoint: checkpoint,
				CreatedAt: timeOf(created), UpdatedAt: timeOf(updated), LeaseUntil: timeOf(leaseUntil), ExpiresAt: timeOf(expires),
			}
			r.Lease, r.Retention = time.Duration(lease.Int64), time.Duration(retention.Int64)
			if state.Int64 < int64(idem.StateInFlight) || state.Int64 > int64(idem.StateIndeterminate) ||
				len(fingerprint) != len(r.Fingerprint) || len(fence) != len(r.Fence) {
				r.State = damaged
			}
			copy(r.Fingerprint[:], fingerprint)
			copy(r.Fence[:], fence)
		}
		loaded = append(loaded, r)
		return nil
	})
	return loaded, err
}

// damaged marks a row that no store wrote. It fails the calls for its own key,
// and not those that were read with it.
const damaged = idem.StateIndeterminate + 1

func (r *row) check() error {
	if r.State == damaged {
		return fmt.Errorf("%w: %w: a row of idemkv_records has an impossible state, fingerprint or fence", idem.ErrUnavailable, idem.ErrDamaged)
	}
	return nil
}

func requestIDsOf(first []byte, later [][]byte) []string {
	if first == nil {
		return nil
	}
	ids := append(make([]string, 0, 1+len(later)), string(first))
	for _, id := range later {
		ids = append(ids, string(id))
	}
	return ids
}

// timeOf gives one instant one representation, in whichever form the driver got it.
func timeOf(t pgtype.Timestamptz) time.Time {
	if !t.Valid {
		return time.Time{}
	}
	return time.UnixMicro(t.Time.UnixMicro())
}

// timestamp is NULL for the zero time.
func timestamp(t time.Time) pgtype.Timestamptz {
	return pgtype.Timestamptz{Time: t, Valid: !t.IsZero()}
}
