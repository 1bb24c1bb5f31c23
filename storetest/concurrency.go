package storetest

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// race makes simultaneous claims on one key, checks that one wins and that the
// others see its record, and returns the winner.
func (f *fixture) race(key string, options ...option) idem.Claim {
	f.t.Helper()
	ids := numbered(key+" racer ", 16)
	answers := make([]idem.ClaimAnswer, len(ids))
	together(len(ids), func(i int) {
		req := request(key, options...)
		req.RequestID = ids[i]
		answers[i].Claim, answers[i].Err = f.store.Claim(f.ctx, req)
	})
	var winners []idem.Claim
	for _, a := range answers {
		if a.Err == nil {
			winners = append(winners, a.Claim)
		}
	}
	f.Len(winners, 1, "winners of %q", key)
	for _, a := range answers {
		if a.Err != nil {
			f.ErrorIs(a.Err, idem.ErrInFlight)
			f.same(winners[0].Record, a.Record)
		}
	}
	return winners[0]
}

// cancelSoon claims with a context that ends after a delay. The delays span a write
// to memory and one over a network, so that some end while it is under way.
func (f *fixture) cancelSoon(random *rand.Rand, req idem.Request) (idem.Claim, error) {
	ctx, cancel := context.WithCancel(f.ctx)
	defer cancel()
	delay := time.Duration(random.Int64N(int64(time.Microsecond) << random.IntN(12)))
	go func() {
		for start := time.Now(); time.Since(start) < delay && ctx.Err() == nil; {
			runtime.Gosched() // a timer is too coarse
		}
		cancel()
	}()
	return f.store.Claim(ctx, req)
}

var concurrencyTests = []test{
	{"one of simultaneous claims wins a new, an indeterminate or an expired key", func(f *fixture) {
		for _, key := range numbered("k", 25) {
			f.report(f.race(key), idem.Abandon)
			taken := f.race(key, takeOver)
			f.Equal(2, taken.Record.Attempt)
			f.report(taken, idem.Complete)
			f.refused(idem.ErrCompleted, key)
			f.advance(retention)
			f.report(f.race(key), idem.Release)
			f.race(key)
		}
	}},

	{"either the late owner or the take-over wins", func(f *fixture) {
		for _, key := range numbered("k", 100) {
			owner := f.acquire(key)
			f.advance(lease)
			var errs [2]error
			together(2, func(i int) {
				if i == 0 {
					_, errs[i] = f.store.Update(f.ctx, owner.Token, updateOf(idem.Complete, key))
				} else {
					_, errs[i] = f.store.Claim(f.ctx, request(key, takeOver))
				}
			})
			if errs[0] == nil {
				f.ErrorIs(errs[1], idem.ErrCompleted)
				f.inState(idem.StateCompleted, key)
			} else {
				f.ErrorIs(errs[0], idem.ErrStale)
				f.NoError(errs[1])
				f.inState(idem.StateInFlight, key)
			}
		}
	}},

	{"one token settles once, however many use it", func(f *fixture) {
		kinds := []idem.UpdateKind{idem.Complete, idem.Fail, idem.Void, idem.Renew}
		for _, key := range numbered("k", 50) {
			claim, errs := f.acquire(key), make([]error, len(kinds))
			together(len(kinds), func(i int) { _, errs[i] = f.store.Update(f.ctx, claim.Token, updateOf(kinds[i], key)) })
			settled := 0
			for i, err := range errs {
				if err != nil {
					f.ErrorIs(err, idem.ErrStale)
				} else if kinds[i] != idem.Renew {
					f.inState(stateAfter[kinds[i]], key)
					settled++
				}
			}
			f.Equal(1, settled)
		}
	}},

	{"a context that has ended claims nothing", func(f *fixture) {
		_, err := f.store.Claim(f.cancelled(), request("k"))
		f.ErrorIs(err, context.Canceled)
		_, err = f.store.Get(f.cancelled(), scope, "k")
		f.ErrorIs(err, context.Canceled)
		f.acquire("k")
	}},

	{"a cancelled claim undoes itself", func(f *fixture) {
		random := rand.New(rand.NewPCG(1, 1))
		for _, key := range numbered("k", 200) {
			claim, err := f.cancelSoon(random, request(key))
			if err != nil {
				f.ErrorIs(err, context.Canceled)
				f.True(claim.Token.IsZero())
				claim = f.acquire(key)
			}
			f.Equal(1, f.report(claim, idem.Complete).Attempt)
		}
	}},

	{"a cancelled take-over leaves the record to its owner", func(f *fixture) {
		random := rand.New(rand.NewPCG(2, 2))
		for _, key := range numbered("k", 200) {
			owner := f.acquire(key)
			before := f.update(owner, idem.Update{Kind: idem.Abandon, Checkpoint: []byte("sent")})
			f.advance(time.Second)
			if claim, err := f.cancelSoon(random, request(key, takeOver, withID("second"))); err == nil {
				owner = claim
			} else {
				f.ErrorIs(err, context.Canceled)
				f.same(before, f.get(key))
			}
			f.report(owner, idem.Complete)
		}
	}},

	{"whatever was acknowledged before Close is there after it", func(f *fixture) {
		const callers = 16
		acknowledged, errs := make([][]string, callers), make([]error, callers+1)
		prefixes, busy := numbered("caller ", callers), make(chan struct{}, callers)
		together(callers+1, func(i int) {
			if i == callers {
				<-busy
				errs[i] = f.store.Close()
				return
			}
			for n, key := range numbered(prefixes[i]+" key ", 1000) {
				if _, _, errs[i] = idem.Do(f.ctx, f.store, request(key), returning(resultOf(key))); errs[i] != nil {
					break
				}
				if acknowledged[i] = append(acknowledged[i], key); n == 10 {
					busy <- struct{}{}
				}
			}
			if len(acknowledged[i]) <= 10 {
				busy <- struct{}{}
			}
		})
		f.reopen()
		for i, keys := range acknowledged {
			f.True(errs[i] == nil || errors.Is(errs[i], idem.ErrClosed), "%v", errs[i])
			for _, key := range keys {
				f.sameResult(resultOf(key), f.get(key).Result)
			}
		}
		f.NoError(errs[callers])
	}},
}
