package idemkv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestCloseRacesWithEveryCall(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for round := range rounds(20, 500) {
		opts := Options{FS: vfs.NewMem(), Retention: time.Second, tuning: tuning{segmentBytes: 4 << 10}}
		f := newFixture(t, opts)
		f.acquire(request("held"))
		var ids atomic.Int64
		var completed sync.Map
		calls := []func() error{
			func() error {
				key := fmt.Sprint(ids.Add(1))
				_, _, err := Do(ctx, f, request(key), func(context.Context, *Attempt) (Result, error) { return resultOf(key), nil })
				if err == nil {
					completed.Store(key, true)
				}
				return err
			},
			func() error {
				cancellable, cancel := context.WithCancel(ctx)
				go cancel()
				return f.ClaimBatch(cancellable, []Request{request(fmt.Sprint("batch", ids.Add(1)))})[0].Err
			},
			func() error {
				req := request("held")
				req.Wait = time.Hour
				_, err := f.Claim(ctx, req)
				return err
			},
			func() error { _, err := f.Get(ctx, "merchant", "held"); return err },
			func() error { _, err := f.Stats(ctx); return err },
			func() error { _, err := f.Backup(ctx, io.Discard); return err },
			func() error { return errors.Join(f.Compact(ctx), f.Verify(ctx, nil), f.Health()) },
			func() (err error) {
				for _, err = range f.Find(ctx, Query{}) { //nolint:revive // only the last error counts
				}
				return err
			},
		}
		var callers sync.WaitGroup
		for _, call := range calls {
			callers.Go(func() {
				err := call()
				for err == nil || errors.Is(err, context.Canceled) {
					time.Sleep(10 * time.Microsecond)
					err = call()
				}
				assert.ErrorIs(t, err, ErrClosed)
			})
		}
		time.Sleep(time.Duration(seeded(round).IntN(10_000)) * time.Microsecond)
		callers.Go(func() { assert.NoError(t, f.Close()) })
		require.NoError(t, f.Close())
		callers.Wait()

		f.start()
		for key := range completed.Range {
			f.requireReplay(key.(string))
		}
		require.NoError(t, f.Close())
	}
}

func TestShutdownLetsOwnersSettle(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	f.acquire(request("of an earlier process"))
	f.time.Advance(time.Second)
	f.reopen()
	f.put("done", 0)
	var tokens []Token
	for k := range 20 {
		tokens = append(tokens, f.acquire(request(fmt.Sprint(k))))
	}
	shutdown := make(chan error, 1)
	go func() { shutdown <- f.Shutdown(ctx) }()
	eventually(t, func() bool { return errors.Is(f.Health(), ErrClosed) })

	_, err := f.Claim(ctx, request("new"))
	assert.ErrorIs(t, err, ErrClosed)
	f.requireReplay("done")
	for _, tok := range tokens {
		require.Empty(t, shutdown)
		require.NoError(t, f.Complete(ctx, tok, Result{}))
	}
	require.NoError(t, <-shutdown)

	f.time.Advance(time.Hour)
	f.start()
	assert.Equal(t, []string{"of an earlier process"}, f.keys(f.Indeterminate(ctx)))
}

func TestShutdownGivesUpWithItsContext(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	tok := f.acquire(request("slow"))
	impatient, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, f.Shutdown(impatient), context.DeadlineExceeded)
	require.ErrorIs(t, f.Complete(ctx, tok, Result{}), ErrClosed)
	f.start()
	assert.NoError(t, f.Complete(ctx, tok, Result{}))
}

func TestStalledDiskHoldsNeitherMemoryNorShutdown(t *testing.T) {
	disk := newGate()
	f := newFixture(t, Options{FS: disk})
	release := disk.hold(t, func() { _, _ = f.Claim(ctx, request("first")) })
	f.undoing.Add(maxUndoing - 1) // as if that many had given up already
	impatient := func() context.Context {
		short, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
		t.Cleanup(cancel)
		return short
	}
	eventually(t, func() bool {
		_, err := f.Claim(impatient(), request(fmt.Sprint(f.undoing.Load())))
		return errors.Is(err, ErrUnavailable)
	})
	assert.EqualValues(t, maxUndoing, f.undoing.Load())
	assert.ErrorContains(t, f.Shutdown(impatient()), "the disk is stalled")
	release()
	assert.NoError(t, f.Close())
}

func TestWaitersAreBounded(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem(), MaxWaiters: 3})
	tok := f.acquire(request("k"))
	req := request("k")
	req.Wait = time.Hour
	var waiters sync.WaitGroup
	for range 3 {
		waiters.Go(func() {
			_, err := f.Claim(ctx, req)
			assert.ErrorIs(t, err, ErrCompleted)
		})
	}
	eventually(t, func() bool { return f.stats().Waiters == 3 })
	_, err := f.Claim(ctx, req)
	assert.ErrorIs(t, err, ErrInFlight)
	require.NoError(t, f.Complete(ctx, tok, Result{}))
	waiters.Wait()
	assert.Zero(t, f.stats().Waiters)
}
