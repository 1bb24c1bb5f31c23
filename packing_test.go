package idemkv

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/faultfs"
	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/pack"
)

// putBatch completes the keys from first up to end, in a segment of their own.
func (f *fixture) putBatch(first, end int, retention time.Duration) {
	f.t.Helper()
	var reqs []Request
	for k := first; k < end; k++ {
		reqs = append(reqs, request(fmt.Sprint(k)))
		reqs[len(reqs)-1].Retention = retention
	}
	var updates []TokenUpdate
	for _, a := range f.ClaimBatch(ctx, reqs) {
		require.NoError(f.t, a.Err)
		updates = append(updates, TokenUpdate{Token: a.Token, Update: Update{Kind: Complete, Result: resultOf(a.Record.Key)}})
	}
	for _, a := range f.UpdateBatch(ctx, updates) {
		require.NoError(f.t, a.Err)
	}
	f.seal()
}

func (f *fixture) requireReplays(first, end int) {
	f.t.Helper()
	for k := first; k < end; k++ {
		f.requireReplay(fmt.Sprint(k))
	}
}

func (f *fixture) packFiles() []string {
	names, err := filepath.Glob(filepath.Join(f.path, "shard-*", "index", "*"))
	require.NoError(f.t, err)
	return names
}

func TestOldKeysArePackedAndMerged(t *testing.T) {
	skipUnderRace(t)
	for _, opts := range []Options{{}, {Shards: 2, EncryptionKey: testKey(1)}, {tuning: tuning{hashMask: 1<<40 - 1<<16}}} { // the last has many pages in one stripe
		opts.tuning.tableRecords = 1000
		f := newFixture(t, sealByHand(opts))
		open := f.acquire(request("open"))
		const rounds, each = 20, 500
		for i := range rounds {
			f.putBatch(i*each, (i+1)*each, 0)
			f.tick()
			require.LessOrEqual(t, f.held.records.Load(), int64(2000))
			require.LessOrEqual(t, len(f.shards[0].packed.Packs()), 3)
		}
		for range 2 {
			f.requireReplays(0, rounds*each)
			assert.EqualValues(t, rounds*each+1, f.stats().Records)
			assert.Len(t, f.keys(f.Find(ctx, Query{})), rounds*each+1)
			assert.NoError(t, f.Verify(ctx, nil))
			f.reopen()
		}
		require.NoError(t, f.Complete(ctx, open, resultOf("open")))

		f.time.Advance(DefaultRetention)
		f.tick()
		f.tick()
		assert.Zero(t, f.stats().Records)
		assert.Len(t, f.packFiles(), len(f.shards), "only the catalogs are left")
		f.put("0", 0)
	}
}

func TestOpenReadsNoSummaryOfAPackedSegment(t *testing.T) {
	var reads atomic.Int64
	f := newFixture(t, packEagerly(sealByHand(Options{FS: &faultfs.FS{FS: vfs.NewMem(), Hook: faultfs.Before(func(op faultfs.Op, name string) error {
		if op == faultfs.Read && !strings.Contains(name, "MANIFEST") {
			reads.Add(1)
		}
		return nil
	})}})))
	readsToOpen := func(segments int) int64 {
		for range segments {
			n := int(f.stats().Records)
			f.putBatch(n, n+20, 0)
		}
		require.NoError(t, f.tendIndex(ctx))
		f.reopen()
		reads.Store(0)
		f.reopen()
		return reads.Load()
	}
	few := readsToOpen(5)
	assert.Less(t, readsToOpen(100), 2*few)

	require.NoError(t, f.tendIndex(ctx))
	reads.Store(0)
	for k := range 1000 {
		f.acquire(request(fmt.Sprint("new", k)))
	}
	assert.Less(t, reads.Load(), int64(20), "a new key reads nothing")
}

