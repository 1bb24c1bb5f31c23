package idemkv

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/faultfs"
)

func bothHashes(t *testing.T, test func(t *testing.T, opts Options)) {
	t.Run("distinct hashes", func(t *testing.T) { test(t, small(Options{FS: vfs.NewMem()})) })
	t.Run("colliding hashes", func(t *testing.T) {
		test(t, small(Options{FS: vfs.NewMem(), tuning: tuning{hashMask: collide}}))
	})
}

func (f *fixture) logBytes() int64 { return sum(f.shards[0].log.Segments()).Bytes }

func (f *fixture) fileBytes() (total int) {
	for _, data := range readTree(f.t, f.path) {
		total += len(data)
	}
	return total
}

func (f *fixture) onDisk(text string) bool {
	for _, data := range readTree(f.t, f.path) {
		if bytes.Contains(data, []byte(text)) {
			return true
		}
	}
	return false
}

func (f *fixture) putMany(prefix string, n, size int) {
	f.t.Helper()
	reqs, updates := make([]Request, n), make([]TokenUpdate, n)
	for i := range reqs {
		reqs[i] = request(fmt.Sprint(prefix, i))
	}
	for i, answer := range f.ClaimBatch(ctx, reqs) {
		require.NoError(f.t, answer.Err)
		updates[i] = TokenUpdate{Token: answer.Token, Update: Update{Kind: Complete, Result: Result{Body: make([]byte, size)}}}
	}
	for _, answer := range f.UpdateBatch(ctx, updates) {
		require.NoError(f.t, answer.Err)
	}
}

func TestIdleStoreReturnsDiskAndMemoryByItself(t *testing.T) {
	for _, keys := range []int{3, 60_000} {
		t.Run(fmt.Sprint(keys, " keys"), func(t *testing.T) {
			f := newFixture(t, Options{Retention: time.Second})
			stuck := f.acquire(request("stuck"))
			f.putMany("k", keys, 600)
			f.time.Advance(time.Second)
			eventually(t, func() bool { s := f.stats(); return s.Records == 1 && f.logBytes() == s.LiveBytes })
			f.compacting <- struct{}{} // the pass is over, and no other starts

			stats := f.stats()
			assert.EqualValues(t, keys, stats.Expired)
			assert.LessOrEqual(t, stats.IndexBytes, int64(100<<10))
			assert.Less(t, f.fileBytes(), 400<<10)
			assert.Less(t, stats.DiskBytes, int64(400<<10))
			assert.Zero(t, stats.RewrittenBytes)
			assert.NoError(t, f.Complete(ctx, stuck, Result{}))
		})
	}
}

func TestSteadySize(t *testing.T) {
	soak := func(t *testing.T, retentionOf func(i int) time.Duration) (worst, copies float64) {
		opts := small(Options{FS: vfs.NewMem(), Retention: 10 * time.Second})
		opts.tuning.segmentBytes = 1 << 20
		f := newFixture(t, opts)
		f.acquire(request("stuck"))
		const seconds, rate = 400, 20
		for i := range seconds * rate {
			req := request(fmt.Sprint(i))
			req.Retention = retentionOf(i)
			require.NoError(t, f.Complete(ctx, f.acquire(req), Result{Body: make([]byte, 16<<10)}))
			if i%rate == rate-1 {
				f.time.Advance(time.Second)
				f.tick()
				worst = max(worst, float64(f.logBytes()-2<<20)/float64(f.stats().LiveBytes))
			}
		}
		assert.Zero(t, f.stats().RewrittenBytes)
		assert.Equal(t, StateIndeterminate, f.state("stuck"))
		return worst, float64(f.stats().Writes)/(seconds*rate) - 2
	}
	t.Run("one retention", func(t *testing.T) {
		worst, copies := soak(t, func(int) time.Duration { return 0 })
		assert.Less(t, worst, 1.05)
		assert.Less(t, copies, 0.01)
	})
	t.Run("a tenth lives 30 times longer", func(t *testing.T) {
		worst, copies := soak(t, func(i int) time.Duration { return time.Duration(1-min(i%10, 1)) * 300 * time.Second })
		assert.Less(t, worst, 2.05)
		assert.Less(t, copies, 1.0)
	})
}

