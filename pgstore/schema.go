package pgstore

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

//go:embed migrations/001.sql
var migration1 string

// migrations[i] takes the tables from version i to i+1. One that was released never changes.
var migrations = []string{migration1}

const (
	createSchema = "CREATE SCHEMA IF NOT EXISTS {schema};\n\n"
	// maxNameBytes is where PostgreSQL cuts a name short, which could make two stores one.
	maxNameBytes = 63
)

// Migrations returns the SQL that Open would run in an empty database, for those
// who run their own migrations and set Options.MustExist. Element i takes the
// tables to version i+1, and belongs in one transaction. An empty schema is DefaultSchema.
func Migrations(schema string) ([]string, error) {
	names, err := namesIn(schema)
	if err != nil {
		return nil, err
	}
	steps := make([]string, len(migrations))
	for i, sql := range migrations {
		steps[i] = names.Replace(sql)
	}
	steps[0] = names.Replace(createSchema) + steps[0]
	return steps, nil
}

// namesIn returns what expands the placeholders in this package's SQL. A statement
// that uses {now} takes database.clock as its first argument.
func namesIn(schema string) (*strings.Replacer, error) {
	if len(schema) > maxNameBytes || !utf8.ValidString(schema) || strings.ContainsRune(schema, 0) {
		return nil, fmt.Errorf("%w: Schema must be UTF-8 of at most %d bytes, without NUL", idem.ErrInvalid, maxNameBytes)
	}
	quoted := pgx.Identifier{cmp.Or(schema, DefaultSchema)}.Sanitize()
	return strings.NewReplacer(
		"{schema}", quoted,
		"{records}", quoted+".idemkv_records",
		"{now}", "coalesce($1::timestamptz, statement_timestamp())",
	), nil
}

// prepareDatabase checks that the database can keep the promise, and brings the
// tables up to date. If they are, it needs no right to create anything.
func (db *database) prepareDatabase(ctx context.Context) error {
	schema := cmp.Or(db.opts.Schema, DefaultSchema)
	// Read committed, so that a replica that waited for the lock sees the winner's tables.
	tx, err := db.link.Load().work.BeginTx(ctx, pgx.TxOptions{
		BeginQuery: "BEGIN ISOLATION LEVEL READ COMMITTED; " + withoutTimeouts.sql,
	})
	if err != nil {
		return unavailable(ctx, err)
	}
	defer (&transaction{db: db, conn: &pgxConn{tx: tx}}).Rollback(ctx)
	if _, err := tx.Exec(ctx, "SELECT pg_advisory_xact_lock($1)", db.lockOf(driver.ID{})); err != nil {
		return unavailable(ctx, err)
	}

	var fsync, standby, hasSchema, hasTables, unlogged bool
	err = tx.QueryRow(ctx, `
		SELECT current_setting('fsync')::boolean, pg_is_in_recovery(), count(*) > 0,
			count(*) FILTER (WHERE relname = 'idemkv_format') > 0,
			count(*) FILTER (WHERE relname = 'idemkv_records' AND relpersistence <> 'p') > 0
		FROM pg_namespace n LEFT JOIN pg_class ON relnamespace = n.oid WHERE nspname = $1`,
		schema).Scan(&fsync, &standby, &hasSchema, &hasTables, &unlogged)
	version := 0
	if err == nil && hasTables {
		err = tx.QueryRow(ctx, db.names.Replace("SELECT version FROM {schema}.idemkv_format")).Scan(&version)
	}
	switch {
	case err != nil:
		return unavailable(ctx, err)
	case !fsync && !db.opts.DurableWithoutFsync:
		return fmt.Errorf("%w: the server runs with fsync = off; if its storage is durable by other means, set Options.DurableWithoutFsync", ErrNotDurable)
	case unlogged:
		return fmt.Errorf("%w: the table idemkv_records is unlogged", ErrNotDurable)
	case standby:
		return fmt.Errorf("%w: the server is a standby; connect with target_session_attrs=read-write", idem.ErrUnavailable)
	case version > len(migrations):
		return fmt.Errorf("%w: schema %q has version %d, and this release knows up to %d", idem.ErrNewerFormat, schema, version, len(migrations))
	case version == len(migrations):
		return nil
	case db.opts.MustExist:
		return fmt.Errorf("%w: schema %q does not have the tables of version %d", idem.ErrNotStore, schema, len(migrations))
	}

	sql := strings.Join(migrations[version:], "\n") + "SELECT " + commitDurably
	if !hasSchema { // even IF NOT EXISTS needs the right to create one
		sql = createSchema + sql
	}
	if _, err := tx.Exec(ctx, db.names.Replace(sql)); err != nil {
		return unavailable(ctx, err)
	}
	if !hasTables && db.opts.Now != nil {
		if err := db.redateCreation(ctx, tx); err != nil {
			return unavailable(ctx, err)
		}
	}
	return unavailable(ctx, tx.Commit(ctx))
}

// redateCreation dates a new store by Options.Now. It avoids UPDATE, which a
// publication forbids because idemkv_format has no replica identity.
func (db *database) redateCreation(ctx context.Context, tx pgx.Tx) error {
	if _, err := tx.Exec(ctx, db.names.Replace("TRUNCATE {schema}.idemkv_format")); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, db.names.Replace("INSERT INTO {schema}.idemkv_format VALUES ($2, {now})"), db.clock(), len(migrations))
	return err
}