func TestPackedEntryThatIsReplacedStaysSo(t *testing.T) {
	for _, forget := range []bool{false, true} {
		f := newFixture(t, packEagerly(sealByHand(Options{})))
		f.anchor("ballast")
		f.put("erased", 0)
		f.put("reused", time.Second)
		f.anchor("more")
		f.tick()
		for range 3 { // into the cache
			f.requireReplay("erased")
		}
		_, err := f.Erase(ctx, "merchant", "erased", "")
		require.NoError(t, err)
		f.time.Advance(time.Second)
		require.NoError(t, f.Release(ctx, f.acquire(request("reused"))))
		f.time.Advance(-time.Second)

		for range 3 {
			_, err = f.Claim(ctx, request("erased"))
			assert.ErrorIs(t, err, ErrNoResult)
			assert.Equal(t, StateFree, f.state("reused"))
			f.anchor(fmt.Sprint("later", f.stats().Records))
			f.time.Advance(time.Second) // nothing is packed while the clock is behind
			f.tick()
			f.time.Advance(-time.Second)
			require.NoError(t, f.Close())
			if forget {
				require.NoError(t, os.RemoveAll(filepath.Join(f.path, "shard-00", "index")))
			}
			f.start()
		}
	}
}

func TestCacheForgetsAnEntryThatHasLeftThePacks(t *testing.T) {
	f := newFixture(t, packEagerly(sealByHand(Options{FS: vfs.NewMem()})))
	f.putBatch(0, 2, time.Second)
	require.NoError(t, f.tendIndex(ctx))
	for range 3 {
		f.requireReplay("0")
	}
	f.time.Advance(time.Second)
	f.tick()
	f.tick()
	require.Empty(t, f.shards[0].packed.Packs())
	f.acquire(request("0"))
	assert.Equal(t, StateInFlight, f.state("0"))
}

func TestDamagedIndexIsRebuilt(t *testing.T) {
	for _, key := range [][]byte{nil, testKey(1)} {
		f := newFixture(t, packEagerly(sealByHand(Options{EncryptionKey: key})))
		f.putBatch(0, 300, 0)
		f.tick()
		random := seeded(0)
		for i := range rounds(12, 300) {
			require.NoError(t, f.Close())
			files := f.packFiles()
			require.Len(t, files, 2)
			name := files[i%2]
			data, err := os.ReadFile(name)
			require.NoError(t, err)
			switch i / 2 {
			case 0:
				require.NoError(t, os.Remove(name))
			case 1:
				require.NoError(t, os.Truncate(name, int64(len(data)/2)))
			default:
				require.NoError(t, os.WriteFile(name, flipped(data, random.IntN(8*len(data))), 0o600))
			}
			f.start()
			for k := range 300 {
				_, err := f.Claim(ctx, request(fmt.Sprint(k)))
				require.True(t, errors.Is(err, ErrCompleted) || errors.Is(err, ErrUnavailable) && errors.Is(err, pack.ErrUnreadable) && f.Health() != nil, err)
			}
			f.tick()
			f.requireReplays(0, 300)
			require.NoError(t, errors.Join(f.Health(), f.Verify(ctx, nil)))
		}
	}
}

func TestOpenPacksALargeLogInBoundedMemory(t *testing.T) {
	var full atomic.Bool
	f := newFixture(t, sealByHand(Options{FS: &faultfs.FS{FS: vfs.NewMem(), Hook: faultfs.Before(func(op faultfs.Op, name string) error {
		if full.Load() && op == faultfs.Write && strings.HasSuffix(name, ".pack") {
			return syscall.ENOSPC
		}
		return nil
	})}}))
	for i := range 20 {
		f.putBatch(i*100, (i+1)*100, 0)
	}
	f.given.tuning.tableRecords = 200
	full.Store(true)
	f.reopen()
	f.requireReplays(0, 2000) // from memory, since there is no room for packs
	full.Store(false)
	f.reopen()
	assert.LessOrEqual(t, f.held.records.Load(), int64(500))
	f.requireReplays(0, 2000)

	restored, report := f.restored(f.backup(), Options{tuning: f.given.tuning})
	assert.EqualValues(t, 2000, report.Records)
	assert.LessOrEqual(t, restored.held.records.Load(), int64(500))
	restored.requireReplays(0, 2000)
}

