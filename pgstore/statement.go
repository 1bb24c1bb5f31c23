package pgstore

import (
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// An action is what a swap does to its row.
type action uint8

const (
	insert  action = iota // a first attempt, in flight
	adopt                 // a new key in any state, from another store
	replace               // another attempt, or a new use of an expired key
	amend                 // replace, for the columns that can change within one attempt
	remove
	actions // their number
)

// A form is the way in which a statement is sent.
type form uint8

const (
	single  form = iota // for one write, in a group's transaction
	several             // for arrays of writes, in a group's transaction
	holding             // for one write, in a caller's transaction, which stays open
	forms               // their number
)

// commitDurably raises synchronous_commit for one transaction. That holds behind
// PgBouncer, and after the server's setting has changed. It also lets through the
// warning that noteCancelledReplication needs.
const commitDurably = `((current_setting('synchronous_commit') IN ('on', 'remote_apply')
		OR set_config('synchronous_commit', 'on', true) IS NOT NULL)
	AND (current_setting('client_min_messages') <> 'error' OR set_config('client_min_messages', 'warning', true) IS NOT NULL))`

// A transaction that outlives a statement holds its key's advisory lock
// exclusively. Other writes take it shared, and skip their row if they cannot, so none waits
// for such a transaction. The timeout is for row locks that were taken without the advisory lock.
const (
	soleLock   = `pg_try_advisory_xact_lock(w.lock)`
	sharedLock = `pg_try_advisory_xact_lock_shared(w.lock)`
	impatient  = `set_config('lock_timeout', '100ms', true) IS NOT NULL`
)

// guards are the conditions that take a write's lock and make its commit durable. For several
// writes the settings are in a subquery, which runs once and not for each row.
var guards = [forms]string{
	single:  sharedLock + " AND " + impatient + " AND " + commitDurably,
	several: sharedLock + " AND (SELECT " + impatient + " AND " + commitDurably + ")",
	holding: soleLock + " AND " + commitDurably,
}

const (
	// fits is driver.Swap.Fits, and the times in amendSQL are those of driver.Swap.Stamp.
	fits = `r.key = w.key AND r.scope = w.scope AND r.revision = w.replaced
		AND (r.expires_at IS NULL OR NOT w.while_live OR r.expires_at > {now})`
	ifFits   = ` FROM {writes} WHERE ` + fits + ` AND {guard} RETURNING r.revision, {now}`
	amendSQL = `UPDATE {records} r SET revision = w.revision, updated_at = coalesce(w.updated_at, {now}),
		lease_until = coalesce(w.updated_at, {now}) + w.lease_for, expires_at = coalesce(w.updated_at, {now}) + w.expires_after,
		state = w.state, no_result = w.no_result, reference = w.reference,
		checkpoint = w.checkpoint, result_type = w.result_type, result = w.result`
)

// writeSQL has the placeholder {writes} for the relation w, and {guard} for one
// of the guards. Each statement returns the revisions that it has applied.
var writeSQL = [actions]string{
	insert: `INSERT INTO {records} (revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns,
			attempt, state, no_result, scope, key, operation, fingerprint, fence, request_id, reference, checkpoint)
		SELECT w.revision, {now}, {now}, {now} + w.lease_for, {now} + w.expires_after,
			w.lease_ns, w.retention_ns, 1, 1, false,
			w.scope, w.key, w.operation, w.fingerprint, w.fence, w.request_id, w.reference, w.checkpoint
		FROM {writes} WHERE {guard}
		ON CONFLICT DO NOTHING RETURNING revision, updated_at`,
	adopt: `INSERT INTO {records} (revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns,
			attempt, state, no_result, scope, key, operation, fingerprint, fence, request_id, later_request_ids,
			reference, checkpoint, result_type, result)
		SELECT w.revision, w.created_at, w.updated_at, w.updated_at + w.lease_for, w.updated_at + w.expires_after, w.lease_ns, w.retention_ns,
			w.attempt, w.state, w.no_result, w.scope, w.key, w.operation, w.fingerprint, w.fence, w.request_id, w.later_request_ids::bytea[],
			w.reference, w.checkpoint, w.result_type, w.result
		FROM {writes} WHERE {guard}
		ON CONFLICT DO NOTHING RETURNING revision, {now}`,
	replace: amendSQL + `, created_at = coalesce(w.created_at, {now}), lease_ns = w.lease_ns, retention_ns = w.retention_ns,
			attempt = w.attempt, operation = w.operation, fingerprint = w.fingerprint, fence = w.fence,
			request_id = w.request_id, later_request_ids = w.later_request_ids::bytea[]` + ifFits,
	amend:  amendSQL + ifFits,
	remove: `DELETE FROM {records} r USING {writes} WHERE ` + fits + ` AND {guard} RETURNING w.revision, {now}`,
}

// parameters has the SQL for a column's value. In the select list, unnest streams its
// rows, where in FROM it would first copy each array into a table.
var parameters = [forms]string{single: "$%d::%s", several: "unnest($%d::%s[])", holding: "$%d::%s"}

// statements has each action in each form. Their first argument is the clock, and the
// others are their columns.
type statements [actions][forms]struct {
	sql     string
	columns []column
}

func newStatements(names *strings.Replacer) *statements {
	var all statements
	for action, sql := range writeSQL {
		for form, guard := range guards {
			st, sql := &all[action][form], strings.Replace(sql, "{guard}", guard, 1)
			words := strings.FieldsFunc(sql, func(r rune) bool { return strings.ContainsRune(" \t\n(),:", r) })
			var values []string
			for _, c := range columns {
				if slices.Contains(words, "w."+c.name) {
					st.columns = append(st.columns, c)
					values = append(values, fmt.Sprintf(parameters[form]+" AS %s", 1+len(st.columns), c.sqlType, c.name))
				}
			}
			st.sql = names.Replace(strings.Replace(sql, "{writes}", "(SELECT "+strings.Join(values, ", ")+") w", 1))
		}
	}
	return &all
}

// A column is a value that a statement takes from each write, as w.name.
type column struct {
	name, sqlType string
	values        func(writes []write, asArray bool) any
}

func columnOf[T any](name, sqlType string, get func(write) T) column {
	return column{name, sqlType, func(writes []write, asArray bool) any {
		if !asArray {
			return get(writes[0])
		}
		values := make(pgtype.FlatArray[T], len(writes)) // which pgx encodes without reflection
		for i, w := range writes {
			values[i] = get(w)
		}
		return values
	}}
}

var columns = []column{
	columnOf("revision", "bigint", func(w write) int64 { return w.New.Revision }),
	columnOf("lock", "bigint", func(w write) int64 { return w.lock }),
	columnOf("replaced", "bigint", func(w write) int64 { return w.Old.Revision }),
	columnOf("while_live", "boolean", write.WhileLive),
	columnOf("created_at", "timestamptz", func(w write) pgtype.Timestamptz { return pgtype.Timestamptz{Time: w.New.CreatedAt, Valid: !w.Fresh} }),
	columnOf("updated_at", "timestamptz", func(w write) pgtype.Timestamptz { return pgtype.Timestamptz{Time: w.New.UpdatedAt, Valid: !w.Restamp} }),
	columnOf("lease_for", "interval", func(w write) pgtype.Interval { return w.intervalTo(w.New.LeaseUntil) }),
	columnOf("expires_after", "interval", func(w write) pgtype.Interval { return w.intervalTo(w.New.ExpiresAt) }),
	columnOf("lease_ns", "bigint", func(w write) int64 { return int64(w.New.Lease) }),
	columnOf("retention_ns", "bigint", func(w write) int64 { return int64(w.New.Retention) }),
	columnOf("attempt", "integer", func(w write) int32 { return int32(w.New.Attempt) }),
	columnOf("state", "smallint", func(w write) int16 { return int16(w.New.State) }),
	columnOf("no_result", "boolean", func(w write) bool { return w.New.NoResult }),
	columnOf("scope", "bytea", func(w write) []byte { return []byte(w.New.Scope) }),
	columnOf("key", "bytea", func(w write) []byte { return []byte(w.New.Key) }),
	columnOf("operation", "bytea", func(w write) []byte { return orNull(w.New.Operation) }),
	columnOf("fingerprint", "bytea", func(w write) []byte { return w.New.Fingerprint[:] }),
	columnOf("fence", "bytea", func(w write) []byte { return w.New.Fence[:] }),
	columnOf("request_id", "bytea", func(w write) []byte { return orNull(w.New.OriginalRequestID()) }),
	columnOf("later_request_ids", "text", laterRequestIDs),
	columnOf("reference", "bytea", func(w write) []byte { return orNull(w.New.Reference) }),
	columnOf("checkpoint", "bytea", func(w write) []byte { return orNull(w.New.PackCheckpoint()) }),
	columnOf("result_type", "bytea", func(w write) []byte { return orNull(w.New.Result.Type) }),
	columnOf("result", "bytea", func(w write) []byte { return orNull(w.New.Result.Body) }),
}

// intervalTo returns the time from the write to deadline, or NULL for the zero time.
func (w write) intervalTo(deadline time.Time) pgtype.Interval {
	if deadline.IsZero() {
		return pgtype.Interval{}
	}
	return pgtype.Interval{Microseconds: w.Until(deadline).Microseconds(), Valid: true}
}

func orNull[T string | []byte](value T) []byte {
	if len(value) == 0 {
		return nil
	}
	return []byte(value)
}

// laterRequestIDs returns an array's text, because unnest would flatten an array of arrays.
func laterRequestIDs(w write) pgtype.Text {
	if len(w.New.RequestIDs) < 2 {
		return pgtype.Text{}
	}
	var elements []string
	for _, id := range w.New.RequestIDs[1:] {
		elements = append(elements, `\\x`+hex.EncodeToString([]byte(id)))
	}
	return pgtype.Text{String: "{" + strings.Join(elements, ",") + "}", Valid: true}
}
