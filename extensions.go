package idemkv

import (
	"context"
	"iter"
)

// What a store may offer beyond the three methods of Store.

// A Batcher is a Store that shares its syncs among the items of one call.
//
// A batch is not a transaction. It has one answer for each item, in order, and
// they are those that single calls in that order would get. So of two claims for
// one key the first can acquire it, and the second then gets ErrInFlight, without
// waiting, or ErrConflict.
//
// Items with a Wait do their waiting after the others are claimed, counted from the
// start of the call, and for no longer than a third of the shortest lease that
// the batch holds. Nobody renews those leases until the call has returned.
type Batcher interface {
	Store
	ClaimBatch(ctx context.Context, reqs []Request) []ClaimAnswer
	UpdateBatch(ctx context.Context, updates []TokenUpdate) []UpdateAnswer
}

// A ClaimAnswer is what Claim would have returned.
type ClaimAnswer struct {
	Claim
	Err error
}

// A TokenUpdate is what Update would have been given.
type TokenUpdate struct {
	Token  Token
	Update Update
}

// An UpdateAnswer is what Update would have returned.
type UpdateAnswer struct {
	Record Record
	Err    error
}

// A Finder is a Store that can be searched. Its iterators yield each record at
// most once, in no particular order, and end after an error. They see every
// record that matches from their start to their end, and may see others that
// match for a part of that time. The loop's body may call the store.
type Finder interface {
	Store
	// Find yields the records that match q.
	Find(ctx context.Context, q Query) iter.Seq2[Record, error]
	// Indeterminate yields the records whose outcome is unknown, lapsed leases
	// included, at a cost that does not depend on the number of settled ones.
	Indeterminate(ctx context.Context) iter.Seq2[Record, error]
}

// An Operable store has what support staff and monitoring need.
type Operable interface {
	Finder
	// Erase removes the result and checkpoint of a completed or failed record,
	// whose key goes on deduplicating. The reason goes to the observer.
	Erase(ctx context.Context, scope, key, reason string) (Record, error)
	// Horizon tells how far back a missing record proves anything.
	Horizon(ctx context.Context) (Horizon, error)
	// Stats returns the store's counters and gauges.
	Stats(ctx context.Context) (Stats, error)
}