func TestPacksOfAnEncryptedStoreShowNoHash(t *testing.T) {
	for _, key := range [][]byte{nil, testKey(1)} {
		f := newFixture(t, packEagerly(sealByHand(Options{EncryptionKey: key})))
		f.putBatch(0, 10, 0)
		f.tick()
		local, shown := index.Local(f.hashOf("merchant", "0")), false
		for _, name := range f.packFiles() {
			data, err := os.ReadFile(name)
			require.NoError(t, err)
			shown = shown || strings.Contains(string(data), string([]byte{byte(local), byte(local >> 8), byte(local >> 16), byte(local >> 24)}))
		}
		assert.Equal(t, key == nil, shown)
	}
}

func TestKeysWrittenAfterTheClockWentBackStay(t *testing.T) {
	for name, opts := range map[string]Options{"unpacked": {}, "packed": packEagerly(Options{})} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, sealByHand(opts))
			f.time.Advance(365 * 24 * time.Hour)
			f.put("glitch", 0)
			f.seal()
			f.time.Advance(-365 * 24 * time.Hour)
			f.putBatch(0, 10, 0)
			f.requireReplays(0, 10)
			_ = f.tendIndex(ctx) // refuses
			_, err := f.Claim(ctx, request("0"))
			assert.ErrorIs(t, err, ErrCompleted, "a key that was completed a moment ago looks new")
			f.reopen()
			_, err = f.Claim(ctx, request("1"))
			assert.ErrorIs(t, err, ErrCompleted, "after a restart")
		})
	}
}

func TestChangesAfterTheCheckpointCount(t *testing.T) {
	for name, opts := range map[string]Options{"unpacked": {}, "packed": packEagerly(Options{})} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, sealByHand(opts))
			var open []Token
			for k := range 100 {
				open = append(open, f.acquire(request(fmt.Sprint("open", k))))
				_, err := f.Update(ctx, open[k], Update{Kind: Renew, Checkpoint: make([]byte, 16<<10)})
				require.NoError(t, err)
			}
			f.seal()
			f.putBatch(0, 10, 0)
			require.NoError(t, f.tendIndex(ctx))
			for _, tok := range open {
				_, err := f.Update(ctx, tok, Update{Kind: Void})
				require.NoError(t, err)
			}
			for k := range 10 {
				_, err := f.Erase(ctx, "merchant", fmt.Sprint(k), "")
				require.NoError(t, err)
			}
			f.reopen()
			assert.EqualValues(t, 10, f.stats().Records)
			for range 5 {
				f.time.Advance(10 * DefaultRetention)
				f.tick()
			}
			assert.Zero(t, f.stats().Records)
			assert.Less(t, f.logBytes(), int64(1<<20), "an empty store keeps a dead segment")
		})
	}
}

func TestSweptEntryLeavesTheCache(t *testing.T) {
	for name, opts := range map[string]Options{"unpacked": {}, "packed": packEagerly(Options{})} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, sealByHand(opts))
			f.putBatch(0, 2, time.Second)
			require.NoError(t, f.tendIndex(ctx))
			for range 3 {
				f.requireReplay("0")
			}
			f.time.Advance(time.Second)
			require.NoError(t, f.Compact(ctx))
			f.time.Advance(-time.Second)
			assert.Equal(t, StateFree, f.state("1"))
			assert.Equal(t, StateFree, f.state("0"))
		})
	}
}

// The claims were replaced before the checkpoint, by a segment that it does not cover.
func TestChangesBeforeTheCheckpointCountOnce(t *testing.T) {
	f := newFixture(t, packEagerly(sealByHand(Options{})))
	var open []Token
	for k := range 10 {
		open = append(open, f.acquire(request(fmt.Sprint("open", k))))
	}
	f.putBatch(0, 10, 0)
	for _, token := range open {
		require.NoError(t, f.Complete(ctx, token, resultOf(token.Key())))
	}
	require.NoError(t, f.tendIndex(ctx))
	require.EqualValues(t, 20, f.stats().Records)
	f.reopen()
	f.requireReplays(0, 10)
	assert.EqualValues(t, 20, f.stats().Records)
}
