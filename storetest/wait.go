package storetest

import (
	"context"
	"errors"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// startWaiters returns once n duplicates of key wait, as far as the store can tell.
func (f *fixture) startWaiters(ctx context.Context, n int, key string) <-chan idem.ClaimAnswer {
	f.t.Helper()
	answers := f.startDuplicates(ctx, n, key)
	f.awaitWaiters(n)
	f.Empty(answers, "a duplicate did not wait")
	return answers
}

func (f *fixture) startDuplicates(ctx context.Context, n int, key string) <-chan idem.ClaimAnswer {
	answers, store := make(chan idem.ClaimAnswer, n), f.store
	for range n {
		go func() {
			claim, err := store.Claim(ctx, request(key, waiting(forever)))
			answers <- idem.ClaimAnswer{Claim: claim, Err: err}
		}()
	}
	return answers
}

// awaitWaiters can only give a head start to the waiters of a store without Stats. No
// test depends on it: a duplicate that comes late gets the same answer.
func (f *fixture) awaitWaiters(n int) {
	f.t.Helper()
	if _, ok := f.store.(idem.Operable); !ok {
		time.Sleep(10 * time.Millisecond)
		return
	}
	f.eventually("the waiters are counted", func() bool { return f.stats().Waiters == int64(n) })
}

// allGet receives n answers. The fixture's context ends a wait that nothing else does.
func (f *fixture) allGet(want error, n int, answers <-chan idem.ClaimAnswer) (last idem.Record) {
	f.t.Helper()
	for range n {
		a := <-answers
		f.ErrorIs(a.Err, want)
		f.True(a.Token.IsZero())
		last = a.Record
	}
	return last
}

var waitTests = []test{
	{"waiters wake when the owner reports", func(f *fixture) {
		for _, s := range situations {
			if s.kind == idem.Renew {
				continue
			}
			owner := f.acquire(s.key, withLease(forever))
			answers := f.startWaiters(f.ctx, 8, s.key)
			f.report(owner, idem.Renew)
			f.same(f.report(owner, s.kind), f.allGet(s.refusal, 8, answers))
		}
		f.awaitWaiters(0)
	}},

	{"after a release one waiter acquires, and the others wait for it", func(f *fixture) {
		owner := f.acquire("k", withLease(forever))
		answers := f.startWaiters(f.ctx, 8, "k")
		for range 3 {
			f.report(owner, idem.Release)
			next := <-answers
			f.NoError(next.Err)
			owner = next.Claim
		}
		f.report(owner, idem.Complete)
		f.sameResult(resultOf("k"), f.allGet(idem.ErrCompleted, 5, answers).Result)
	}},

	{"waiters wake when the lease lapses", func(f *fixture) {
		const short = 20 * time.Millisecond
		f.acquire("k", withLease(short))
		answers := f.startWaiters(f.ctx, 4, "k")
		f.advance(short)
		f.allGet(idem.ErrIndeterminate, 4, answers)
	}},

	{"a wait that runs out gets ErrInFlight and the record", func(f *fixture) {
		owner := f.acquire("k", withLease(forever))
		f.same(owner.Record, f.refused(idem.ErrInFlight, "k", waiting(30*time.Millisecond)))
		f.awaitWaiters(0)
	}},

	{"a waiter wakes when it is cancelled", func(f *fixture) {
		owner := f.acquire("k", withLease(forever))
		ctx, cancel := context.WithCancel(f.ctx)
		defer cancel()
		answers := f.startWaiters(ctx, 4, "k")
		cancel()
		f.allGet(context.Canceled, 4, answers)
		f.awaitWaiters(0)
		f.same(owner.Record, f.get("k"))
	}},

	{"waiters wake on Close", func(f *fixture) {
		f.acquire("k", withLease(forever))
		answers := f.startWaiters(f.ctx, 4, "k")
		f.NoError(f.store.Close())
		f.allGet(idem.ErrClosed, 4, answers)
	}},

	{"waiters are bounded", func(f *fixture) {
		f.reopenWith(Config{MaxWaiters: 3})
		for _, key := range numbered("k", 2) { // the second round needs the places back
			owner := f.acquire(key, withLease(forever))
			answers := f.startDuplicates(f.ctx, 4, key)
			f.allGet(idem.ErrInFlight, 1, answers) // whichever comes last, which shows that three wait
			f.report(owner, idem.Complete)
			f.allGet(idem.ErrCompleted, 3, answers)
		}
	}},
}

var drainTests = []test{
	{"Shutdown refuses new keys, replays, and lets owners settle", func(f *fixture) {
		store := as[Drainer](f)
		f.put("done", idem.Complete)
		f.acquire("lapsed")
		f.advance(lease)
		owner, stopped := f.acquire("running"), make(chan error, 1)
		f.NoError(store.Health())
		f.NoError(store.Ready())
		go func() { stopped <- store.Shutdown(f.ctx) }()
		f.eventually("it is shutting down", func() bool { return errors.Is(store.Ready(), idem.ErrClosed) })
		f.ErrorIs(store.Health(), idem.ErrClosed)
		f.refused(idem.ErrClosed, "new")
		f.refused(idem.ErrCompleted, "done")
		f.report(owner, idem.Complete)
		f.NoError(<-stopped)
		f.refused(idem.ErrClosed, "done")
	}},

	{"Shutdown closes the store when its context ends", func(f *fixture) {
		f.acquire("running")
		f.ErrorIs(as[Drainer](f).Shutdown(f.cancelled()), context.Canceled)
		f.refused(idem.ErrClosed, "running")
	}},
}