// mixedLog leaves survivors of every kind among expired records, and returns the token of "open".
func (f *fixture) mixedLog() Token {
	open := f.acquire(request("open"))
	require.NoError(f.t, f.Abandon(ctx, f.acquire(request("abandoned"))))
	f.put("reused", time.Second)
	for k := range 30 {
		f.put(fmt.Sprint("short", k), time.Second)
		if k%3 == 0 {
			f.put(fmt.Sprint("long", k/3), 0)
		}
	}
	require.NoError(f.t, f.Release(ctx, f.acquire(request("released"))))
	f.time.Advance(time.Second)
	return open
}

func (f *fixture) requireSurvivors() {
	f.t.Helper()
	for k := range 10 {
		f.requireReplay(fmt.Sprint("long", k))
	}
	require.Equal(f.t, StateIndeterminate, f.state("abandoned"))
	require.Equal(f.t, StateFree, f.state("released"))
	require.Equal(f.t, StateFree, f.state("short0"))
}

func TestRestartAtEveryStepOfACompaction(t *testing.T) {
	bothHashes(t, func(t *testing.T, opts Options) {
		fs := vfs.NewCrashableMem()
		var mu sync.Mutex
		var images []*vfs.MemFS
		var compacting atomic.Bool
		opts.FS = &faultfs.FS{FS: fs, Hook: func(op faultfs.Op, _ string, do func() error) error {
			mu.Lock()
			defer mu.Unlock()
			if compacting.Load() && (op == faultfs.Sync || op == faultfs.Remove) {
				images = append(images, fs.CrashClone(vfs.CrashCloneCfg{}))
			}
			return do()
		}}
		f := newFixture(t, opts)
		open := f.mixedLog()
		compacting.Store(true)
		require.NoError(t, f.Compact(ctx))
		require.NoError(t, f.Close())

		require.Greater(t, len(images), 20)
		for _, image := range images {
			f.given.FS = image
			f.start()
			f.requireSurvivors()
			require.NoError(t, f.Complete(ctx, open, resultOf("open")))
			require.NoError(t, f.Compact(ctx))
			f.requireSurvivors()
			require.EqualValues(t, 12, f.stats().Records)
			require.NoError(t, f.Close())
		}
	})
}

func TestWritesBetweenTheStepsOfACompactionWin(t *testing.T) {
	bothHashes(t, func(t *testing.T, opts Options) {
		for target, reached := 0, true; reached; target++ {
			var f *fixture
			var open Token
			var writer sync.WaitGroup
			step := 0
			reached, opts.FS = false, vfs.NewMem()
			opts.tuning.compactionStep = func(name string) {
				if step++; step-1 != target {
					return
				}
				reached = true
				writer.Go(func() {
					f.put("reused", 0)
					assert.NoError(t, f.Complete(ctx, open, resultOf("open")))
					_, err := f.Erase(ctx, "merchant", "long9", "")
					assert.NoError(t, err)
				})
				if name != "copying" { // where compaction holds keys, and the writer has to wait
					writer.Wait()
				}
			}
			f = newFixture(t, opts)
			open = f.mixedLog()
			require.NoError(t, f.Compact(ctx))
			writer.Wait()
			for pass := 0; reached && pass < 2; pass++ {
				f.requireReplay("reused")
				f.requireReplay("open")
				_, err := f.Claim(ctx, request("long9"))
				require.ErrorIs(t, err, ErrNoResult)
				f.reopen()
			}
			require.NoError(t, f.Close())
		}
	})
}

