package idemkv

import (
	"context"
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

// UpdateBatch implements Batcher.
func (e *Engine) UpdateBatch(_ context.Context, updates []TokenUpdate) []UpdateAnswer {
	answers := make([]UpdateAnswer, len(updates))
	changed := make([]bool, len(updates))
	runBatch(len(updates), batchSteps{
		hash: func(i int) uint64 { return e.hashOf(updates[i].Token.Scope(), updates[i].Token.Key()) },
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
