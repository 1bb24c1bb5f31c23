package idemkv

import (
	"cmp"
	"context"

	"github.com/idemkv/idemkv/internal/ctxwait"
)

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

// rewrite runs a batch of the store's own writes, up to the first error. It gives
// begin an operation that is routed by hash.
func (e *Engine) rewrite(ctx context.Context, n int, hash func(i int) uint64, begin func(i int, op *operation) (busy <-chan struct{}, err error)) (err error) {
	runBatch(n, batchSteps{
		hash: hash,
		begin: func(i int, op *operation) (busy <-chan struct{}) {
			if err = cmp.Or(err, ctx.Err()); err == nil {
				op.route = e.routeOf(hash(i))
				busy, err = begin(i, op)
			}
			return busy
		},
		finish: func(_ int, op *operation) { err = cmp.Or(err, e.commit(op)) },
		wait:   func(busy <-chan struct{}) { _ = ctxwait.For(ctx, busy) }, // begin reports a cancellation
	})
	return err
}
