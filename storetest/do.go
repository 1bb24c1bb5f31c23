package storetest

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv"
)

var errEffect = errors.New("the provider said no")

// doAgain retries a key whose effect must not run.
func (f *fixture) doAgain(key string) (idemkv.Result, bool, error) {
	return idemkv.Do(f.ctx, f.store, request(key), func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
		f.FailNow("the effect ran again", key)
		return idemkv.Result{}, nil
	})
}

// noUpdates is a store whose storage fails after the claim.
type noUpdates struct{ idemkv.Store }

func (noUpdates) Update(context.Context, idemkv.Token, idemkv.Update) (idemkv.Record, error) {
	return idemkv.Record{}, idemkv.ErrUnavailable
}

// shortLease has Do renew every few milliseconds of real time.
const shortLease = 15 * time.Millisecond

var doTests = []test{
	{"duplicates run once and share the result", func(f *fixture) {
		const callers = 64
		var runs, replays atomic.Int64
		results, errs := make([]idemkv.Result, callers), make([]error, callers)
		together(callers, func(i int) {
			var replayed bool
			results[i], replayed, errs[i] = idemkv.Do(f.ctx, f.store, request("k", waiting(forever)),
				func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
					runs.Add(1)
					time.Sleep(10 * time.Millisecond)
					return resultOf("k"), nil
				})
			if replayed {
				replays.Add(1)
			}
		})
		f.Equal(make([]error, callers), errs)
		f.Equal([]int64{1, callers - 1}, []int64{runs.Load(), replays.Load()})
		for _, res := range results {
			f.sameResult(resultOf("k"), res)
		}
	}},

	{"what the function returns decides the state", func(f *fixture) {
		for key, c := range map[string]struct {
			verdict func(*idemkv.Attempt, error) error
			want    idemkv.State
		}{
			"fail":    {(*idemkv.Attempt).Fail, idemkv.StateFailed},
			"release": {(*idemkv.Attempt).Release, idemkv.StateFree},
			"void":    {(*idemkv.Attempt).Void, idemkv.StateFree},
			"error":   {func(_ *idemkv.Attempt, err error) error { return err }, idemkv.StateIndeterminate},
		} {
			_, _, err := idemkv.Do(f.ctx, f.store, request(key), func(_ context.Context, a *idemkv.Attempt) (idemkv.Result, error) {
				return resultOf(key), c.verdict(a, errEffect)
			})
			f.ErrorIs(err, errEffect)
			f.NotErrorIs(err, idemkv.ErrNotStored)
			f.inState(c.want, key)
		}
		res, replayed, err := f.doAgain("fail")
		f.ErrorIs(err, idemkv.ErrFailed)
		f.True(replayed)
		f.sameResult(resultOf("fail"), res)
		_, _, err = f.doAgain("error")
		f.ErrorIs(err, idemkv.ErrIndeterminate)
	}},

	{"a panic abandons, and keeps the checkpoint", func(f *fixture) {
		f.PanicsWithValue("boom", func() {
			_, _, _ = idemkv.Do(f.ctx, f.store, request("k"), func(ctx context.Context, a *idemkv.Attempt) (idemkv.Result, error) {
				f.NoError(a.Checkpoint(ctx, []byte("sent")))
				f.NoError(a.SetReference(ctx, "order-1"))
				panic("boom")
			})
		})
		rec := f.refused(idemkv.ErrIndeterminate, "k")
		f.Equal("sent order-1", string(rec.Checkpoint)+" "+rec.Reference)
	}},

	{"a caller that hangs up still completes", func(f *fixture) {
		ctx, cancel := context.WithCancel(f.ctx)
		defer cancel()
		_, _, err := idemkv.Do(ctx, f.store, request("k"), func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
			cancel()
			return resultOf("k"), nil
		})
		f.NoError(err)
		f.sameResult(resultOf("k"), f.refused(idemkv.ErrCompleted, "k").Result)
	}},

	{"a function that outlasts several leases keeps its key", func(f *fixture) {
		_, _, err := idemkv.Do(f.ctx, f.store, request("k", withLease(shortLease)), func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
			for range 6 {
				f.advance(shortLease * 2 / 3)
				f.refused(idemkv.ErrInFlight, "k", takeOver)
				f.eventually("the lease is renewed", func() bool { return f.get("k").UpdatedAt.Equal(f.now()) })
			}
			return resultOf("k"), nil
		})
		f.NoError(err)
	}},

	{"a take-over cancels the function and refuses its result", func(f *fixture) {
		var usurper idemkv.Claim
		res, _, err := idemkv.Do(f.ctx, f.store, request("k", withLease(shortLease)), func(ctx context.Context, _ *idemkv.Attempt) (idemkv.Result, error) {
			f.eventually("the take-over comes before a renewal", func() bool {
				f.advance(shortLease)
				usurper, _ = f.store.Claim(f.ctx, request("k", takeOver))
				return !usurper.Token.IsZero()
			})
			<-ctx.Done()
			f.ErrorIs(context.Cause(ctx), idemkv.ErrStale)
			return resultOf("k"), nil
		})
		f.ErrorIs(err, idemkv.ErrNotStored)
		f.ErrorIs(err, idemkv.ErrStale)
		f.sameResult(resultOf("k"), res)
		f.same(usurper.Record, f.get("k"))
	}},

	{"a claim that was lost before Run does not run", func(f *fixture) {
		claim := f.acquire("k", withLease(shortLease))
		time.Sleep(shortLease)
		f.advance(shortLease)
		f.acquire("k", takeOver)
		res, err := idemkv.Run(f.ctx, f.store, claim, returning(resultOf("k")))
		f.ErrorIs(err, idemkv.ErrStale)
		f.Empty(res.Body, "the effect ran")
	}},

	{"a lost completion never leads to a second run", func(f *fixture) {
		res, _, err := idemkv.Do(f.ctx, noUpdates{f.store}, request("k"), returning(resultOf("k")))
		f.ErrorIs(err, idemkv.ErrNotStored)
		f.sameResult(resultOf("k"), res)
		f.advance(lease + 2*retention)
		f.compactIfPossible()
		f.beforeAndAfterReopen(func() {
			_, _, err := f.doAgain("k")
			f.ErrorIs(err, idemkv.ErrIndeterminate)
		})
	}},

	{"a result that is too large still settles the key", func(f *fixture) {
		f.reopenWith(Config{MaxResultBytes: 4})
		res, _, err := idemkv.Do(f.ctx, f.store, request("k"), returning(resultOf("k")))
		f.ErrorIs(err, idemkv.ErrTooLarge)
		f.sameResult(resultOf("k"), res)
		_, replayed, err := f.doAgain("k")
		f.ErrorIs(err, idemkv.ErrNoResult)
		f.True(replayed)
	}},

	{"a nested Do cannot settle the outer one", func(f *fixture) {
		_, _, err := idemkv.Do(f.ctx, f.store, request("outer"), func(ctx context.Context, _ *idemkv.Attempt) (idemkv.Result, error) {
			res, _, err := idemkv.Do(ctx, f.store, request("inner"), func(_ context.Context, a *idemkv.Attempt) (idemkv.Result, error) {
				return idemkv.Result{}, a.Release(errEffect)
			})
			return res, err
		})
		f.ErrorIs(err, errEffect)
		f.inState(idemkv.StateFree, "inner")
		f.inState(idemkv.StateIndeterminate, "outer")
	}},

	{"errors describe the call's own record", func(f *fixture) {
		inner := func(ctx context.Context) error {
			_, _, err := idemkv.Do(ctx, f.store, request("inner"), func(_ context.Context, a *idemkv.Attempt) (idemkv.Result, error) {
				return idemkv.Result{}, a.Fail(nil)
			})
			return fmt.Errorf("%w: %w", errEffect, err)
		}
		for key, c := range map[string]struct {
			fn   func(context.Context, *idemkv.Attempt) error
			want error
		}{
			"returned": {func(ctx context.Context, _ *idemkv.Attempt) error { return inner(ctx) }, idemkv.ErrIndeterminate},
			"released": {func(ctx context.Context, a *idemkv.Attempt) error { return a.Release(inner(ctx)) }, nil},
			"joined":   {func(_ context.Context, a *idemkv.Attempt) error { return errors.Join(a.Fail(nil), errEffect) }, idemkv.ErrIndeterminate},
			"failed": {func(_ context.Context, a *idemkv.Attempt) error {
				return a.Fail(errors.Join(errEffect, idemkv.ErrUnavailable))
			}, idemkv.ErrFailed},
		} {
			_, _, err := idemkv.Do(f.ctx, f.store, request(key), func(ctx context.Context, a *idemkv.Attempt) (idemkv.Result, error) {
				return idemkv.Result{}, c.fn(ctx, a)
			})
			f.ErrorIs(err, errEffect, key)
			for _, answer := range []error{idemkv.ErrFailed, idemkv.ErrIndeterminate, idemkv.ErrUnavailable} {
				f.Equal(errors.Is(c.want, answer), errors.Is(err, answer), "%s: %v", key, answer)
			}
		}
	}},

	{"nothing runs while the store is down", func(f *fixture) {
		f.NoError(f.store.Close())
		_, _, err := f.doAgain("k")
		f.ErrorIs(err, idemkv.ErrClosed)
	}},
}
