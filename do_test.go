package idemkv

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var errProvider = errors.New("provider said no")

func TestDoSettlesByWhatIsReturned(t *testing.T) {
	for name, c := range map[string]struct {
		fn    func(context.Context, *Attempt) error
		state State
	}{
		"plain error":     {func(context.Context, *Attempt) error { return errProvider }, StateIndeterminate},
		"fail":            {func(_ context.Context, a *Attempt) error { return a.Fail(errProvider) }, StateFailed},
		"release":         {func(_ context.Context, a *Attempt) error { return a.Release(errProvider) }, StateFree},
		"wrapped release": {func(_ context.Context, a *Attempt) error { return fmt.Errorf("x: %w", a.Release(errProvider)) }, StateFree},
		"release that is not returned": {func(_ context.Context, a *Attempt) error {
			_ = a.Release(nil)
			return errProvider
		}, StateIndeterminate},
		"release joined with a timeout": {func(_ context.Context, a *Attempt) error {
			return errors.Join(a.Release(errProvider), context.DeadlineExceeded)
		}, StateIndeterminate},
		"release after a checkpoint": {func(ctx context.Context, a *Attempt) error {
			return a.Release(errors.Join(errProvider, a.Checkpoint(ctx, []byte("sent"))))
		}, StateIndeterminate},
		"void after a checkpoint": {func(ctx context.Context, a *Attempt) error {
			return a.Void(errors.Join(errProvider, a.Checkpoint(ctx, []byte("sent"))))
		}, StateFree},
		"release of a nested attempt": {func(ctx context.Context, a *Attempt) error {
			_, _, err := Do(ctx, newFixture(t, Options{FS: vfs.NewMem()}), request("inner"), func(_ context.Context, inner *Attempt) (Result, error) {
				return Result{}, inner.Release(errProvider)
			})
			return err
		}, StateIndeterminate},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, Options{FS: vfs.NewMem()})
			_, replayed, err := Do(ctx, f, request("k"), func(ctx context.Context, a *Attempt) (Result, error) { return resultOf("k"), c.fn(ctx, a) })
			assert.ErrorIs(t, err, errProvider)
			assert.NotErrorIs(t, err, ErrNotStored)
			assert.False(t, replayed)
			assert.Equal(t, c.state, f.state("k"))
		})
	}
}

func TestDoWithAResultThatCannotBeStored(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem(), MaxResultBytes: 4})
	runs := 0
	fn := func(context.Context, *Attempt) (Result, error) { runs++; return resultOf("k"), nil }
	res, _, err := Do(ctx, f, request("k"), fn)
	assert.Equal(t, resultOf("k"), res)
	assert.ErrorIs(t, err, ErrNotStored)
	assert.ErrorIs(t, err, ErrTooLarge)

	_, replayed, err := Do(ctx, f, request("k"), fn)
	assert.ErrorIs(t, err, ErrCompleted)
	assert.ErrorIs(t, err, ErrNoResult)
	assert.True(t, replayed)
	assert.Equal(t, 1, runs)
}

func TestRunDoesNotStartOnAClaimThatWasLost(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem(), Lease: 3 * time.Millisecond})
	answers := f.ClaimBatch(ctx, []Request{request("kept"), request("lost")})
	time.Sleep(3 * time.Millisecond)
	f.time.Advance(3 * time.Millisecond)
	_, err := Reconcile(ctx, f, func(rec Record) bool { return rec.Key == "lost" },
		func(context.Context, Record) (Update, error) { return Update{Kind: Void}, nil }, QuietPeriod(0))
	require.NoError(t, err)

	for i, want := range []error{nil, ErrStale} {
		ran := false
		_, err := Run(ctx, f, answers[i].Claim, func(context.Context, *Attempt) (Result, error) { ran = true; return Result{}, nil })
		assert.ErrorIs(t, err, want)
		assert.Equal(t, want == nil, ran)
	}
}

// A leaseStore grants any claim, and answers renewals as a test wants.
type leaseStore struct {
	Store
	renew func() error
	last  atomic.Uint32
}

func (s *leaseStore) Claim(_ context.Context, req Request) (Claim, error) {
	rules := Rules{Lease: DefaultLease}
	next, err := rules.Claim(nil, &req, NewFence(), time.Now())
	return next.Grant(), err
}

func (s *leaseStore) Update(_ context.Context, _ Token, u Update) (_ Record, err error) {
	if u.Kind == Renew {
		err = s.renew()
	}
	s.last.Store(uint32(u.Kind))
	return Record{}, err
}

