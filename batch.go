package idemkv

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/idemkv/idemkv/internal/ctxwait"
)

// ClaimBatch implements Batcher.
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
		wait:   func(busy <-chan struct{}) { _ = ctxwait.For(ctx, busy) }, // begin reports a cancellation
	})

	AwaitBatch(reqs, answers, start, func(req Request) (a ClaimAnswer) {
		a.Err = e.claim(ctx, &req, &a.Claim)
		return a
	})
	for i := range reqs {
		e.meter.Claimed(&reqs[i], &answers[i].Record, answers[i].Err)
		e.clock.show(&answers[i].Record)
	}
	return answers
}

// AwaitBatch does the waiting of a batch that began at start, once each item has
// an answer. It calls claim for those that should wait, with the Wait that they
// have left. It is for implementers of Batcher.
func AwaitBatch(reqs []Request, answers []ClaimAnswer, start time.Time, claim func(Request) ClaimAnswer) {
	if !slices.ContainsFunc(reqs, func(req Request) bool { return req.Wait > 0 }) {
		return
	}
	held, patience := map[[2]string]bool{}, time.Duration(math.MaxInt64)
	hold := func(a *ClaimAnswer) {
		if a.Err == nil {
			held[[2]string{a.Record.Scope, a.Record.Key}] = true
			patience = min(patience, a.lease()/3)
		}
	}
	for i := range answers {
		hold(&answers[i])
	}
	for i, req := range reqs {
		if req.Wait > 0 && errors.Is(answers[i].Err, ErrInFlight) && !held[[2]string{req.Scope, req.Key}] {
			req.Wait = max(min(req.Wait, patience)-time.Since(start), 0)
			answers[i] = claim(req)
			hold(&answers[i])
		}
	}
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
		e.clock.show(&answers[i].Record)
	}
	return answers
}
