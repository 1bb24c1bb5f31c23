// Package idemkv makes an operation take effect once, however often it is retried.
//
// [Open] returns an embedded store, and [Do] runs a function under a key:
//
//	res, replayed, err := idemkv.Do(ctx, store, idemkv.Request{
//		Scope: merchant, Key: key, Operation: "charge", Fingerprint: idemkv.FingerprintOf(body),
//	}, charge)
//
// The store protects one process. Replicas that can receive each other's retries need
// package pgstore or mongostore, and [Copy] moves the records there. A key is free
// again after its retention, 24 hours by default.
//
// This package is the engine, which keeps its records in Pebble. The types, the errors,
// [Do] and [Reconcile] belong to package [idem], which states what every store promises.
// They are repeated here, so that a service imports one package. For HTTP, put package
// idemhttp in front of the store, and for gRPC package idemgrpc.
package idemkv
