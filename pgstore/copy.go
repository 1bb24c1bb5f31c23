package pgstore

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

// This file lets idem.Copy read and write the store. What only a copy needs, an index of changes in
// the source and a table of bookmarks in the destination, is made by the first one. So neither
// is in the schema's versions, and a service that never moves does not pay for them.

const (
	// changedAt orders the settled records by their last write. An erasure leaves no time, so those records come last.
	changedAt    = `(CASE WHEN no_result THEN 'infinity'::timestamptz ELSE updated_at END)`
	changesIndex = "idemkv_records_changed"
	// The index is invalid if its building was interrupted, and NULL here if it is missing.
	changesIndexSQL = `SELECT (SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass($1::text))`

	// Only the time of its start tells a server from its clone.
	serverSQL = `SELECT {now}, encode(timestamptz_send(pg_postmaster_start_time()), 'hex'), 'postgres ' || `

	// A transaction holds this lock from its first write of a record to its end.
	writersSQL = `SELECT coalesce(array_agg(virtualtransaction), '{}') FROM pg_locks
		WHERE relation = $1::text::regclass AND mode = 'RowExclusiveLock'
			AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
			AND ($2::text[] IS NULL OR virtualtransaction = ANY ($2::text[]))`
	// stampLead is far more than the time from a statement's timestamp to its request for that lock.
	stampLead = time.Second
	// writersPoll is how often awaitWriters looks whether those transactions have ended.
	writersPoll = 10 * time.Millisecond

	changedPage = 4096
)

// Watermark waits for the transactions that are writing records, such as a caller's after UpdateTx.
func (db *database) Watermark(ctx context.Context, track bool) (mark driver.Watermark, err error) {
	if track {
		if err := db.indexChanges(ctx); err != nil {
			return mark, err
		}
	}
	var now pgtype.Timestamptz
	describe := step{db.names.Replace(serverSQL) + db.placeSQL, []any{db.clock()}, into(&now, &mark.Server, &mark.Store)}
	if err := db.query(ctx, describe); err != nil {
		return mark, err
	}
	mark.Durable = timeOf(now).Add(-stampLead)
	if err := db.awaitWriters(ctx); err != nil {
		return mark, err
	}
	err = db.query(ctx, describe)
	mark.Now = timeOf(now)
	return mark, err
}

// awaitWriters returns once the transactions that are now writing records have ended.
func (db *database) awaitWriters(ctx context.Context) error {
	for writers := []string(nil); ; {
		err := db.query(ctx, step{writersSQL, []any{db.names.Replace("{records}"), writers}, into(&writers)})
		if err != nil || len(writers) == 0 {
			return err
		}
		if !ctxwait.Sleep(ctx, writersPoll) {
			return ctx.Err()
		}
	}
}

// hasChangesIndex is not Valid if there is no such index, and false if that is unusable.
func (db *database) hasChangesIndex(ctx context.Context) (usable pgtype.Bool, err error) {
	err = db.query(ctx, step{changesIndexSQL, []any{db.names.Replace("{schema}." + changesIndex)}, into(&usable)})
	return usable, err
}

// indexChanges builds the index without holding up writes. That cannot be done in a transaction.
func (db *database) indexChanges(ctx context.Context) error {
	usable, err := db.hasChangesIndex(ctx)
	if err != nil || usable.Bool {
		return err
	}
	for _, sql := range []string{
		"DROP INDEX CONCURRENTLY IF EXISTS {schema}." + changesIndex,
		"CREATE INDEX CONCURRENTLY " + changesIndex + " ON {records} (" + changedAt + ", key, scope) WHERE lease_until IS NULL",
	} {
		if _, err := db.link.Load().searches.Exec(ctx, db.names.Replace(sql)); err != nil {
			return fmt.Errorf("%w; a live copy builds the index %s, which takes the table's owner and no statement_timeout", unavailable(ctx, err), changesIndex)
		}
	}
	return nil
}

// A changeCursor is the last row of a page of Changed.
type changeCursor struct {
	// ByTime says that the pages follow the index of changes, and not the primary key.
	ByTime     bool
	At         pgtype.Timestamptz
	Key, Scope []byte
}

