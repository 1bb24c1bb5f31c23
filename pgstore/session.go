package pgstore

import (
	"context"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/idemkv/idemkv/idem"
)

// The store's statements must mean the same whatever an operator has set for the
// server, the database or the role. Values therefore travel in binary, and other
// settings are overridden for one transaction, which also holds behind PgBouncer.

// binaryMode returns the query mode nearest to a connection's own in which values
// are binary. As text they would depend on bytea_output, DateStyle and others.
func binaryMode(config *pgx.ConnConfig) pgx.QueryExecMode {
	switch {
	case config.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement && config.StatementCacheCapacity > 0:
		return pgx.QueryExecModeCacheStatement
	case config.DescriptionCacheCapacity > 0:
		return pgx.QueryExecModeCacheDescribe
	}
	return pgx.QueryExecModeDescribeExec
}

// lz4SQL asks whether the server has LZ4, and nobody has chosen its compression.
// The built-in default, pglz, costs more than all the rest of a large write.
const lz4SQL = `EXISTS (SELECT FROM pg_settings
	WHERE name = 'default_toast_compression' AND source = 'default' AND 'lz4' = ANY (enumvals))`

var (
	withLZ4 = command(`SELECT set_config('default_toast_compression', 'lz4', true)`)
	// Each write checks its row's revision, so a higher isolation level would only make unrelated keys collide.
	// The setting ends with the transaction, and unlike SET LOCAL logs no warning.
	readCommitted = command(`SET transaction_isolation = 'read committed'`)
	// The store bounds its statements itself. A timeout that was chosen for the
	// service's queries could keep a sweep or a search from ever finishing.
	withoutTimeouts = command(`SELECT set_config('statement_timeout', '0', true), set_config('lock_timeout', '0', true),
		set_config('idle_in_transaction_session_timeout', '0', true)`)
)

// adaptToSession finds the overrides that the store's connections need.
func (db *database) adaptToSession(ctx context.Context) error {
	var isolated, timed bool
	var encoding string
	err := db.query(ctx, step{
		sql: `SELECT current_setting('default_transaction_isolation') <> 'read committed',
			current_setting('statement_timeout') <> '0' OR current_setting('lock_timeout') <> '0',
			current_setting('client_encoding'), ` + lz4SQL,
		scan: into(&isolated, &timed, &encoding, &db.prefersLZ4),
	})
	if err != nil {
		return err
	}
	isASCII := utf8.RuneCountInString(db.opts.Schema) == len(db.opts.Schema)
	if !isASCII && !slices.Contains([]string{"UTF8", "SQL_ASCII"}, encoding) {
		// The server would decode the name differently, so this replica would open a different store.
		return fmt.Errorf("%w: a Schema that is not ASCII needs client_encoding=UTF8, and the connection has %s", idem.ErrInvalid, encoding)
	}
	if isolated {
		db.overrides = append(db.overrides, readCommitted)
	}
	if timed {
		db.overrides = append(db.overrides, withoutTimeouts)
	}
	return nil
}
