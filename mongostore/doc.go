// Package mongostore is the idem.Store on MongoDB, for services that want automatic failover,
// or more records than one server holds. It takes a replica set or a sharded cluster.
// docs/mongodb.md is the manual.
//
// The store is a backend for package driver, which applies the rules and groups concurrent
// calls. A record is one document, and each write is conditional on that document alone, so
// there are no transactions. A write is acknowledged, and a result replayed, only once a
// majority of the set has it in its journal, whatever the client's own settings are.
package mongostore
