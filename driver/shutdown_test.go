package driver_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// inBubble runs a test on simulated time, with a store on a remote whose calls take a second.
func inBubble(t *testing.T, test func(t *testing.T, r slowRemote, s *driver.Store)) {
	synctest.Test(t, func(t *testing.T) {
		r := slowRemote{newServer().connect(driver.Options{})}
		test(t, r, open(t, r, driver.Options{Lease: time.Hour}))
	})
}

type slowRemote struct{ *remote }

// Limits has one writer, because a bubble's clock stops while a second waits for a mutex.
func (slowRemote) Limits() driver.Limits { return driver.Limits{Group: 8, Timeout: time.Minute} }

func (r slowRemote) Swap(ctx context.Context, swaps []*driver.Swap) error {
	time.Sleep(time.Second)
	return r.remote.Swap(ctx, swaps)
}

func (r slowRemote) Load(ctx context.Context, rows []*driver.Row) error {
	time.Sleep(time.Second)
	return r.remote.Load(ctx, rows)
}

// autocommit is a transaction whose writes take effect at once.
type autocommit struct{ r *remote }

func (tx autocommit) Swap(ctx context.Context, w *driver.Swap) error {
	return tx.r.Swap(ctx, []*driver.Swap{w})
}

func (tx autocommit) Lock(ctx context.Context, row *driver.Row) error {
	return tx.r.Load(ctx, []*driver.Row{row})
}

func (autocommit) Begin(context.Context) error              { return nil }
func (autocommit) Savepoint(context.Context) error          { return nil }
func (autocommit) EndSavepoint(context.Context, bool) error { return nil }
func (autocommit) Commit(context.Context) error             { return nil }
func (autocommit) Rollback(context.Context)                 {}

func failSwaps(times int, how fault) func(bool) fault {
	return func(isSwap bool) fault {
		if !isSwap || times == 0 {
			return none
		}
		times--
		return how
	}
}

func TestShutdownUndoesACancelledClaim(t *testing.T) {
	inBubble(t, func(t *testing.T, r slowRemote, s *driver.Store) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, err := s.Claim(ctx, request("k"))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NoError(t, s.Shutdown(t.Context()))
		assert.Empty(t, r.rows)
	})
}

func TestShutdownWaitsForACompleteInDoubt(t *testing.T) {
	inBubble(t, func(t *testing.T, r slowRemote, s *driver.Store) {
		claim, err := s.Claim(t.Context(), request("k"))
		require.NoError(t, err)
		r.inject(failSwaps(8, lostAnswer))
		go func() { assert.NoError(t, s.Shutdown(t.Context())) }()
		assert.NoError(t, s.Complete(t.Context(), claim.Token, idem.Result{}))
		time.Sleep(time.Minute)
	})
}

func TestShutdownWaitsForDoAfterItsTransaction(t *testing.T) {
	inBubble(t, func(t *testing.T, r slowRemote, s *driver.Store) {
		_, _, err := idem.Do(t.Context(), s, request("k"), func(ctx context.Context, a *idem.Attempt) (idem.Result, error) {
			go func() { assert.NoError(t, s.Shutdown(t.Context())) }()
			_, err := driver.UpdateIn(ctx, s, autocommit{r.remote}, a.Token(), idem.Update{Kind: idem.Complete})
			time.Sleep(time.Minute)
			return idem.Result{}, err
		})
		assert.NoError(t, err)
		time.Sleep(time.Minute)
	})
}

func TestReplaysDoNotHoldShutdownUp(t *testing.T) {
	inBubble(t, func(t *testing.T, r slowRemote, s *driver.Store) {
		do := func() error {
			_, _, err := driver.DoIn(t.Context(), s, autocommit{r.remote}, request("k"),
				func(idem.Record, *idem.Judge) (idem.Result, error) { return idem.Result{}, nil })
			return err
		}
		require.NoError(t, do())
		var callers sync.WaitGroup
		for range 16 {
			callers.Go(func() {
				for err := do(); err == nil; {
					err = do()
				}
			})
		}
		time.Sleep(10 * time.Second)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		assert.NoError(t, s.Shutdown(ctx))
		callers.Wait()
	})
}

func TestHealthRecoversOnlyWithAWrite(t *testing.T) {
	inBubble(t, func(t *testing.T, r slowRemote, s *driver.Store) {
		r.inject(failSwaps(-1, refused))
		_, err := s.Claim(t.Context(), request("k"))
		require.ErrorIs(t, err, idem.ErrUnavailable)
		_, err = s.Get(t.Context(), "shop", "k")
		require.ErrorIs(t, err, idem.ErrNotFound)
		time.Sleep(time.Minute)
		require.ErrorIs(t, s.Health(), idem.ErrUnavailable)

		r.inject(nil)
		time.Sleep(time.Minute)
		require.NoError(t, s.Health())
		for rec, err := range s.Find(t.Context(), idem.Query{}) {
			t.Errorf("the probe shows: %v, %v", rec, err)
		}
	})
}
