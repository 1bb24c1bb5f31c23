package pgstore

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// commitDurably raises synchronous_commit for one transaction. That holds behind
// PgBouncer, and after the server's setting has changed. It also lets through the
// warning that noteCancelledReplication needs.
const commitDurably = `((current_setting('synchronous_commit') IN ('on', 'remote_apply')
		OR set_config('synchronous_commit', 'on', true) IS NOT NULL)
	AND (current_setting('client_min_messages') <> 'error' OR set_config('client_min_messages', 'warning', true) IS NOT NULL))`

// A transaction that outlives a statement holds its key's advisory lock
// exclusively. Other writes take it shared, and miss if they cannot, so none waits
// for such a transaction. The timeout is for row locks that were taken without it.
const (
	soleLock   = `pg_try_advisory_xact_lock(w.lock)`
	sharedLock = `pg_try_advisory_xact_lock_shared(w.lock)`
	impatient  = `set_config('lock_timeout', '100ms', true) IS NOT NULL`
)

// A form is the way in which a statement is sent.
type form uint8

const (
	single  form = iota // for one write, in a group's transaction
	several             // for arrays of writes, in a group's transaction
	holding             // for one write, in a transaction that goes on
)

// guards make a write safe. A subquery runs once, and not for each row.
var guards = [...]string{
	single:  sharedLock + " AND " + impatient + " AND " + commitDurably,
	several: sharedLock + " AND (SELECT " + impatient + " AND " + commitDurably + ")",
	holding: soleLock + " AND " + commitDurably,
}

const (
	unchanged = `r.key = w.key AND r.scope = w.scope AND r.revision = w.replaced
		AND (r.expires_at IS NULL OR NOT w.while_live OR r.expires_at > {now})`
	ifUnchanged = ` FROM {writes} WHERE ` + unchanged + ` AND {guard} RETURNING r.revision, r.updated_at`
	amendSQL    = `UPDATE {records} r SET revision = w.revision, updated_at = coalesce(w.updated_at, {now}),
		lease_until = coalesce(w.updated_at, {now}) + w.lease_for, expires_at = coalesce(w.updated_at, {now}) + w.expires_after,
		state = w.state, no_result = w.no_result, reference = w.reference,
		checkpoint = w.checkpoint, result_type = w.result_type, result = w.result`
)

// writeSQL has the placeholder {writes} for the relation w, and {guard} for one
// of the guards. Each statement returns the revisions that it has applied.
var writeSQL = [actions]string{
	insert: `INSERT INTO {records} (revision, created_at, updated_at, lease_until, expires_at, lease_ns, retention_ns,
			attempt, state, no_result, scope, key, operation, fingerprint, fence, request_id, reference)
		SELECT w.revision, {now}, {now}, {now} + w.lease_for, {now} + w.expires_after,
			w.lease_ns, w.retention_ns, 1, 1, false,
			w.scope, w.key, w.operation, w.fingerprint, w.fence, w.request_id, w.reference
		FROM {writes} WHERE {guard}
		ON CONFLICT DO NOTHING RETURNING revision, updated_at`,
	replace: amendSQL + `, created_at = coalesce(w.created_at, {now}), lease_ns = w.lease_ns, retention_ns = w.retention_ns,
			attempt = w.attempt, operation = w.operation, fingerprint = w.fingerprint, fence = w.fence,
			request_id = w.request_id, later_request_ids = w.later_request_ids::bytea[]` + ifUnchanged,
	amend:  amendSQL + ifUnchanged,
	remove: `DELETE FROM {records} r USING {writes} WHERE ` + unchanged + ` AND {guard} RETURNING w.revision, {now}`,
}

// A shape tells apart the writes that need different SQL. Most writes lack most
// fields, and the planner folds away what depends on a constant, so a statement
// without them is much cheaper to send and to start.
type shape struct {
	action action
	form   form
	unset  uint32 // a bit for each of fields that no write has
}

// A statement applies the writes of one shape.
type statement struct {
	sql        string
	parameters []*field
}

func newStatement(names *strings.Replacer, sh shape) *statement {
	sql := strings.NewReplacer("{guard}", guards[sh.form], "{now}", "coalesce(w.clock, statement_timestamp())").Replace(writeSQL[sh.action])
	words := strings.FieldsFunc(sql, func(r rune) bool { return strings.ContainsRune(" \t\n(),:", r) })

	st := new(statement)
	var columns, arrays, arrayNames []string
	for i := range fields {
		f := &fields[i]
		if !slices.Contains(words, "w."+f.name) {
			continue
		}
		value := f.unset
		if sh.unset&(1<<i) == 0 {
			st.parameters = append(st.parameters, f)
			value = fmt.Sprint("$", len(st.parameters))
			if sh.form == several {
				arrays, arrayNames = append(arrays, value+"::"+f.sqlType+"[]"), append(arrayNames, f.name)
				value = "a." + f.name
			}
		}
		columns = append(columns, value+"::"+f.sqlType+" AS "+f.name)
	}
	writes := "SELECT " + strings.Join(columns, ", ")
	if sh.form == several {
		writes += " FROM unnest(" + strings.Join(arrays, ", ") + ") a(" + strings.Join(arrayNames, ", ") + ")"
	}
	st.sql = names.Replace(strings.Replace(sql, "{writes}", "("+writes+") w", 1))
	return st
}

// writeStep returns the statement for writes of one action.
func (s *Store) writeStep(form form, writes ...*write) step {
	clock := s.clock()
	for _, w := range writes {
		w.clock = clock
	}
	sh := shape{action: writes[0].action, form: form}
	for i := range fields {
		if isSet := fields[i].isSet; isSet != nil && !slices.ContainsFunc(writes, isSet) {
			sh.unset |= 1 << i
		}
	}
	cached, ok := s.statements.Load(sh)
	if !ok {
		cached, _ = s.statements.LoadOrStore(sh, newStatement(s.names, sh))
	}
	st := cached.(*statement)

	args := make([]any, len(st.parameters))
	for i, f := range st.parameters {
		if form == several {
			args[i] = f.each(writes)
		} else {
			args[i] = f.one(writes[0])
		}
	}
	return step{st.sql, args, func(rows pgx.Rows) error { return stampApplied(rows, writes) }}
}

// writeIn applies w in a transaction that from then on holds the key.
func (s *Store) writeIn(ctx context.Context, tx pgx.Tx, w *write) error {
	return s.writeStep(holding, w).runIn(ctx, tx)
}

func stampApplied(rows pgx.Rows, writes []*write) error {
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
