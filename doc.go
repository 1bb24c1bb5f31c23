// Package idemkv makes an operation take effect once, however often it is retried.
//
// [Open] returns an embedded store, and [Do] runs a function under a key:
//
//	res, replayed, err := idemkv.Do(ctx, store, idemkv.Request{
//		Scope: merchant, Key: key, Operation: "charge", Fingerprint: idemkv.FingerprintOf(body),
//	}, charge)
//
// # The promise
//
//   - A claim is on disk before the effect starts, and a result is on disk before it is replayed.
//   - Of any number of simultaneous claims on one key, one wins. The others see its record.
//   - When nobody knows whether the effect happened, the store says so with
//     [ErrIndeterminate]. It never guesses by running it again; [Reconcile] settles such records.
//   - A store that cannot read or write answers with [ErrUnavailable], never with
//     "new key". It does not exit or hang the process.
//
// # Caveats
//
// An embedded store protects one process. Replicas that can receive each other's
// retries need package pgstore. A key is free again after its retention, 24 hours
// by default, and a retry that comes later runs again.
//
// # Layers
//
// Services call [Do], [DoValue] and [Reconcile], or use package idemhttp. Frontends
// are written against the three methods of [Store]. [Rules], [Stored], [Fence] and
// [Meter] are for those who implement a Store.
package idemkv
