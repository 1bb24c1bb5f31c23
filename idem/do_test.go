package idem_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/idemkv/idemkv/idem" //nolint:revive // nearly every name in these tests is the package's
	"github.com/idemkv/idemkv/memstore"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var errProvider = errors.New("provider said no")

var ctx = context.Background()

func request(key string) Request {
	return Request{Scope: "merchant", Key: key, Operation: "charge", Fingerprint: FingerprintOf([]byte(key))}
}

func newStore(t *testing.T) *memstore.Store {
	store, err := memstore.New(memstore.Options{})
	require.NoError(t, err)
	return store
}

// storetest has the plain verdicts. These are the ways in which one can be wrapped or overruled.
func TestWhichVerdictCounts(t *testing.T) {
	for name, c := range map[string]struct {
		fn    func(context.Context, *Attempt) error
		state State
	}{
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
	} {
		t.Run(name, func(t *testing.T) {
			store := newStore(t)
			_, replayed, err := Do(ctx, store, request("k"), func(ctx context.Context, a *Attempt) (Result, error) { return Result{}, c.fn(ctx, a) })
			assert.ErrorIs(t, err, errProvider)
			assert.NotErrorIs(t, err, ErrNotStored)
			assert.False(t, replayed)
			rec, _ := store.Get(ctx, "merchant", "k")
			assert.Equal(t, c.state, rec.State)
		})
	}
}

// A plainStore builds its answers from exported fields, as a store in another module can.
type plainStore struct{ Store }

func (s plainStore) Claim(ctx context.Context, req Request) (Claim, error) {
	claim, err := s.Store.Claim(ctx, req)
	return Claim{Token: claim.Token, Record: claim.Record}, err
}

func TestDoCostsAnyStoreTwoWrites(t *testing.T) {
	store := newStore(t)
	_, _, err := Do(ctx, plainStore{store}, request("k"), func(context.Context, *Attempt) (Result, error) { return Result{}, nil })
	require.NoError(t, err)
	stats, err := store.Stats(ctx)
	require.NoError(t, err)
	assert.EqualValues(t, 2, stats.Writes)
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
	f := newStore(t)
	_, _, err := Do(ctx, f, request("k"), func(ctx context.Context, a *Attempt) (Result, error) {
		return Result{}, a.Fail(f.Complete(ctx, a.Token(), Result{}))
	})
	assert.ErrorIs(t, err, ErrCompleted)
	assert.NotErrorIs(t, err, ErrFailed)
}

func TestDoValueReplaysAReason(t *testing.T) {
	const errNoFunds = Reason("insufficient funds")
	f := newStore(t)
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
	assert.Equal(t, Result{Type: "application/vnd.idemkv.failure+json", Body: []byte(`{"reason":"insufficient funds","value":7}`)}, rec.Result, "this is stored data")
}

func TestDoValue(t *testing.T) {
	type loan struct {
		ID     string
		Amount int64
		Rate   float64
	}
	f := newStore(t)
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
	synctest.Test(t, func(t *testing.T) {
		store := newStore(t)
		void := func(context.Context, Record) (Update, error) { return Update{Kind: Void}, nil }
		// lapse leaves a key indeterminate and quiet.
		lapse := func(key string) (Token, Record) {
			claim, err := store.Claim(ctx, request(key))
			require.NoError(t, err)
			time.Sleep(DefaultLease + DefaultQuietPeriod)
			rec, err := store.Get(ctx, "merchant", key)
			require.NoError(t, err)
			return claim.Token, rec
		}
		_, investigated := lapse("k")
		_, err := Resolve(ctx, store, investigated, func(context.Context, Record) (Update, error) { return Update{Kind: Release}, nil })
		require.ErrorIs(t, err, ErrInvalid)
		state, err := Resolve(ctx, store, investigated, void)
		require.NoError(t, err)
		require.Equal(t, StateFree, state)

		_, err = Resolve(ctx, store, investigated, void)
		assert.ErrorIs(t, err, ErrStale, "it is gone")
		lapse("k")
		_, err = Resolve(ctx, store, investigated, void)
		assert.ErrorIs(t, err, ErrStale, "it is another first attempt")

		tok, investigated := lapse("slow")
		require.NoError(t, store.Abandon(ctx, tok))
		_, err = Resolve(ctx, store, investigated, void)
		assert.ErrorIs(t, err, ErrStale, "its owner came back, and may have charged")

		tok, investigated = lapse("running")
		_, err = store.Update(ctx, tok, Update{Kind: Renew})
		require.NoError(t, err)
		_, err = Resolve(ctx, store, investigated, void)
		assert.ErrorIs(t, err, ErrStale, "its owner is still at work after the wait")
	})
}
