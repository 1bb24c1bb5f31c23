package driver

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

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
	keys := itemsByKey(len(reqs), func(i int) ID { return ID{reqs[i].Scope, reqs[i].Key} })
	s.inParallel(keys, func(items []int) {
		for _, i := range items {
			req := reqs[i]
			req.Wait = min(req.Wait, 0) // a negative one is still refused
			answers[i] = claim(req)
		}
	})
	AwaitBatch(reqs, answers, start, claim)
	for i := range reqs {
		s.meter.Claimed(&reqs[i], &answers[i].Record, answers[i].Err)
	}
	return answers
}

// AwaitBatch does the waiting of a batch that began at start, once each item has
// an answer. It calls claim for those that should wait, with the Wait that they
// have left.
func AwaitBatch(reqs []idem.Request, answers []idem.ClaimAnswer, start time.Time, claim func(idem.Request) idem.ClaimAnswer) {
	if !slices.ContainsFunc(reqs, func(req idem.Request) bool { return req.Wait > 0 }) {
		return
	}
	held, patience := map[ID]bool{}, time.Duration(math.MaxInt64)
	hold := func(a *idem.ClaimAnswer) {
		if a.Err == nil {
			held[ID{a.Record.Scope, a.Record.Key}] = true
			patience = min(patience, a.Lease()/3)
		}
	}
	for i := range answers {
		hold(&answers[i])
	}
	for i, req := range reqs {
		if req.Wait > 0 && errors.Is(answers[i].Err, idem.ErrInFlight) && !held[ID{req.Scope, req.Key}] {
			req.Wait = max(min(req.Wait, patience)-time.Since(start), 0)
			answers[i] = claim(req)
			hold(&answers[i])
		}
	}
}

// UpdateBatch implements idem.Batcher.
func (s *Store) UpdateBatch(ctx context.Context, updates []idem.TokenUpdate) []idem.UpdateAnswer {
	answers, changed := make([]idem.UpdateAnswer, len(updates)), make([]bool, len(updates))
	keys := itemsByKey(len(updates), func(i int) ID { return ID{updates[i].Token.Scope(), updates[i].Token.Key()} })
	s.inParallel(keys, func(items []int) {
		for _, i := range items {
			answers[i].Record, changed[i], answers[i].Err = s.update(ctx, updates[i].Token, &updates[i].Update)
		}
	})
	for i, u := range updates {
		s.meter.Updated(u.Token, &u.Update, &answers[i].Record, changed[i], answers[i].Err)
	}
	return answers
}

// itemsByKey returns, for each key of a batch, the indexes of its items in order.
func itemsByKey(n int, idOf func(i int) ID) (keys [][]int) {
	places := make(map[ID]int, n)
	for i := range n {
		place, ok := places[idOf(i)]
		if !ok {
			place, keys = len(keys), append(keys, nil)
			places[idOf(i)] = place
		}
		keys[place] = append(keys[place], i)
	}
	return keys
}

// inParallel works on enough keys at once to fill every group.
func (s *Store) inParallel(keys [][]int, work func(items []int)) {
	var next atomic.Int64
	var workers sync.WaitGroup
	for range min(len(keys), (s.limits.Writers+1)*s.limits.Group) {
		workers.Go(func() {
			for i := int(next.Add(1)); i <= len(keys); i = int(next.Add(1)) {
				work(keys[i-1])
			}
		})
	}
	workers.Wait()
}
