package idemkv

import (
	"context"
	"errors"
	"time"
)

// ClaimBatch implements Batcher. Items with a Wait do their waiting after all
// others are claimed, counted from the start of the call.
func (e *Engine) ClaimBatch(ctx context.Context, reqs []Request) []ClaimAnswer {
	start := time.Now()
	answers := make([]ClaimAnswer, len(reqs))
	runBatch(len(reqs), batchSteps{
		hash: func(i int) uint64 { return e.hashOf(reqs[i].Scope, reqs[i].Key) },
		begin: func(i int, op *operation) (busy <-chan struct{}) {
			a := &answers[i]
			if a.Err = e.rules.CheckRequest(&reqs[i]); a.Err == nil {
				busy, a.Err = e.beginClaim(ctx, op, &reqs[i], &a.Claim)
			}
			return busy
		},
		finish: func(i int, op *operation) { answers[i].Err = e.finishClaim(ctx, op, &answers[i].Claim) },
		wait:   func(busy <-chan struct{}) { _ = await(ctx, busy) }, // begin reports a cancellation
	})

	var owned map[identity]bool
	for i := range reqs {
		req, a := reqs[i], &answers[i]
		if req.Wait > 0 && errors.Is(a.Err, ErrInFlight) {
			if owned == nil {
				owned = ownedKeys(answers)
			}
			if id := (identity{req.Scope, req.Key}); !owned[id] {
				req.Wait, a.Claim = max(req.Wait-time.Since(start), 0), Claim{}
				a.Err = e.claim(ctx, &req, &a.Claim)
				owned[id] = a.Err == nil
			}
		}
		e.meter.Claimed(&req, &a.Record, a.Err)
	}
	return answers
}

type identity struct{ scope, key string }

func ownedKeys(answers []ClaimAnswer) map[identity]bool {
	owned := make(map[identity]bool)
	for i := range answers {
		if a := &answers[i]; a.Err == nil {
			owned[identity{a.Record.Scope, a.Record.Key}] = true
		}
	}
	return owned
}

// UpdateBatch implements Batcher.
func (e *Engine) UpdateBatch(_ context.Context, updates []TokenUpdate) []UpdateAnswer {
	answers := make([]UpdateAnswer, len(updates))
	changed := make([]bool, len(updates))
	runBatch(len(updates), batchSteps{
		hash: func(i int) uint64 { return e.hashOf(updates[i].Token.scope, updates[i].Token.key) },
		begin: func(i int, op *operation) (busy <-chan struct{}) {
			u, a := &updates[i], &answers[i]
			if a.Err = e.rules.CheckUpdate(u.Token, &u.Update); a.Err == nil {
				busy, a.Err = e.beginUpdate(op, u.Token, &u.Update, &a.Record)
			}
			return busy
		},
		finish: func(i int, op *operation) {
			changed[i], answers[i].Err = true, e.finishChange(op, &answers[i].Record)
		},
		wait: func(busy <-chan struct{}) { <-busy },
	})
	for i := range updates {
		e.meter.Updated(updates[i].Token, &updates[i].Update, &answers[i].Record, changed[i], answers[i].Err)
	}
	return answers
}

type batchSteps struct {
	hash   func(i int) uint64
	begin  func(i int, op *operation) (busy <-chan struct{})
	finish func(i int, op *operation) // for an item that begin queued
	wait   func(busy <-chan struct{})
}

// maxRound bounds the reservations and the memory that one batch holds.
const maxRound = 1024

// runBatch goes in rounds. A round begins each item whose key is free and then
// finishes them together. An item whose key is held, by this round or by someone
// else, moves to the next round, so a batch only waits while it holds nothing.
func runBatch(n int, steps batchSteps) {
	type item struct {
		index int
		op    operation
	}
	queued := make([]item, 0, min(n, maxRound))
	var deferred, retries []int
	for fresh := 0; fresh < n || len(deferred) > 0; {
		retries, deferred = deferred, retries[:0]
		for ; fresh < n && len(retries) < maxRound; fresh++ {
			retries = append(retries, fresh)
		}
		var first <-chan struct{}
		var blocked map[uint64]bool
		for _, i := range retries {
			// An item must not overtake an earlier one for its key.
			if blocked != nil && blocked[steps.hash(i)] {
				deferred = append(deferred, i)
				continue
			}
			queued = append(queued, item{index: i})
			op := &queued[len(queued)-1].op
			if busy := steps.begin(i, op); busy != nil {
				if first == nil {
					first, blocked = busy, make(map[uint64]bool)
				}
				blocked[op.hash], deferred = true, append(deferred, i)
			}
			if !op.queued {
				queued = queued[:len(queued)-1]
			}
		}
		for i := range queued {
			steps.finish(queued[i].index, &queued[i].op)
		}
		queued = queued[:0]
		if first != nil {
			steps.wait(first)
		}
	}
}