func TestReadersFollowRecordsThatMove(t *testing.T) {
	bothHashes(t, func(t *testing.T, opts Options) {
		f := newFixture(t, opts)
		const keys = 6
		for k := range keys { // too large for the cache, so that every read goes to the log
			require.NoError(t, f.Complete(ctx, f.acquire(request(fmt.Sprint(k))), Result{Body: make([]byte, 20<<10)}))
		}
		var readers sync.WaitGroup
		var done atomic.Bool
		for range 3 {
			readers.Go(func() {
				for k := 0; !done.Load(); k++ {
					_, err := f.Claim(ctx, request(fmt.Sprint(k%keys)))
					assert.ErrorIs(t, err, ErrCompleted)
					assert.Len(t, f.keys(f.Find(ctx, Query{RequestID: fmt.Sprint("req-", k%keys)})), 1)
					assert.Len(t, f.keys(f.Find(ctx, Query{Until: epoch.Add(time.Nanosecond)})), keys)
				}
			})
		}
		for range 15 {
			f.time.Advance(time.Second)
			f.put("last", time.Second)
			f.time.Advance(time.Second)
			require.NoError(t, f.Compact(ctx))
		}
		done.Store(true)
		readers.Wait()
	})
}

// TestCallWhosePositionIsDropped holds a call in its read of a colliding key, with
// further positions in hand, while compaction drops them.
func TestCallWhosePositionIsDropped(t *testing.T) {
	for name, call := range map[string]func(*fixture, Token){
		"a reader looks again": func(f *fixture, _ Token) { f.requireReplay("wanted") },
		"a writer passes over": func(f *fixture, tok Token) { assert.NoError(t, f.Complete(ctx, tok, Result{})) },
	} {
		t.Run(name, func(t *testing.T) {
			var hold atomic.Bool
			held, resume := make(chan struct{}), make(chan struct{})
			opts := small(Options{tuning: tuning{hashMask: (1<<40 - 1) &^ 15}}) // one tag, but reservations of their own
			opts.FS = &faultfs.FS{FS: vfs.NewMem(), Hook: faultfs.Before(func(op faultfs.Op, _ string) error {
				if op == faultfs.Read && hold.CompareAndSwap(true, false) {
					close(held)
					<-resume
				}
				return nil
			})}
			f := newFixture(t, opts)
			first, open := request("first"), request("open")
			for open.Key == "open" || slices.ContainsFunc([]string{"read by Open", "first", "wanted", "last"}, func(key string) bool {
				return f.hashOf("merchant", key) == f.hashOf("merchant", open.Key)
			}) {
				open.Key += "+"
			}
			first.Retention = time.Second
			f.put("read by Open", time.Second)
			f.seal()
			require.NoError(t, f.Complete(ctx, f.acquire(first), Result{Body: make([]byte, 20<<10)}))
			f.put("wanted", 0)
			f.put("last", time.Second)
			require.NoError(t, f.shards[0].log.Seal(0))
			tok := f.acquire(open)
			f.reopen()

			var caller sync.WaitGroup
			hold.Store(true)
			caller.Go(func() { call(f, tok) })
			<-held
			f.time.Advance(time.Second)
			oldest := f.shards[0].log.Segments()[0].Segment
			f.tick()
			require.Equal(t, oldest+3, f.shards[0].log.Segments()[0].Segment)
			close(resume)
			caller.Wait()
		})
	}
}

func TestSweptKeyStaysOutWhenTheClockGoesBack(t *testing.T) {
	f := newFixture(t, small(Options{FS: vfs.NewMem()}))
	f.putMany("ballast", 20, 64<<10) // keeps the log from being dropped
	f.put("k", time.Minute)
	require.NoError(t, f.Compact(ctx))
	f.time.Advance(time.Minute)
	f.tick()
	require.EqualValues(t, 1, f.stats().Expired)

	f.time.Advance(-time.Minute)
	tok := f.acquire(request("k"))
	f.reopen()
	assert.Equal(t, StateInFlight, f.state("k"))
	assert.EqualValues(t, 21, f.stats().Records)
	assert.NoError(t, f.Complete(ctx, tok, Result{}))
}

