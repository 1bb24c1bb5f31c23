package pgstore

import (
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// A field is a value that a statement takes from each write, as w.name.
type field struct {
	name, sqlType string
	one           func(*write) any
	each          func([]*write) any
}

func fieldOf[T any](name, sqlType string, get func(*write) T) field {
	return field{name, sqlType, func(w *write) any { return get(w) }, func(writes []*write) any {
		values := make([]T, len(writes))
		for i, w := range writes {
			values[i] = get(w)
		}
		return values
	}}
}

// bytesField is NULL where get is empty.
func bytesField[T string | []byte](name string, get func(*write) T) field {
	return fieldOf(name, "bytea", func(w *write) []byte {
		if value := get(w); len(value) > 0 {
			return []byte(value)
		}
		return nil
	})
}

var fields = []field{
	fieldOf("revision", "bigint", func(w *write) int64 { return w.next.revision }),
	fieldOf("lock", "bigint", func(w *write) int64 { return w.lock }),
	fieldOf("replaced", "bigint", func(w *write) int64 { return w.from }),
	fieldOf("while_live", "boolean", func(w *write) bool { return w.whileLive }),
	fieldOf("created_at", "timestamptz", func(w *write) pgtype.Timestamptz {
		return pgtype.Timestamptz{Time: w.next.CreatedAt, Valid: !w.fresh}
	}),
	fieldOf("updated_at", "timestamptz", func(w *write) pgtype.Timestamptz {
		return pgtype.Timestamptz{Time: w.next.UpdatedAt, Valid: !w.restamp}
	}),
	fieldOf("lease_for", "interval", func(w *write) pgtype.Interval { return w.after(w.next.LeaseUntil) }),
	fieldOf("expires_after", "interval", func(w *write) pgtype.Interval { return w.after(w.next.ExpiresAt) }),
	fieldOf("lease_ns", "bigint", func(w *write) int64 { return int64(w.next.Lease) }),
	fieldOf("retention_ns", "bigint", func(w *write) int64 { return int64(w.next.Retention) }),
	fieldOf("attempt", "integer", func(w *write) int32 { return int32(w.next.Attempt) }),
	fieldOf("state", "smallint", func(w *write) int16 { return int16(w.next.State) }),
	fieldOf("no_result", "boolean", func(w *write) bool { return w.next.NoResult }),
	bytesField("scope", func(w *write) string { return w.next.Scope }),
	bytesField("key", func(w *write) string { return w.next.Key }),
	bytesField("operation", func(w *write) string { return w.next.Operation }),
	bytesField("fingerprint", func(w *write) []byte { return w.next.Fingerprint[:] }),
	bytesField("fence", func(w *write) []byte { return w.next.Fence[:] }),
	bytesField("request_id", func(w *write) string {
		if len(w.next.RequestIDs) == 0 {
			return ""
		}
		return w.next.RequestIDs[0]
	}),
	fieldOf("later_request_ids", "text", laterRequestIDs),
	bytesField("reference", func(w *write) string { return w.next.Reference }),
	bytesField("checkpoint", func(w *write) []byte { return w.next.Checkpoint }),
	bytesField("result_type", func(w *write) string { return w.next.Result.Type }),
	bytesField("result", func(w *write) []byte { return w.next.Result.Body }),
}

// laterRequestIDs returns an array's text, because unnest would flatten an array of arrays.
func laterRequestIDs(w *write) pgtype.Text {
	if len(w.next.RequestIDs) < 2 {
		return pgtype.Text{}
	}
	var elements []string
	for _, id := range w.next.RequestIDs[1:] {
		elements = append(elements, `\\x`+hex.EncodeToString([]byte(id)))
	}
	return pgtype.Text{String: "{" + strings.Join(elements, ",") + "}", Valid: true}
}

// commitDurably raises synchronous_commit for one transaction. That holds behind
// PgBouncer, and after the server's setting has changed.
const commitDurably = `(current_setting('synchronous_commit') IN ('on', 'remote_apply')
	OR set_config('synchronous_commit', 'on', true) IS NOT NULL)`

// A transaction that outlives a statement holds its key's advisory lock
// exclusively. Other writes take it shared, and miss if they cannot, so none waits
// for such a transaction. The timeout is for row locks that were taken without it.
const (
	sharedLock = `pg_try_advisory_xact_lock_shared(w.lock) AND set_config('lock_timeout', '100ms', true) IS NOT NULL`
	soleLock   = `pg_try_advisory_xact_lock(w.lock)`
)

const (
	unchanged = `r.key = w.key AND r.scope = w.scope AND r.revision = w.replaced
		AND (r.expires_at IS NULL OR NOT w.while_live OR r.expires_at > {now})`
	ifUnchanged = ` FROM {writes} WHERE ` + unchanged + ` AND {guard} RETURNING r.revision, r.updated_at`
	amendSQL    = `UPDATE {records} r SET revision = w.revision, updated_at = coalesce(w.updated_at, {now}),
		lease_until = coalesce(w.updated_at, {now}) + w.lease_for, expires_at = coalesce(w.updated_at, {now}) + w.expires_after,
		state = w.state, no_result = w.no_result, reference = w.reference,
		checkpoint = w.checkpoint, result_type = w.result_type, result = w.result`
)

// writeSQL has the placeholder {writes} for the relation w, and {guard} for what
// makes a write safe. Each statement returns the revisions that it has applied.
var writeSQL = [actions]string{
	insert: `INSERT INTO {records} (revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns,
			attempt, state, no_result, scope, key, operation, fingerprint, fence, request_id, reference)
		SELECT w.revision, {now}, {now}, {now} + w.lease_for, {now} + w.expires_after,
			w.lease_ns, w.retention_ns, w.attempt, w.state, false,
			w.scope, w.key, w.operation, w.fingerprint, w.fence, w.request_id, w.reference
		FROM {writes} WHERE {guard}
		ON CONFLICT DO NOTHING RETURNING revision, updated_at`,
	replace: amendSQL + `, created_at = coalesce(w.created_at, {now}), lease_ns = w.lease_ns, retention_ns = w.retention_ns,
			attempt = w.attempt, operation = w.operation, fingerprint = w.fingerprint, fence = w.fence,
			request_id = w.request_id, later_request_ids = w.later_request_ids::bytea[]` + ifUnchanged,
	amend:  amendSQL + ifUnchanged,
	remove: `DELETE FROM {records} r USING {writes} WHERE ` + unchanged + ` AND {guard} RETURNING w.revision, {now}`,
}

// A statement applies writes of one action.
type statement struct {
	fields []field
	// The SQL for one write, for many, and for one in a longer transaction.
	one, many, inTx string
}

func newStatement(names *strings.Replacer, sql string) statement {
	var st statement
	var columns, scalars, arrays []string
	used := strings.FieldsFunc(sql+" "+soleLock, func(r rune) bool { return strings.ContainsRune(" \t\n(),:", r) })
	for _, f := range fields {
		if slices.Contains(used, "w."+f.name) {
			st.fields = append(st.fields, f)
			parameter := fmt.Sprintf("$%d::%s", 1+len(st.fields), f.sqlType)
			columns, scalars, arrays = append(columns, f.name), append(scalars, parameter), append(arrays, parameter+"[]")
		}
	}
	expand := func(relation string, parameters []string, lock string) string {
		writes := fmt.Sprintf(relation+" w(%s)", strings.Join(parameters, ", "), strings.Join(columns, ", "))
		return names.Replace(strings.NewReplacer("{writes}", writes, "{guard}", lock+" AND "+commitDurably).Replace(sql))
	}
	st.one = expand("(SELECT %s)", scalars, sharedLock)
	st.many = expand("unnest(%s)", arrays, sharedLock)
	st.inTx = expand("(SELECT %s)", scalars, soleLock)
	return st
}

// arguments are for the SQL of one write or of many, as the number of writes says.
func (st *statement) arguments(now pgtype.Timestamptz, writes ...*write) []any {
	args := append(make([]any, 0, 1+len(st.fields)), now)
	for _, f := range st.fields {
		if len(writes) == 1 {
			args = append(args, f.one(writes[0]))
		} else {
			args = append(args, f.each(writes))
		}
	}
	return args
}

// writeIn applies w in a transaction that from then on holds the key.
func (s *Store) writeIn(ctx context.Context, tx pgx.Tx, w *write) error {
	st := &s.statements[w.action]
	rows, _ := tx.Query(ctx, st.inTx, st.arguments(s.clock(), w)...) // rows has the error
	return stampApplied(rows, w)
}

func stampApplied(rows pgx.Rows, writes ...*write) error {
	var revision int64
	var now pgtype.Timestamptz
	_, err := pgx.ForEachRow(rows, []any{&revision, &now}, func() error {
		for _, w := range writes {
			if w.next.revision == revision {
				w.stamp(timeOf(now))
			}
		}
		return nil
	})
	return err
}