func TestDoCancelsItsFunctionOnlyWhenOwnershipIsInDoubt(t *testing.T) {
	var calls atomic.Int32
	for name, c := range map[string]struct {
		renew     func() error
		cancelled time.Duration // of the bubble's clock; zero for never
	}{
		"renewals succeed":     {func() error { return nil }, 0},
		"settled by its token": {func() error { return ErrSettled }, 0},
		"some renewals fail":   {func() error { return []error{nil, ErrUnavailable, ErrUnavailable}[calls.Add(1)%3] }, 0},
		"taken over":           {func() error { return ErrStale }, DefaultLease / 3},
		"all renewals fail":    {func() error { return ErrUnavailable }, DefaultLease},
		"a renewal hangs":      {func() error { time.Sleep(time.Minute); return nil }, DefaultLease},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				store, start := &leaseStore{renew: c.renew}, time.Now()
				var cancelled time.Duration
				_, _, err := Do(ctx, store, request("k"), func(ctx context.Context, _ *Attempt) (Result, error) {
					select {
					case <-ctx.Done():
						cancelled = time.Since(start)
						assert.ErrorIs(t, context.Cause(ctx), ErrStale)
						time.Sleep(40*time.Second + time.Millisecond) // the bubble's clock stops while a mutex is waited for
					case <-time.After(time.Hour + time.Millisecond):
					}
					return Result{}, nil
				})
				require.NoError(t, err)
				assert.Equal(t, c.cancelled, cancelled)
				time.Sleep(time.Hour)
				assert.EqualValues(t, Complete, store.last.Load(), "a renewal came after the end")
			})
		})
	}
}

func TestDoCancelsItsFunctionWhileACheckpointHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, start := &leaseStore{renew: func() error { time.Sleep(time.Hour); return nil }}, time.Now()
		cancelled := make(chan time.Duration, 1)
		_, _, err := Do(ctx, store, request("k"), func(ctx context.Context, a *Attempt) (Result, error) {
			context.AfterFunc(ctx, func() { cancelled <- time.Since(start) })
			return Result{}, a.Checkpoint(ctx, []byte("sent"))
		})
		require.NoError(t, err)
		assert.Equal(t, DefaultLease, <-cancelled)
	})
}

func TestFailAfterCompletingByTokenIsNoFailure(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	_, _, err := Do(ctx, f, request("k"), func(ctx context.Context, a *Attempt) (Result, error) {
		return Result{}, a.Fail(f.Complete(ctx, a.Token(), Result{}))
	})
	assert.ErrorIs(t, err, ErrCompleted)
	assert.NotErrorIs(t, err, ErrFailed)
}

func TestDoValueReplaysAReason(t *testing.T) {
	const errNoFunds = Reason("insufficient funds")
	f := newFixture(t, Options{FS: vfs.NewMem()})
	for key, cause := range map[string]error{"reason": fmt.Errorf("card 4242: %w", errNoFunds), "other": errProvider} {
		for _, retry := range []bool{false, true} {
			balance, replayed, err := DoValue(ctx, f, request(key), func(_ context.Context, a *Attempt) (int, error) { return 7, a.Fail(cause) })
			require.ErrorIs(t, err, ErrFailed)
			assert.Equal(t, []any{7, retry, key == "reason"}, []any{balance, replayed, errors.Is(err, errNoFunds)})
			assert.Equal(t, !retry, strings.Contains(err.Error(), cause.Error()), "only the Reason is kept")
		}
	}
	_, _, err := DoValue(ctx, f, request("outer"), func(ctx context.Context, _ *Attempt) (int, error) {
		balance, _, err := DoValue[int](ctx, f, request("reason"), nil)
		return balance, err
	})
	assert.ErrorIs(t, err, ErrIndeterminate)
	assert.NotErrorIs(t, err, errNoFunds, "that is why another record failed")

	rec, err := f.Get(ctx, "merchant", "reason")
	require.NoError(t, err)
	assert.Equal(t, Result{"application/vnd.idemkv.failure+json", []byte(`{"reason":"insufficient funds","value":7}`)}, rec.Result, "this is stored data")
}