func TestIndeterminateRecordsExpireOnlyByOption(t *testing.T) {
	f := newFixture(t, small(Options{FS: vfs.NewMem()}))
	f.acquire(request("for ever"))
	f.given.IndeterminateRetention = time.Hour
	f.reopen()
	f.acquire(request("mortal"))
	f.time.Advance(DefaultLease + time.Hour - 1)
	require.NoError(t, f.Compact(ctx))
	assert.Equal(t, StateIndeterminate, f.state("mortal"))
	f.time.Advance(1)
	f.tick()
	assert.Equal(t, []string{"for ever"}, f.keys(f.Indeterminate(ctx)))
	assert.EqualValues(t, 1, f.stats().Records)
}

func TestRecordLimit(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem(), MaxRecords: 100, tuning: tuning{manualCompaction: true}})
	f.putMany("long", 97, 100)
	f.put("short", time.Minute)
	open, stuck := f.acquire(request("open")), request("stuck")
	f.acquire(stuck)

	_, err := f.Claim(ctx, request("new"))
	require.ErrorIs(t, err, ErrUnavailable)
	require.ErrorIs(t, err, ErrFull)
	assert.ErrorContains(t, f.Health(), "MaxRecords, 100")
	f.requireReplay("short")
	assert.NoError(t, f.Complete(ctx, open, Result{}))
	f.tick()
	assert.EqualValues(t, 100, f.stats().Records, "nothing live is evicted")

	f.time.Advance(time.Minute)
	stuck.TakeOver = true
	f.acquire(stuck)
	f.tick()
	require.NoError(t, f.Health())
	f.put("new", 0)
}

func TestDefaultFreeFloor(t *testing.T) {
	for volume, floor := range map[int64]int64{64 << 20: 16 << 20, 1e9: 128 << 20, 100e9: 2e9, 10e12: 8 << 30} {
		var space diskSpace
		space.volume.Store(volume)
		assert.Equal(t, floor, space.defaultFloor())
	}
}

func TestErasedBytesLeaveWithCompact(t *testing.T) {
	f := newFixture(t, Options{FS: disk.OS, IndeterminateRetention: time.Minute, tuning: tuning{manualCompaction: true}})
	const result, checkpoint = "Zq7#kW2!xR9v", "mB4%tL8&jY3c" // compression leaves these as they are
	f.putMany("before", 1000, 10<<10)
	tok := f.acquire(request("k"))
	_, err := f.Update(ctx, tok, Update{Kind: Renew, Checkpoint: []byte(checkpoint)})
	require.NoError(t, err)
	require.NoError(t, f.Complete(ctx, tok, Result{Body: []byte(result)}))
	f.putMany("after", 1000, 10<<10) // the secret is now in a table and in a spare WAL
	require.True(t, f.onDisk(result) && f.onDisk(checkpoint))

	_, err = f.Erase(ctx, "merchant", "k", "")
	require.NoError(t, err)
	require.NoError(t, f.Compact(ctx))
	assert.False(t, f.onDisk(result) || f.onDisk(checkpoint))
	f.reopen()
	_, err = f.Claim(ctx, request("k"))
	assert.ErrorIs(t, err, ErrCompleted)
	assert.ErrorIs(t, err, ErrNoResult)
	assert.EqualValues(t, 2001, f.stats().Records)

	_, err = f.Update(ctx, f.acquire(request("open")), Update{Kind: Abandon, Checkpoint: []byte(checkpoint)})
	require.NoError(t, err)
	require.True(t, f.onDisk(checkpoint))
	f.time.Advance(time.Minute)
	require.NoError(t, f.Compact(ctx))
	assert.False(t, f.onDisk(checkpoint), "an expired open record leaves too")
}
