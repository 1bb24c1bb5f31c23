package pgstore

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// Load reads a group of rows in one statement.
func (db *database) Load(ctx context.Context, rows []*driver.Row) error {
	return db.transact(ctx, db.loading(db.loadWhole, rows).step())
}

// loadSQL reads one row for each key, in order, whether it has a record or not.
// OFFSET 0 makes each a lookup by key. The subqueries hide the arrays' length from
// the planner, which would otherwise plan every short one anew.
func loadSQL(payload string) string {
	return selectRow + payload + ` FROM unnest((SELECT $2::bytea[]), (SELECT $3::bytea[])) WITH ORDINALITY w(scope, key, n)
		LEFT JOIN LATERAL (SELECT *, xmin AS xid FROM {records} WHERE key = w.key AND scope = w.scope OFFSET 0) r ON true
		ORDER BY n`
}

// loadOneSQL is loadSQL for one key, and much cheaper to start.
const loadOneSQL = selectRow + withPayload + ` FROM (SELECT) w
	LEFT JOIN (SELECT *, xmin AS xid FROM {records}) r ON scope = $2::bytea AND key = $3::bytea`

const (
	selectRow = `SELECT {now}, CASE WHEN current_setting('synchronous_standby_names') <> '' THEN xid END,
		revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns, attempt, state, no_result,
		operation, fingerprint, fence, request_id, later_request_ids, reference, result_type, `
	withPayload = "checkpoint, result"
	// A record's notes are not payload, but share the checkpoint's column; see idem.Stored.PackCheckpoint.
	// 16 is the length of their prefix.
	withoutPayload = `CASE WHEN substring(checkpoint FOR 16) = '{"idemkv.notes":' THEN checkpoint END, NULL::bytea`
)

// loading returns a statement from loadSQL, which fills in rows.
func (db *database) loading(sql string, rows []*driver.Row) selection {
	scopes, keys := make([][]byte, len(rows)), make([][]byte, len(rows))
	for i, r := range rows {
		scopes[i], keys[i] = []byte(r.Scope), []byte(r.Key)
	}
	args := []any{db.clock(), scopes, keys}
	if len(rows) == 1 && sql == db.loadWhole {
		sql, args[1], args[2] = db.loadOne, scopes[0], keys[0]
	}
	mark := db.replicated.Load() // before the read, since a later watermark could come from another primary
	fields, visit := rowScanner(rows, mark)
	return selection{sql, args, fields, visit}
}

var errImpossibleRow = fmt.Errorf("%w: %w: a row of idemkv_records has an impossible state, fingerprint or fence", idem.ErrUnavailable, idem.ErrDamaged)

func rowScanner(rows []*driver.Row, mark *watermark) (fields []any, visit func() error) {
	var (
		now, created, updated, leaseUntil, expires                                          pgtype.Timestamptz
		revision, lease, retention, attempt, state                                          pgtype.Int8
		noResult                                                                            pgtype.Bool
		operation, fingerprint, fence, requestID, reference, resultType, checkpoint, result []byte
		writer                                                                              pgtype.Uint32 // NULL without a synchronous standby
		laterIDs                                                                            [][]byte
	)
	fields = []any{
		&now, &writer, &revision, &created, &updated, &leaseUntil, &expires, &lease, &retention, &attempt, &state, &noResult,
		&operation, &fingerprint, &fence, &requestID, &laterIDs, &reference, &resultType, &checkpoint, &result,
	}
	return fields, func() error {
		r := rows[0]
		rows = rows[1:]
		r.Record = idem.Record{
			Scope: r.Scope, Key: r.Key, Operation: string(operation), State: idem.State(state.Int64),
			NoResult: noResult.Bool, Result: idem.Result{Type: string(resultType), Body: result},
			RequestIDs: requestIDsOf(requestID, laterIDs), Reference: string(reference),
			Attempt:   int(attempt.Int64),
			CreatedAt: timeOf(created), UpdatedAt: timeOf(updated), LeaseUntil: timeOf(leaseUntil), ExpiresAt: timeOf(expires),
		}
		r.UnpackCheckpoint(checkpoint)
		r.Lease, r.Retention = time.Duration(lease.Int64), time.Duration(retention.Int64)
		r.Revision, r.Now, r.Unconfirmed = revision.Int64, timeOf(now), writer.Valid && !mark.covers(writer.Uint32)
		copy(r.Fingerprint[:], fingerprint)
		copy(r.Fence[:], fence)
		if revision.Valid && (state.Int64 < int64(idem.StateInFlight) || state.Int64 > int64(idem.StateIndeterminate) ||
			len(fingerprint) != len(r.Fingerprint) || len(fence) != len(r.Fence)) {
			r.Err = errImpossibleRow
		}
		return nil
	}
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

// PostgreSQL hides a commit until the synchronous standby has it, unless the wait
// is cancelled or the primary restarts. Then a result can be read that a failover
// would take back, and nothing in its row says so.
//
// The standby receives the log in order, so a confirmed commit proves that it has
// every transaction that ended before. A replay therefore reads its row again in a
// transaction that commits something, unless an earlier such commit covers the
// transaction that wrote the row.

// A watermark says that the standby has all transactions with an ID before xid.
type watermark struct {
	xid   uint32
	taken time.Time
}

// watermarkLife is far less than the time in which transaction IDs can wrap around.
const watermarkLife = 10 * time.Minute

func (m *watermark) covers(xid uint32) bool {
	return m != nil && time.Since(m.taken) < watermarkLife && int32(xid-m.xid) < 0
}

// The row lock keeps nobody waiting. It is there to be logged, since a commit
// with nothing in the log does not wait for the standby.
const confirmSQL = `SELECT pg_snapshot_xmin(pg_current_snapshot())::xid
	FROM {schema}.idemkv_format WHERE ` + commitDurably + ` FOR KEY SHARE`

// Confirm loads rows in a transaction whose commit waits for the standby.
func (db *database) Confirm(ctx context.Context, rows []*driver.Row) error {
	taken := time.Now()
	var oldest pgtype.Uint32
	err := db.transact(ctx, step{sql: db.names.Replace(confirmSQL), scan: into(&oldest)}, db.loading(db.loadWhole, rows).step())
	if err == nil {
		db.replicated.Store(&watermark{oldest.Uint32, taken})
	}
	return err
}

const notReplicatedNote = "idemkv: not replicated"

// noteCancelledReplication watches for the one case in which PostgreSQL reports
// success for a commit that the synchronous standby may lack: someone cancelled
// the wait for it. The only sign of that is a warning.
func noteCancelledReplication(next pgconn.NoticeHandler) pgconn.NoticeHandler {
	return func(conn *pgconn.PgConn, notice *pgconn.Notice) {
		if notice.Routine == "SyncRepWaitForLSN" {
			conn.CustomData()[notReplicatedNote] = true
		}
		if next != nil {
			next(conn, notice)
		}
	}
}

// replicated runs a transaction on conn, and fails it if its wait for the standby was cancelled.
func replicated(conn *pgxpool.Conn, transaction func() error) error {
	notes := conn.Conn().PgConn().CustomData()
	delete(notes, notReplicatedNote)
	err := transaction()
	if err == nil && notes[notReplicatedNote] != nil {
		return errNotReplicated
	}
	return err
}
