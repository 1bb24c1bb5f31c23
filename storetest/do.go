package storetest

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
)

var errEffect = errors.New("the provider said no")

// doAgain retries a key whose effect must not run.
func (f *fixture) doAgain(key string) (idem.Result, bool, error) {
	return idem.Do(f.ctx, f.store, request(key), func(context.Context, *idem.Attempt) (idem.Result, error) {
		f.FailNow("the effect ran again", key)
		return idem.Result{}, nil
	})
}

// noUpdates is a store whose storage fails after the claim.
type noUpdates struct{ idem.Store }

func (noUpdates) Update(context.Context, idem.Token, idem.Update) (idem.Record, error) {
	return idem.Record{}, idem.ErrUnavailable
}

// shortLease has Do renew every few milliseconds of real time.
const shortLease = 15 * time.Millisecond

var doTests = []test{
	{"duplicates run once and share the result", func(f *fixture) {
		const callers = 64
		var runs, replays atomic.Int64
		results, errs := make([]idem.Result, callers), make([]error, callers)
		together(callers, func(i int) {
			var replayed bool
			results[i], replayed, errs[i] = idem.Do(f.ctx, f.store, request("k", waiting(forever)),
				func(context.Context, *idem.Attempt) (idem.Result, error) {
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
			verdict func(*idem.Attempt, error) error
			want    idem.State
		}{
			"fail":    {(*idem.Attempt).Fail, idem.StateFailed},
			"release": {(*idem.Attempt).Release, idem.StateFree},
			"void":    {(*idem.Attempt).Void, idem.StateFree},
			"error":   {func(_ *idem.Attempt, err error) error { return err }, idem.StateIndeterminate},
		} {
			_, _, err := idem.Do(f.ctx, f.store, request(key), func(_ context.Context, a *idem.Attempt) (idem.Result, error) {
				return resultOf(key), c.verdict(a, errEffect)
			})
			f.ErrorIs(err, errEffect)
			f.NotErrorIs(err, idem.ErrNotStored)
			f.inState(c.want, key)
		}
		res, replayed, err := f.doAgain("fail")
		f.ErrorIs(err, idem.ErrFailed)
		f.True(replayed)
		f.sameResult(resultOf("fail"), res)
		_, _, err = f.doAgain("error")
		f.ErrorIs(err, idem.ErrIndeterminate)
	}},

	{"a panic abandons, and keeps the checkpoint", func(f *fixture) {
		f.PanicsWithValue("boom", func() {
			_, _, _ = idem.Do(f.ctx, f.store, request("k"), func(ctx context.Context, a *idem.Attempt) (idem.Result, error) {
				f.NoError(a.Checkpoint(ctx, []byte("sent")))
				f.NoError(a.SetReference(ctx, "order-1"))
				panic("boom")
			})
		})
		rec := f.refused(idem.ErrIndeterminate, "k")
		f.Equal("sent order-1", string(rec.Checkpoint)+" "+rec.Reference)
	}},

	{"a caller that hangs up still completes", func(f *fixture) {
		ctx, cancel := context.WithCancel(f.ctx)
		defer cancel()
		_, _, err := idem.Do(ctx, f.store, request("k"), func(context.Context, *idem.Attempt) (idem.Result, error) {
			cancel()
			return resultOf("k"), nil
		})
		f.NoError(err)
		f.sameResult(resultOf("k"), f.refused(idem.ErrCompleted, "k").Result)
	}},

	{"a function that outlasts several leases keeps its key", func(f *fixture) {
		_, _, err := idem.Do(f.ctx, f.store, request("k", withLease(shortLease)), func(context.Context, *idem.Attempt) (idem.Result, error) {
			for range 6 {
				f.advance(shortLease * 2 / 3)
				f.refused(idem.ErrInFlight, "k", takeOver)
				f.eventually("the lease is renewed", func() bool { return f.get("k").UpdatedAt.Equal(f.now()) })
			}
			return resultOf("k"), nil
		})
		f.NoError(err)
	}},

	{"a take-over cancels the function and refuses its result", func(f *fixture) {
		var usurper idem.Claim
		res, _, err := idem.Do(f.ctx, f.store, request("k", withLease(shortLease)), func(ctx context.Context, _ *idem.Attempt) (idem.Result, error) {
			f.eventually("the take-over comes before a renewal", func() bool {
				f.advance(shortLease)
				usurper, _ = f.store.Claim(f.ctx, request("k", takeOver))
				return !usurper.Token.IsZero()
			})
			<-ctx.Done()
			f.ErrorIs(context.Cause(ctx), idem.ErrStale)
			return resultOf("k"), nil
		})
		f.ErrorIs(err, idem.ErrNotStored)
		f.ErrorIs(err, idem.ErrStale)
		f.sameResult(resultOf("k"), res)
		f.same(usurper.Record, f.get("k"))
	}},

	{"a claim that was lost before Run does not run", func(f *fixture) {
		claim := f.acquire("k", withLease(shortLease))
		time.Sleep(shortLease)
		f.advance(shortLease)
		f.acquire("k", takeOver)
		res, err := idem.Run(f.ctx, f.store, claim, returning(resultOf("k")))
		f.ErrorIs(err, idem.ErrStale)
		f.Empty(res.Body, "the effect ran")
	}},

	{"a lost completion never leads to a second run", func(f *fixture) {
		res, _, err := idem.Do(f.ctx, noUpdates{f.store}, request("k"), returning(resultOf("k")))
		f.ErrorIs(err, idem.ErrNotStored)
		f.sameResult(resultOf("k"), res)
		f.advance(lease + 2*retention)
		f.compactIfPossible()
		f.beforeAndAfterReopen(func() {
			_, _, err := f.doAgain("k")
			f.ErrorIs(err, idem.ErrIndeterminate)
		})
	}},

	{"a result that is too large still settles the key", func(f *fixture) {
		f.reopenWith(Config{MaxResultBytes: 4})
		res, _, err := idem.Do(f.ctx, f.store, request("k"), returning(resultOf("k")))
		f.ErrorIs(err, idem.ErrTooLarge)
		f.sameResult(resultOf("k"), res)
		_, replayed, err := f.doAgain("k")
		f.ErrorIs(err, idem.ErrNoResult)
		f.True(replayed)
	}},

	{"a nested Do cannot settle the outer one", func(f *fixture) {
		_, _, err := idem.Do(f.ctx, f.store, request("outer"), func(ctx context.Context, _ *idem.Attempt) (idem.Result, error) {
			res, _, err := idem.Do(ctx, f.store, request("inner"), func(_ context.Context, a *idem.Attempt) (idem.Result, error) {
				return idem.Result{}, a.Release(errEffect)
			})
			return res, err
		})
		f.ErrorIs(err, errEffect)
		f.inState(idem.StateFree, "inner")
		f.inState(idem.StateIndeterminate, "outer")
	}},

	{"errors describe the call's own record", func(f *fixture) {
		inner := func(ctx context.Context) error {
			_, _, err := idem.Do(ctx, f.store, request("inner"), func(_ context.Context, a *idem.Attempt) (idem.Result, error) {
				return idem.Result{}, a.Fail(nil)
			})
			return fmt.Errorf("%w: %w", errEffect, err)
		}
		for key, c := range map[string]struct {
			fn   func(context.Context, *idem.Attempt) error
			want error
		}{
			"returned": {func(ctx context.Context, _ *idem.Attempt) error { return inner(ctx) }, idem.ErrIndeterminate},
			"released": {func(ctx context.Context, a *idem.Attempt) error { return a.Release(inner(ctx)) }, nil},
			"joined":   {func(_ context.Context, a *idem.Attempt) error { return errors.Join(a.Fail(nil), errEffect) }, idem.ErrIndeterminate},
			"failed": {func(_ context.Context, a *idem.Attempt) error {
				return a.Fail(errors.Join(errEffect, idem.ErrUnavailable))
			}, idem.ErrFailed},
		} {
			_, _, err := idem.Do(f.ctx, f.store, request(key), func(ctx context.Context, a *idem.Attempt) (idem.Result, error) {
				return idem.Result{}, c.fn(ctx, a)
			})
			f.ErrorIs(err, errEffect, key)
			for _, answer := range []error{idem.ErrFailed, idem.ErrIndeterminate, idem.ErrUnavailable} {
				f.Equal(errors.Is(c.want, answer), errors.Is(err, answer), "%s: %v", key, answer)
			}
		}
	}},

	{"nothing runs while the store is down", func(f *fixture) {
		f.NoError(f.store.Close())
		_, _, err := f.doAgain("k")
		f.ErrorIs(err, idem.ErrClosed)
	}},
}
