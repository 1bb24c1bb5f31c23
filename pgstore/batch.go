package pgstore

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// ClaimBatch implements idem.Batcher.
func (s *Store) ClaimBatch(ctx context.Context, reqs []idem.Request) []idem.ClaimAnswer {
	start := time.Now()
	answers := make([]idem.ClaimAnswer, len(reqs))
	claim := func(req idem.Request) (a idem.ClaimAnswer) {
		a.Claim, a.Err = s.claim(ctx, &req)
		return a
	}
	keys := itemsByKey(len(reqs), func(i int) identity { return identity{reqs[i].Scope, reqs[i].Key} })
	s.inParallel(keys, func(items []int) {
		for _, i := range items {
			req := reqs[i]
			req.Wait = min(req.Wait, 0) // a negative one is still refused
			answers[i] = claim(req)
		}
	})
	driver.AwaitBatch(reqs, answers, start, claim)
	for i := range reqs {
		s.meter.Claimed(&reqs[i], &answers[i].Record, answers[i].Err)
	}
	return answers
}

// UpdateBatch implements idem.Batcher.
func (s *Store) UpdateBatch(_ context.Context, updates []idem.TokenUpdate) []idem.UpdateAnswer {
	answers, changed := make([]idem.UpdateAnswer, len(updates)), make([]bool, len(updates))
	keys := itemsByKey(len(updates), func(i int) identity { return identity{updates[i].Token.Scope(), updates[i].Token.Key()} })
	s.inParallel(keys, func(items []int) {
		for _, i := range items {
			answers[i].Record, changed[i], answers[i].Err = s.update(updates[i].Token, &updates[i].Update)
		}
	})
	for i, u := range updates {
		s.meter.Updated(u.Token, &u.Update, &answers[i].Record, changed[i], answers[i].Err)
	}
	return answers
}

// itemsByKey returns, for each key of a batch, the indexes of its items in order.
func itemsByKey(n int, identityOf func(i int) identity) (keys [][]int) {
	places := make(map[identity]int, n)
	for i := range n {
		place, ok := places[identityOf(i)]
		if !ok {
			place, keys = len(keys), append(keys, nil)
			places[identityOf(i)] = place
		}
		keys[place] = append(keys[place], i)
	}
	return keys
}

// inParallel works on enough keys at once to fill every lane's statements.
func (s *Store) inParallel(keys [][]int, work func(items []int)) {
	var next atomic.Int64
	var workers sync.WaitGroup
	for range min(len(keys), s.opts.Connections*maxGroup) {
		workers.Go(func() {
			for i := int(next.Add(1)); i <= len(keys); i = int(next.Add(1)) {
				work(keys[i-1])
			}
		})
	}
	workers.Wait()
}