func TestDoValue(t *testing.T) {
	type loan struct {
		ID     string
		Amount int64
		Rate   float64
	}
	f := newFixture(t, Options{FS: vfs.NewMem()})
	runs := 0
	do := func(key string, value loan, fail bool) (loan, bool, error) {
		return DoValue(ctx, f, request(key), func(_ context.Context, a *Attempt) (loan, error) {
			if runs++; fail {
				return value, a.Fail(errProvider)
			}
			return value, nil
		})
	}
	want := loan{ID: "secret", Amount: math.MaxInt64}
	for _, retry := range []bool{false, true} {
		got, replayed, err := do("completes", want, false)
		require.NoError(t, err)
		assert.Equal(t, []any{want, retry}, []any{got, replayed})

		got, replayed, err = do("fails", want, true)
		require.ErrorIs(t, err, ErrFailed)
		assert.Equal(t, []any{want, retry}, []any{got, replayed})
	}

	got, _, err := do("cannot be encoded", loan{ID: "x", Rate: math.Inf(1)}, false)
	assert.ErrorIs(t, err, ErrNotStored)
	assert.Equal(t, "x", got.ID)
	_, _, err = do("cannot be encoded", want, false)
	assert.ErrorIs(t, err, ErrNoResult)
	assert.Equal(t, 3, runs)

	_, replayed, err := DoValue[struct{ ID int }](ctx, f, request("completes"), nil)
	assert.True(t, replayed)
	require.ErrorIs(t, err, ErrCompleted)
	assert.NotContains(t, err.Error(), "secret")
}

func TestResolveRefusesARecordThatHasMovedOn(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	void := func(context.Context, Record) (Update, error) { return Update{Kind: Void}, nil }
	require.NoError(t, f.Abandon(ctx, f.acquire(request("k"))))
	investigated, err := f.Get(ctx, "merchant", "k")
	require.NoError(t, err)
	state, err := Resolve(ctx, f, investigated, void, QuietPeriod(0))
	require.NoError(t, err)
	require.Equal(t, StateFree, state)

	_, err = Resolve(ctx, f, investigated, void)
	assert.ErrorIs(t, err, ErrStale, "it is gone")
	f.time.Advance(time.Millisecond)
	require.NoError(t, f.Abandon(ctx, f.acquire(request("k"))))
	_, err = Resolve(ctx, f, investigated, void)
	assert.ErrorIs(t, err, ErrStale, "it is another first attempt")
	assert.Equal(t, StateIndeterminate, f.state("k"))

	tok := f.acquire(request("slow"))
	f.time.Advance(DefaultLease)
	investigated, err = f.Get(ctx, "merchant", "slow")
	require.NoError(t, err)
	f.time.Advance(time.Millisecond)
	require.NoError(t, f.Abandon(ctx, tok))
	_, err = Resolve(ctx, f, investigated, void)
	assert.ErrorIs(t, err, ErrStale, "its owner came back, and may have charged")
}

func TestReconcile(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	answers := map[string]Update{
		"complete": {Kind: Complete, Result: resultOf("complete")}, "fail": {Kind: Fail}, "void": {Kind: Void},
		"leave": {}, "release": {Kind: Release}, "error": {Kind: Void}, "unwanted": {Kind: Void},
	}
	for key := range answers {
		_, err := f.Update(ctx, f.acquire(request(key)), Update{Kind: Renew, Checkpoint: []byte(key)})
		require.NoError(t, err)
	}
	f.time.Advance(DefaultLease + DefaultQuietPeriod)
	f.acquire(request("running"))

	report, err := Reconcile(ctx, f, func(rec Record) bool { return rec.Key != "unwanted" }, func(_ context.Context, rec Record) (Update, error) {
		assert.Equal(t, StateInFlight, f.state(rec.Key), "the take-over comes first")
		return answers[string(rec.Checkpoint)], map[string]error{"error": errProvider}[rec.Key]
	})
	assert.ErrorIs(t, err, errProvider)
	assert.ErrorIs(t, err, ErrInvalid)
	assert.Equal(t, Reconciliation{Completed: 1, Failed: 1, Voided: 1, Left: 3, Skipped: 1}, report)
	assert.ElementsMatch(t, []string{"leave", "release", "error", "unwanted"}, f.keys(f.Indeterminate(ctx)))
	f.requireReplay("complete")
}

// slowUpdates is a store whose updates take a while.
type slowUpdates struct{ Store }

func (s slowUpdates) Update(ctx context.Context, tok Token, u Update) (Record, error) {
	time.Sleep(60 * time.Millisecond)
	return s.Store.Update(ctx, tok, u)
}

func TestDoWorksUnderSynctest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, err := Open("store", Options{FS: vfs.NewMem()})
		require.NoError(t, err)
		var callers sync.WaitGroup
		for i := range 200 {
			callers.Go(func() {
				_, _, err := Do(ctx, slowUpdates{e}, request(strconv.Itoa(i)), func(ctx context.Context, a *Attempt) (Result, error) {
					err := a.Checkpoint(ctx, []byte("sent"))
					time.Sleep(2 * DefaultLease)
					rec, _ := e.Get(ctx, "merchant", strconv.Itoa(i))
					assert.Equal(t, StateInFlight, rec.State)
					return Result{}, err
				})
				assert.NoError(t, err)
			})
		}
		callers.Wait()
		require.NoError(t, e.Close())
	})
}
