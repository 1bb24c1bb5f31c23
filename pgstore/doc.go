// Package pgstore is the idem.Store on PostgreSQL, for services whose replicas
// can receive each other's retries. docs/deployment.md tells which server
// settings keep the promise through a failover.
//
// The store is a backend for package driver, which applies the rules and groups concurrent
// calls into one statement and one commit. All times in a record are the database's.
//
// A record can be committed together with the caller's own writes: by [Store.DoTx] and
// [Store.UpdateTx] with pgx, and by [Store.DoSQLTx] and [Store.UpdateSQLTx] with database/sql.
//
// A result is replayed only once the synchronous standby, if there is one, has it.
// A claim whose connection is lost during the commit gets idem.ErrUnavailable,
// so its effect does not run, and is undone once the database is back. An outcome
// is repeated until it is confirmed or its lease has ended.
package pgstore
