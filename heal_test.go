package idemkv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/faultfs"
	"github.com/idemkv/idemkv/internal/logdb"
)

// breakable returns a file system whose WAL syncs fail while broken is set. What they wrote stays readable.
func breakable(fsys vfs.FS, broken *atomic.Bool) vfs.FS {
	return &faultfs.FS{FS: fsys, Hook: faultfs.Before(func(op faultfs.Op, name string) error {
		if broken.Load() && op == faultfs.Sync && disk.IsWAL(name) {
			return syscall.ENOSPC
		}
		return nil
	})}
}

func TestStoreHealsAfterAFailedSync(t *testing.T) {
	var broken atomic.Bool
	f := newFixture(t, Options{FS: breakable(vfs.NewMem(), &broken)})
	f.put("done", 0)
	open, slow := f.acquire(request("open")), f.acquire(request("slow"))
	var callers, patient sync.WaitGroup
	refused := func(_ Claim, err error) {
		assert.ErrorIs(t, err, ErrUnavailable)
		assert.ErrorIs(t, err, syscall.ENOSPC)
	}
	patient.Go(func() {
		req := request("slow")
		req.Wait = time.Hour
		_, err := f.Claim(ctx, req)
		assert.ErrorIs(t, err, ErrCompleted, "a waiter outlasts the outage")
	})
	eventually(t, func() bool { return f.waiting.Waiters() == 1 })

	broken.Store(true)
	for i := range 50 {
		callers.Go(func() { refused(f.Claim(ctx, request(fmt.Sprint(i)))) })
	}
	callers.Wait()
	patient.Go(func() { assert.NoError(t, f.Complete(ctx, open, resultOf("open")), "so does an owner's report") })
	refused(f.Claim(ctx, request("done")))
	_, getErr := f.Get(ctx, "merchant", "never used")
	_, renewErr := f.Update(ctx, slow, Update{Kind: Renew})
	_, backupErr := f.Backup(ctx, io.Discard)
	for _, err := range []error{getErr, renewErr, backupErr, f.Health(), f.Ready(), f.Compact(ctx)} {
		refused(Claim{}, err)
	}

	broken.Store(false)
	require.NoError(t, f.Complete(ctx, slow, resultOf("slow")))
	patient.Wait()
	require.NoError(t, f.Health())
	assert.EqualValues(t, 1, f.stats().Recoveries)
	eventually(t, func() bool { cut, _ := f.shards[0].log.Untidy(); return len(cut) == 0 })
	for range 2 {
		for _, key := range []string{"done", "open", "slow"} {
			f.requireReplay(key)
		}
		assert.EqualValues(t, 3, f.stats().Records, "a claim that failed has not happened")
		assert.NoError(t, f.Verify(ctx, nil))
		f.reopen()
	}
}

// The bubble's clock shows the pauses of the backoff, whatever the machine's speed.
func TestHealingFollowsALongOutageAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var broken atomic.Bool
		f := newFixture(t, Options{FS: breakable(vfs.NewMem(), &broken)})
		tok := f.acquire(request("k"))
		broken.Store(true)
		start := time.Now()
		require.ErrorIs(t, f.Complete(ctx, tok, resultOf("k")), syscall.ENOSPC)
		assert.InDelta(t, DefaultLease, time.Since(start), float64(time.Second), "an update gives up after a lease")
		time.Sleep(time.Minute)

		broken.Store(false)
		time.Sleep(2 * time.Second)
		require.NoError(t, f.Health())
		require.NoError(t, f.Complete(ctx, tok, resultOf("k")))
		names, err := f.given.FS.List("store/shard-00")
		require.NoError(t, err)
		assert.Less(t, len(names), 40, "failed tries leave nothing behind")
	})
}

func TestCloseEndsAnOutage(t *testing.T) {
	var broken atomic.Bool
	f := newFixture(t, Options{FS: breakable(vfs.NewMem(), &broken), Lease: time.Hour})
	tok := f.acquire(request("k"))
	broken.Store(true)
	settled := make(chan error)
	go func() { settled <- f.Complete(ctx, tok, resultOf("k")) }()
	eventually(t, func() bool { return f.outage.Load() != nil })
	assert.ErrorIs(t, f.Close(), syscall.ENOSPC)
	assert.Error(t, <-settled)

	broken.Store(false)
	f.start()
	require.NoError(t, f.Complete(ctx, tok, resultOf("k")))
}

func TestBatchOfUpdatesOutlastsAnOutage(t *testing.T) {
	var broken atomic.Bool
	f := newFixture(t, Options{FS: breakable(vfs.NewMem(), &broken)})
	a, b := f.acquire(request("a")), f.acquire(request("b"))
	broken.Store(true)
	answered := make(chan []UpdateAnswer)
	go func() {
		answered <- f.UpdateBatch(ctx, []TokenUpdate{
			{Token: a, Update: Update{Kind: Complete, Result: resultOf("a")}},
			{Token: a, Update: Update{Kind: Release}},
			{Token: b, Update: Update{Kind: Complete, Result: resultOf("b")}},
		})
	}()
	eventually(t, func() bool { return f.outage.Load() != nil })
	broken.Store(false)
	answers := <-answered
	assert.NoError(t, answers[0].Err)
	assert.ErrorIs(t, answers[1].Err, ErrSettled)
	assert.NoError(t, answers[2].Err)
	f.requireReplay("a")
	f.requireReplay("b")
}

