// Package idem is the contract between those who use an idempotency store and those
// who implement one. It needs only the standard library.
//
// Services call [Do], [DoValue] and [Reconcile] on a store from package idemkv, pgstore,
// mongostore or memstore, and [Copy] moves records from one to another. Frontends such as
// idemhttp and idemgrpc are written against the three methods of [Store]. [Rules], [Stored]
// and [Judge] are for stores, most of which get them through package driver.
//
// # The promise
//
//   - A claim is durable before the effect starts, and a result before it is replayed.
//   - Of any number of simultaneous claims on one key, one wins. The others see its record.
//   - When nobody knows whether the effect happened, the store says so with
//     [ErrIndeterminate]. It never guesses by running it again; [Reconcile] settles such records.
//   - A store that cannot read or write answers with [ErrUnavailable], never with "new key".
//
// A key is free again after its retention, 24 hours by default, and a retry that comes
// later runs again.
package idem