const (
	changedByKeySQL = `SELECT key, scope, $1::timestamptz FROM {records} WHERE (key, scope) > ($2::bytea, $3::bytea)
		AND lease_until IS NULL AND ` + changedAt + ` >= $1::timestamptz ORDER BY key, scope LIMIT $4::bigint`
	changedByTimeSQL = `SELECT key, scope, ` + changedAt + ` FROM {records} WHERE (` + changedAt + `, key, scope) > ($1::timestamptz, $2::bytea, $3::bytea)
		AND lease_until IS NULL ORDER BY 3, key, scope LIMIT $4::bigint`
)

// Changed reads the whole table if no live copy has built the index.
func (db *database) Changed(ctx context.Context, since time.Time, after string) (keys []driver.ID, next string, err error) {
	cursor := changeCursor{At: pgtype.Timestamptz{Time: since, Valid: true}, Key: []byte{}, Scope: []byte{}}
	if after == "" {
		usable, err := db.hasChangesIndex(ctx)
		if cursor.ByTime = usable.Bool; err != nil {
			return nil, "", err
		}
	} else if json.Unmarshal([]byte(after), &cursor) != nil {
		return nil, "", idem.ErrForeignSpan
	}
	sql := changedByKeySQL
	if cursor.ByTime {
		sql = changedByTimeSQL
	}
	last := cursor
	err = db.searchWith(ctx, byIndex, step{db.names.Replace(sql), []any{cursor.At, cursor.Key, cursor.Scope, changedPage}, func(rows pgx.Rows) error {
		keys = nil // of a try whose connection went silent
		_, err := pgx.ForEachRow(rows, []any{&last.Key, &last.Scope, &last.At}, func() error {
			keys = append(keys, driver.ID{Scope: string(last.Scope), Key: string(last.Key)})
			return nil
		})
		return err
	}})
	if err != nil || len(keys) < changedPage {
		return keys, "", err
	}
	text, err := json.Marshal(last)
	return keys, string(text), err
}

const (
	bookmarksTable     = "{schema}.idemkv_copies"
	createBookmarksSQL = "CREATE TABLE IF NOT EXISTS " + bookmarksTable + " (source text PRIMARY KEY, bookmark text NOT NULL)"
	// A role's name comes quoted.
	readersSQL = `SELECT string_agg(DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, ', ')
		FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = $1::text::regclass AND privilege_type = 'SELECT'`
	bookmarkSQL    = "SELECT coalesce((SELECT bookmark FROM " + bookmarksTable + " WHERE source = $1::text), '')"
	setBookmarkSQL = "INSERT INTO " + bookmarksTable + " SELECT $1::text, $2::text WHERE " + commitDurably +
		" ON CONFLICT (source) DO UPDATE SET bookmark = excluded.bookmark"
	// To Horizon, the time before a copy is one with a retention of zero.
	forgetSQL = `INSERT INTO {schema}.idemkv_retentions AS r VALUES (0, {now})
		ON CONFLICT (retention_ns) DO UPDATE SET used_until = greatest(r.used_until, excluded.used_until)`
)

func (db *database) hasBookmarks(ctx context.Context) (exists bool, err error) {
	err = db.query(ctx, step{"SELECT to_regclass($1::text) IS NOT NULL", []any{db.names.Replace(bookmarksTable)}, into(&exists)})
	return exists, err
}

// createBookmarks lets all read the table who can read the records, since a service looks into it when it opens.
func (db *database) createBookmarks(ctx context.Context) error {
	var readers string
	if err := db.query(ctx, step{readersSQL, []any{db.names.Replace("{records}")}, into(&readers)}); err != nil {
		return err
	}
	return db.transact(ctx, command(db.names.Replace(createBookmarksSQL)), command(db.names.Replace("GRANT SELECT ON "+bookmarksTable+" TO ")+readers))
}

func (db *database) Bookmark(ctx context.Context, source string) (text string, err error) {
	exists, err := db.hasBookmarks(ctx)
	if err == nil && exists {
		err = db.query(ctx, step{db.names.Replace(bookmarkSQL), []any{source}, into(&text)})
	}
	return text, err
}

func (db *database) SetBookmark(ctx context.Context, source, text string) error {
	exists, err := db.hasBookmarks(ctx)
	if err != nil {
		return err
	}
	if !exists { // even IF NOT EXISTS needs the right to create one
		if err := db.createBookmarks(ctx); err != nil {
			return fmt.Errorf("%w; the first copy to a store makes the table idemkv_copies, which takes the right to create one", err)
		}
	}
	return db.transact(ctx, command(db.names.Replace(setBookmarkSQL), source, text), command(db.names.Replace(forgetSQL), db.clock()))
}
