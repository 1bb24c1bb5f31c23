package idemkv

import (
	"cmp"
	"context"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

// ClaimBatch implements Batcher.
func (e *Engine) ClaimBatch(ctx context.Context, reqs []Request) []ClaimAnswer {
	start := time.Now()
	answers := make([]ClaimAnswer, len(reqs))
	runBatch(ctx, len(reqs), batchSteps{
		hash: func(i int) uint64 { return e.hashOf(reqs[i].Scope, reqs[i].Key) },
		begin: func(i int, op *operation) (busy <-chan struct{}) {
			a := &answers[i]
			if a.Err = e.rules.CheckRequest(&reqs[i]); a.Err == nil {
				busy, a.Err = e.beginClaim(ctx, op, &reqs[i], &a.Claim)
			}
			return busy
		},
		finish: func(i int, op *operation) { answers[i].Err = e.finishClaim(ctx, op, &answers[i].Claim) },
	})

	AwaitBatch(reqs, answers, start, func(req Request) (a ClaimAnswer) {
		a.Err = e.claim(ctx, &req, &a.Claim)
		return a
	})
	for i := range reqs {
		e.meter.Claimed(&reqs[i], &answers[i].Record, answers[i].Err)
		e.clock.Show(&answers[i].Record)
	}
	return answers
}

// UpdateBatch implements Batcher. It waits for a store that cannot write, as Update does.
func (e *Engine) UpdateBatch(ctx context.Context, updates []TokenUpdate) []UpdateAnswer {
	answers := make([]UpdateAnswer, len(updates))
	changed := make([]bool, len(updates))
	var retrying []bool // the items to try again; nil in the first try
	e.persevere(func() (again bool) {
		// An item must not overtake an earlier one for its key that is to be tried again.
		var failed map[uint64]error
		hash := func(i int) uint64 { return e.hashOf(updates[i].Token.Scope(), updates[i].Token.Key()) }
		note := func(i int) {
			if worthRetrying(&updates[i].Update, answers[i].Err) {
				if failed == nil {
					failed = map[uint64]error{}
				}
				failed[hash(i)] = answers[i].Err
			}
		}
		runBatch(context.WithoutCancel(ctx), len(updates), batchSteps{
			hash: hash,
			begin: func(i int, op *operation) (busy <-chan struct{}) {
				if retrying != nil && !retrying[i] {
					return nil
				}
				u, a := &updates[i], &answers[i]
				if a.Err = e.rules.CheckUpdate(u.Token, &u.Update); a.Err == nil && failed != nil {
					a.Err = failed[hash(i)]
				}
				if a.Err == nil {
					busy, a.Err = e.beginUpdate(op, u.Token, &u.Update, &a.Record)
				}
				note(i)
				return busy
			},
			finish: func(i int, op *operation) {
				changed[i], answers[i].Err = true, e.finishChange(op, &answers[i].Record)
				note(i)
			},
		})
		if failed == nil {
			return false
		}
		retrying = make([]bool, len(updates))
		for i := range updates {
			retrying[i] = worthRetrying(&updates[i].Update, answers[i].Err)
		}
		return true
	})
	for i := range updates {
		e.meter.Updated(updates[i].Token, &updates[i].Update, &answers[i].Record, changed[i], answers[i].Err)
		e.clock.Show(&answers[i].Record)
	}
	return answers
}

// batchSteps is what runBatch does with item i. If begin returns a channel, the item's key
// is held, and begin is called again in a later round.
type batchSteps struct {
	hash   func(i int) uint64
	begin  func(i int, op *operation) (busy <-chan struct{})
	finish func(i int, op *operation) // for an item that begin queued
}

// maxRound bounds the reservations and the memory that one batch holds.
const maxRound = 1024

// runBatch runs n items in rounds. A round begins each item whose key is free and then
// finishes them together. An item whose key is held, by this round or by someone
// else, moves to the next round, so a batch waits only while it holds no key.
func runBatch(ctx context.Context, n int, steps batchSteps) {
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
		if len(queued) > 0 {
			syncing := idem.StartPhase(ctx, idem.PhaseSync)
			for i := range queued {
				steps.finish(queued[i].index, &queued[i].op)
			}
			syncing.Stop()
		}
		queued = queued[:0]
		if first != nil {
			_ = ctxwait.For(ctx, first) // begin reports a cancellation
		}
	}
}

// rewrite runs a batch of the store's own writes, such as compaction's copies, and stops
// at the first error. It sets each operation's route before it calls begin.
func (e *Engine) rewrite(ctx context.Context, n int, hash func(i int) uint64, begin func(i int, op *operation) (busy <-chan struct{}, err error)) (err error) {
	runBatch(ctx, n, batchSteps{
		hash: hash,
		begin: func(i int, op *operation) (busy <-chan struct{}) {
			if err = cmp.Or(err, ctx.Err()); err == nil {
				op.route = e.routeOf(hash(i))
				busy, err = begin(i, op)
			}
			return busy
		},
		finish: func(_ int, op *operation) { err = cmp.Or(err, e.commit(op)) },
	})
	return err
}
