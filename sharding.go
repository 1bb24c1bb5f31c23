package idemkv

import (
	"iter"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// A key's hash picks one of the index's lock stripes, and the stripe picks the
// shard. The hash is stored in summaries, so its definition is part of the
// format. It only ever finds candidates: identity is the scope and key in the entry.

// A shard is one log. Stripe i belongs to shard i % len(shards).
type shard struct {
	log          *logdb.Log
	path         string
	segmentBytes int64

	packed       packing
	space        diskSpace
	dropFailed   bool       // the last compaction that tried a drop had an error
	quarantining sync.Mutex // held while a damaged segment is examined
}

type stripe = index.Stripe[Stored]

// A route is where a key lives.
type route struct {
	hash   uint64
	stripe *stripe
	shard  *shard
}

func (e *Engine) hashOf(scope, key string) uint64 {
	if scope == QuarantineScope {
		if hash, ok := hashOfMadeUpKey(key); ok {
			return hash
		}
	}
	hash := xxh3.HashStringSeed(key, xxh3.HashStringSeed(scope, e.desc.Seed))
	return hash >> (64 - index.HashBits) &^ e.opts.tuning.hashMask
}

func (e *Engine) stripeOf(hash uint64) *stripe { return &e.stripes[index.StripeOf(hash)] }

func (e *Engine) routeOf(hash uint64) route {
	i := index.StripeOf(hash)
	return route{hash, &e.stripes[i], &e.shards[uint32(i)%uint32(len(e.shards))]}
}

// stripesOf yields a shard's stripes, with their numbers.
func (e *Engine) stripesOf(sh *shard) iter.Seq2[int, *stripe] {
	return func(yield func(int, *stripe) bool) {
		for i := range e.stripes {
			if &e.shards[i%len(e.shards)] == sh && !yield(i, &e.stripes[i]) {
				return
			}
		}
	}
}

// openRecords yields the records in stripes that are not settled, expired ones
// included. They are read-only, and each is valid until the next.
func openRecords(stripes []stripe) iter.Seq[*Stored] {
	return func(yield func(*Stored) bool) {
		var s Stored
		var pinned [][]byte
		for i := range stripes {
			pinned = stripes[i].AppendPinned(pinned[:0])
			for _, entry := range pinned {
				_ = decodeEntry(entry, &s) // Open has checked the entries that were not encoded here
				if !yield(&s) {
					return
				}
			}
		}
	}
}
