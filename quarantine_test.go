package idemkv

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/faultfs"
	"github.com/idemkv/idemkv/internal/storedir"
)

// Where in a table a bit is flipped.
func inResult(table []byte) int { return len(table) / 2 }
func inFooter(table []byte) int { return len(table) - 20 }

func incompressible(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

// largeEntry makes an entry's table stand out by its size.
const largeEntry = 20 << 10

// flipInLargeTable flips a bit in the newest table that holds a large entry.
func (f *fixture) flipInLargeTable(where func([]byte) int) {
	f.t.Helper()
	var newest string
	files := readTree(f.t, f.path)
	for name, data := range files {
		if filepath.Ext(name) == ".sst" && len(data) > largeEntry && !f.flipped[name] {
			newest = max(newest, name)
		}
	}
	require.NotEmpty(f.t, newest)
	data := files[newest]
	data[where(data)] ^= 1
	require.NoError(f.t, os.WriteFile(filepath.Join(f.path, newest), data, 0o600))
	if f.flipped == nil {
		f.flipped = map[string]bool{}
	}
	f.flipped[newest] = true
}

// flushAndFlip seals the log, has Pebble write it to tables, and reopens it with a flipped bit.
func (f *fixture) flushAndFlip(where func([]byte) int) {
	f.t.Helper()
	f.seal()
	f.reopen()
	require.NoError(f.t, f.Close())
	f.flipInLargeTable(where)
	f.start()
}

// acquireEndingABlock makes a claim that is large enough for the next entry to begin a block.
func (f *fixture) acquireEndingABlock(key string) Token {
	f.t.Helper()
	req := request(key)
	req.Reference = strings.Repeat("r", MaxReferenceBytes)
	return f.acquire(req)
}

// spoil completes a key in a segment of its own, and damages that segment.
func (f *fixture) spoil(key string, where func([]byte) int) {
	f.t.Helper()
	f.seal()
	require.NoError(f.t, f.Complete(ctx, f.acquireEndingABlock(key), Result{Body: incompressible(largeEntry)}))
	f.flushAndFlip(where)
}

func (f *fixture) requireQuarantined(key string) Record {
	f.t.Helper()
	req := request(key)
	for _, req.TakeOver = range []bool{false, true} {
		_, err := f.Claim(ctx, req)
		require.ErrorIs(f.t, err, ErrQuarantined, key)
		require.ErrorIs(f.t, err, ErrUnavailable)
		require.ErrorIs(f.t, err, ErrDamaged)
	}
	rec, err := f.Get(ctx, "merchant", key)
	require.ErrorIs(f.t, err, ErrQuarantined)
	require.Equal(f.t, StateQuarantined, rec.State)
	require.Equal(f.t, key, rec.Key)
	return rec
}

func finding(u Update) Investigator {
	return func(context.Context, Record) (Update, error) { return u, nil }
}

func (f *fixture) resolve(key string, u Update) {
	f.t.Helper()
	_, err := Resolve(ctx, f, f.requireQuarantined(key), finding(u), QuietPeriod(0))
	require.NoError(f.t, err)
}

// TestDamageIsConfined has each kind of reader be the first to meet a damaged block.
func TestDamageIsConfined(t *testing.T) {
	for name, meet := range map[string]func(*fixture){
		"Claim":   func(f *fixture) { f.requireQuarantined("damaged") },
		"Compact": func(f *fixture) { require.NoError(f.t, f.Compact(ctx)) },
		"Verify":  func(f *fixture) { require.ErrorIs(f.t, f.Verify(ctx, nil), ErrQuarantined) },
		"listing": func(f *fixture) {
			require.ElementsMatch(f.t, []string{"before", "damaged", "after"}, f.keys(f.Find(ctx, Query{})))
		},
		"lookup": func(f *fixture) {
			require.Equal(f.t, []string{"damaged"}, f.keys(f.Find(ctx, Query{RequestID: "req-damaged"})))
		},
		"Backup": func(f *fixture) {
			restored, report := f.restored(f.backup(), Options{EncryptionKey: f.given.EncryptionKey})
			assert.EqualValues(f.t, 1, report.Quarantined)
			assert.Equal(f.t, storedir.LatestFormat, restored.desc.Format)
			restored.requireQuarantined("damaged")
			restored.requireReplay("before")
			restored.requireReplay("after")
			assert.Equal(f.t, StateFree, restored.state("released"))
		},
	} {
		for _, key := range [][]byte{nil, testKey(1)} {
			t.Run(name, func(t *testing.T) {
				f := newFixture(t, sealByHand(Options{EncryptionKey: key}))
				f.put("before", 0)
				f.put("expired", time.Second)
				released := f.acquire(request("released"))
				tok := f.acquireEndingABlock("damaged")
				for _, a := range f.UpdateBatch(ctx, []TokenUpdate{
					{Token: tok, Update: Update{Kind: Complete, Result: Result{Body: incompressible(largeEntry)}}},
					{Token: released, Update: Update{Kind: Release}},
				}) {
					require.NoError(t, a.Err)
				}
				f.put("after", 0)
				f.flushAndFlip(inResult)
				f.time.Advance(time.Second)

				meet(f)
				assert.ErrorIs(t, f.Health(), ErrDamaged)
				assert.NotErrorIs(t, f.Health(), ErrUnavailable)
				assert.NoError(t, f.Ready())
				f.reopen() // Close stores the quarantine
				assert.ErrorIs(t, f.Health(), ErrQuarantined)
				assert.NoError(t, f.errUnconfined())
				assert.EqualValues(t, 1, f.stats().Quarantined)
				assert.Equal(t, []string{"damaged"}, f.keys(f.Find(ctx, Query{State: StateQuarantined})))
				f.requireReplay("before")
				f.requireReplay("after")
				_, err := f.Erase(ctx, "merchant", "before", "")
				require.NoError(t, errors.Join(err, f.Compact(ctx)))

				assert.Equal(t, []string{"req-damaged"}, f.requireQuarantined("damaged").RequestIDs)
				f.resolve("damaged", Update{Kind: Complete, Result: resultOf("damaged")})
				f.requireReplay("damaged")
				assert.NoError(t, errors.Join(f.Health(), f.Verify(ctx, nil)))
			})
		}
	}
}

func TestQuarantineEndsOnlyByResolveOrRetention(t *testing.T) {
	f := newFixture(t, sealByHand(Options{Retention: time.Hour}))
	f.spoil("settled", inResult)
	_, err := f.Update(ctx, f.acquire(request("open")), Update{Kind: Abandon, Checkpoint: incompressible(largeEntry)})
	require.NoError(t, err)
	f.flushAndFlip(inResult)
	assert.ErrorIs(t, f.Health(), ErrQuarantined, "Open reads the open records")
	f.requireQuarantined("settled")

	f.time.Advance(time.Hour - 1)
	report, err := Reconcile(ctx, f, nil, finding(Update{Kind: Void}))
	require.NoError(t, err)
	assert.Zero(t, report)
	f.resolve("settled", Update{}) // decides nothing
	req := request("open")
	req.TakeOver, req.IfAttempt = true, f.requireQuarantined("open").AttemptID()
	f.acquire(req) // an operator's command dies
	f.reopen()
	f.requireQuarantined("settled")

	f.time.Advance(1000 * time.Hour)
	f.tick()
	assert.Empty(t, f.keys(f.Indeterminate(ctx)))
	assert.Equal(t, StateFree, f.state("settled"))
	f.resolve("open", Update{Kind: Void})
	f.put("open", 0)
	assert.NoError(t, f.Health())
}

func TestInterruptedResolutionDoesNotShortenAQuarantine(t *testing.T) {
	f := newFixture(t, sealByHand(Options{IndeterminateRetention: time.Minute}))
	f.spoil("k", inResult)
	req := request("k")
	req.TakeOver, req.IfAttempt = true, f.requireQuarantined("k").AttemptID()
	rec, err := f.Update(ctx, f.acquire(req), Update{Kind: Abandon})
	require.NoError(t, err)
	assert.Equal(t, StateQuarantined, rec.State)
	f.time.Advance(DefaultRetention - 1)
	f.requireQuarantined("k")
}

func TestKeysWithoutANameAreQuarantinedByHash(t *testing.T) {
	f := newFixture(t, sealByHand(Options{}))
	f.put("given up", 0)
	require.NoError(t, f.Complete(ctx, f.acquire(request("k")), Result{Body: incompressible(largeEntry)}))
	f.flushAndFlip(inFooter)
	assert.Empty(t, f.requireQuarantined("k").Operation)
	f.put("innocent", 0)
	f.tick()
	f.reopen()

	f.resolve("k", Update{Kind: Complete, Result: resultOf("k")})
	f.requireReplay("k")
	f.requireQuarantined("given up")
	horizon, err := f.Horizon(ctx)
	require.NoError(t, err)
	assert.EqualValues(t, 1, horizon.Quarantined)
	for rec, err := range f.Find(ctx, Query{State: StateQuarantined}) {
		require.NoError(t, err)
		assert.Equal(t, QuarantineScope, rec.Scope)
		_, err = Resolve(ctx, f, rec, finding(Update{Kind: Complete}))
		require.ErrorIs(t, err, ErrInvalid, "that would free the real key")
		f.requireQuarantined("given up")
		rec, _ = f.Get(ctx, rec.Scope, rec.Key)
		_, err = Resolve(ctx, f, rec, finding(Update{Kind: Void}), QuietPeriod(0))
		require.NoError(t, err)
	}
	assert.NoError(t, f.Health())
}

func TestReadOnlyStoreConfinesDamage(t *testing.T) {
	f := newFixture(t, sealByHand(Options{}))
	f.spoil("k", inResult)
	f.given.ReadOnly = true
	f.reopen()
	before := readTree(t, f.path)
	seen := f.requireQuarantined("k")
	restored, _ := f.restored(f.backup(), Options{})
	restored.requireQuarantined("k")
	assert.Equal(t, before, readTree(t, f.path))

	f.given.ReadOnly = false
	f.reopen()
	_, err := Resolve(ctx, f, seen, finding(Update{Kind: Fail}))
	assert.NoError(t, err, "the attempt has the same name in the next process")
}

func TestDamageToTheActiveSegmentOfAnOpenStore(t *testing.T) {
	for _, key := range [][]byte{nil, testKey(1)} {
		f := newFixture(t, sealByHand(Options{EncryptionKey: key}))
		require.NoError(t, f.Complete(ctx, f.acquire(request("k")), Result{Body: incompressible(largeEntry)}))
		f.put("other", 0)
		require.NoError(t, f.shards[0].log.Scrub(ctx)) // writes the table
		f.flipInLargeTable(inResult)

		restored, _ := f.restored(f.backup(), Options{EncryptionKey: key})
		f.tick()
		f.reopen()
		for _, store := range []*fixture{f, restored} {
			store.requireQuarantined("k")
			store.requireReplay("other")
		}
	}
}

// Pebble would search such a block for minutes, and the test would time out.
func TestFlippedBitInALargeResult(t *testing.T) {
	f := newFixture(t, sealByHand(Options{}))
	require.NoError(t, f.Complete(ctx, f.acquire(request("k")), Result{Body: incompressible(4 << 20)}))
	f.flushAndFlip(inResult)
	_, err := f.Claim(ctx, request("k"))
	require.ErrorIs(t, err, ErrQuarantined)
	assert.ErrorContains(t, f.Health(), "fails its checksum")
}

func TestOnlyAnIOErrorThatLastsIsDamage(t *testing.T) {
	var bad atomic.Pointer[string]
	opts := sealByHand(Options{FS: &faultfs.FS{FS: disk.OS, Hook: faultfs.Before(func(op faultfs.Op, name string) error {
		if table := bad.Load(); table != nil && op == faultfs.Read && strings.HasSuffix(name, *table) {
			return fmt.Errorf("read %s: %w", name, syscall.EIO)
		}
		return nil
	})}})
	opts.tuning.ioErrorPatience = time.Nanosecond
	t.Chdir(t.TempDir())
	f := newFixture(t, opts)
	f.anchor("read by Open")
	require.NoError(t, f.Complete(ctx, f.acquire(request("k")), Result{Body: incompressible(largeEntry)}))
	f.seal()
	f.reopen()
	for _, lasts := range []bool{false, true} {
		f.reopen()
		for name, data := range readTree(t, f.path) {
			if filepath.Ext(name) == ".sst" && len(data) > largeEntry {
				bad.Store(&name)
			}
		}
		_, err := f.Claim(ctx, request("k"))
		require.ErrorIs(t, err, syscall.EIO)
		require.NotErrorIs(t, err, ErrDamaged)
		if !lasts {
			bad.Store(nil)
		}
		f.tick()
		assert.Empty(t, f.shards[0].log.Suspects())
		if lasts {
			f.requireQuarantined("k")
		} else {
			assert.Equal(t, StateCompleted, f.state("k"))
		}
	}
}

func TestRestoreKeepsTheAttemptsOfADamagedSegment(t *testing.T) {
	opts := Options{IndeterminateRetention: time.Hour}
	f := newFixture(t, sealByHand(opts))
	f.acquireEndingABlock("intact")
	_, err := f.Update(ctx, f.acquireEndingABlock("unreadable"), Update{Kind: Renew, Checkpoint: incompressible(largeEntry)})
	require.NoError(t, err)
	require.NoError(t, f.shards[0].log.Scrub(ctx))
	f.flipInLargeTable(inResult)
	backup := f.backup()
	f.time.Advance(2 * time.Hour)
	restored, _ := f.restored(backup, opts)
	assert.Equal(t, StateIndeterminate, restored.state("intact"))
	restored.requireQuarantined("unreadable")
}

func TestStandInMatchesALaterUseOfItsKey(t *testing.T) {
	f := newFixture(t, sealByHand(Options{}))
	first := request("k")
	first.Operation = strings.Repeat("o", MaxOperationBytes) // fills a block
	require.NoError(t, f.Release(ctx, f.acquire(first)))
	require.NoError(t, f.Complete(ctx, f.acquire(request("k")), Result{Body: incompressible(largeEntry)}))
	f.flushAndFlip(inResult)
	f.requireQuarantined("k")
}