func TestCancelledClaimIsUndoneAcrossAnOutage(t *testing.T) {
	var syncs atomic.Int64
	var armed, broken atomic.Bool
	cancellable, cancel := context.WithCancel(ctx)
	returned := make(chan struct{})
	f := newFixture(t, Options{FS: &faultfs.FS{FS: vfs.NewMem(), Hook: faultfs.Before(func(op faultfs.Op, name string) error {
		switch {
		case !armed.Load() || op != faultfs.Sync || !disk.IsWAL(name):
		case syncs.Add(1) == 1: // the claim's own
			cancel()
			<-returned
		case broken.Load():
			return syscall.EIO
		}
		return nil
	})}})
	broken.Store(true)
	armed.Store(true)
	_, err := f.Claim(cancellable, request("k"))
	require.ErrorIs(t, err, context.Canceled)
	close(returned)
	_, err = f.Claim(ctx, request("k"))
	require.ErrorIs(t, err, syscall.EIO, "nobody waits for the key through the outage")

	broken.Store(false)
	eventually(t, func() bool { return f.Health() == nil })
	f.put("k", 0)
	f.reopen()
	f.requireReplay("k")
	assert.EqualValues(t, 1, f.stats().Records)
}

// A shard's volume fails a sync and is remounted, so its mount point is empty for a while.
func TestOutageQuarantinesNothing(t *testing.T) {
	var armed atomic.Bool
	var f *fixture
	f = newFixture(t, sealByHand(Options{Shards: 2, FS: &faultfs.FS{FS: vfs.NewMem(), Hook: faultfs.Before(func(op faultfs.Op, name string) error {
		if op == faultfs.Sync && disk.IsWAL(name) && armed.CompareAndSwap(true, false) {
			assert.NoError(t, f.given.FS.Rename("store/shard-00", "away"))
			return syscall.EIO
		}
		return nil
	})}}))
	f.putMany("k", 20, 10)
	tok := f.acquire(request("open"))
	armed.Store(true)
	require.Error(t, f.shards[0].log.Mark(f.clock.Nanos()))
	eventually(t, func() bool { return errors.Is(f.Ready(), fs.ErrNotExist) })
	for k := range 20 {
		_, err := f.Claim(ctx, request(fmt.Sprint("k", k)))
		require.ErrorIs(t, err, ErrUnavailable)
		require.NotErrorIs(t, err, ErrDamaged)
	}
	require.NoError(t, f.given.FS.Rename("away", "store/shard-00"))
	require.NoError(t, f.Complete(ctx, tok, resultOf("open")))
	assert.NoError(t, f.Health())
}

func TestStoreHealsBesideDamage(t *testing.T) {
	var broken atomic.Bool
	t.Chdir(t.TempDir())
	f := newFixture(t, Options{FS: breakable(disk.OS, &broken), tuning: tuning{manualCompaction: true}})
	require.NoError(t, f.Complete(ctx, f.acquire(request("k")), Result{Body: incompressible(largeEntry)}))
	require.NoError(t, f.shards[0].log.Scrub(ctx)) // writes the table
	f.flipInLargeTable(inResult)
	broken.Store(true)
	_, err := f.Claim(ctx, request("next"))
	require.ErrorIs(t, err, syscall.ENOSPC)
	broken.Store(false)
	eventually(t, func() bool { return f.Ready() == nil })
	f.requireQuarantined("k")
}

// TestRollbackSurvivesAPowerLoss fails a write of many frames after HEAD has named them, and
// then cuts the power at each sync of the healing.
func TestRollbackSurvivesAPowerLoss(t *testing.T) {
	var mu sync.Mutex
	var heads, failAt int // writes to HEAD
	var healing bool
	var survivors []*vfs.MemFS
	mem := vfs.NewCrashableMem()
	f := newFixture(t, sealByHand(Options{FS: &faultfs.FS{FS: mem, Hook: func(op faultfs.Op, name string, do func() error) error {
		mu.Lock()
		defer mu.Unlock()
		err := do()
		if op == faultfs.Write && mem.PathBase(name) == logdb.HeadName {
			heads++
		}
		if heads == failAt && failAt > 0 && !healing {
			healing, failAt = true, 0
			head, err := mem.OpenReadWrite(name, vfs.WriteCategoryUnspecified)
			assert.NoError(t, errors.Join(err, head.Sync(), head.Close())) // as the kernel may, at any time
			return syscall.EIO
		}
		if healing && op == faultfs.Sync {
			survivors = append(survivors, mem.CrashClone(vfs.CrashCloneCfg{}))
		}
		return err
	}}}))
	f.put("done", 0)
	// The disk is held while the claims queue up, so that they fail together. A single
	// frame would be overwritten by the next write anyway.
	mu.Lock()
	var claims sync.WaitGroup
	var late atomic.Int64
	claims.Go(func() { assert.NoError(t, f.shards[0].log.Mark(f.clock.Nanos())) })
	eventually(t, func() bool { return f.shards[0].log.Stalled() > 0 })
	for k := range 200 {
		claims.Go(func() {
			_, err := f.Claim(ctx, request(fmt.Sprint(k)))
			if err == nil { // it came after the healing
				late.Add(1)
			}
		})
	}
	eventually(t, func() bool { return f.held.attempts.Load() == 200 })
	failAt = heads + 2
	mu.Unlock()
	claims.Wait()
	eventually(t, func() bool { return f.recoveries.Load() > 0 && f.Ready() == nil })
	f.reopen()
	assert.Equal(t, 1+late.Load(), f.stats().Records, "the claims that failed are gone")

	mu.Lock()
	healing = false
	mu.Unlock()
	require.NotEmpty(t, survivors)
	for _, survivor := range survivors {
		after := newFixture(t, Options{FS: survivor, MustExist: true})
		after.requireReplay("done")
	}
}
