package idemkv

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (f *fixture) backup() []byte {
	f.t.Helper()
	var backup bytes.Buffer
	_, err := f.Backup(ctx, &backup)
	require.NoError(f.t, err)
	return backup.Bytes()
}

// restored returns a fixture on the same clock, with the store in backup.
func (f *fixture) restored(backup []byte, opts Options) (*fixture, Restored) {
	f.t.Helper()
	opts.FS, opts.Now = vfs.NewMem(), f.time.Now
	report, err := Restore(ctx, bytes.NewReader(backup), "store", opts)
	require.NoError(f.t, err)
	r := &fixture{t: f.t, path: "store", given: opts, time: f.time}
	r.start()
	f.t.Cleanup(func() { _ = r.Close() })
	return r, report
}

func TestBackupUnderLoadHoldsAllThatWasAcknowledged(t *testing.T) {
	f := newFixture(t, small(Options{FS: vfs.NewMem(), Shards: 2}))
	var acknowledged [4]atomic.Int64
	var load sync.WaitGroup
	var done atomic.Bool
	for w := range acknowledged {
		load.Go(func() {
			for n := int64(0); !done.Load(); n++ {
				for n > 10*acknowledged[0].Load() && !done.Load() { // or the compactor would never catch up
					time.Sleep(time.Millisecond)
				}
				f.put(fmt.Sprint(w, "/", n), 0)
				acknowledged[w].Store(n + 1)
				f.put(fmt.Sprint(w, "/short/", n), time.Millisecond)
				if w == 0 {
					f.time.Advance(time.Millisecond)
					assert.NoError(t, f.Compact(ctx))
				}
			}
		})
	}
	var backups [][]byte
	var before [][len(acknowledged)]int64
	for round := range int64(5) {
		eventually(t, func() bool { return acknowledged[0].Load() > round })
		before = append(before, [len(acknowledged)]int64{})
		for w := range acknowledged {
			before[round][w] = acknowledged[w].Load()
		}
		backups = append(backups, f.backup())
	}
	done.Store(true)
	load.Wait()

	for round, backup := range backups {
		r, _ := f.restored(backup, Options{})
		require.NoError(t, r.Verify(ctx, nil))
		assert.Zero(t, r.stats().InFlight)
		for w, count := range before[round] {
			for n := range count {
				r.requireReplay(fmt.Sprint(w, "/", n))
			}
		}
	}
}

func TestRestoreSaysWhatItForgot(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem(), IndeterminateRetention: time.Minute})
	f.put("done", 0)
	tok := f.acquire(request("running"))
	backup := f.backup()
	f.time.Advance(time.Hour) // by when "running" would have expired

	r, report := f.restored(backup, Options{})
	gap := Gap{From: epoch, To: epoch.Add(time.Hour)}
	assert.Equal(t, Restored{Forgotten: gap, Records: 2, Indeterminate: 1}, report)
	assert.ErrorIs(t, r.Release(ctx, tok), ErrStale, "someone may have taken over and charged since the backup")
	claim, err := r.Claim(ctx, request("running"))
	assert.ErrorIs(t, err, ErrIndeterminate)
	assert.True(t, claim.Record.Restored)
	horizon, err := r.Horizon(ctx)
	require.NoError(t, err)
	assert.Equal(t, []Gap{gap}, horizon.Gaps)
}

func TestBadRestoresLeaveNothingThatOpens(t *testing.T) {
	f := newFixture(t, Options{})
	f.put("k", 0)
	backup := f.backup()
	flipped := slices.Clone(backup)
	flipped[bytes.Index(backup, resultOf("k").Body)] ^= 1

	dir := filepath.Join(t.TempDir(), "restored")
	_, err := Restore(ctx, bytes.NewReader([]byte("\x1f\x8b something else")), dir, Options{})
	require.ErrorIs(t, err, ErrInvalid)
	assert.NoDirExists(t, dir)
	for _, bad := range [][]byte{backup[:len(backup)-1], backup[:len(backup)/2+60], flipped, append(slices.Clone(backup), 0)} {
		_, err := Restore(ctx, bytes.NewReader(bad), dir, Options{})
		require.ErrorIs(t, err, ErrDamaged)
		_, err = Open(dir, Options{})
		require.ErrorContains(t, err, "did not finish")
	}
	_, err = Restore(ctx, bytes.NewReader(backup), dir, Options{})
	require.NoError(t, err)
	_, err = Restore(ctx, bytes.NewReader(backup), dir, Options{})
	require.ErrorContains(t, err, "already holds a store")

	file := filepath.Join(t.TempDir(), "backup")
	require.NoError(t, os.WriteFile(file, backup, 0o600))
	for _, path := range []string{file, filepath.Dir(file)} {
		_, err = Open(path, Options{})
		assert.ErrorIs(t, err, ErrNotStore)
	}
}

func TestStalledBackupDoesNotHoldUpClose(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	f.putMany("k", 100, 40<<10)
	r, w := io.Pipe()
	failed := make(chan error)
	go func() {
		_, err := f.Backup(ctx, w)
		w.CloseWithError(err)
		failed <- err
	}()
	_, err := r.Read(make([]byte, 1))
	require.NoError(t, err)
	require.NoError(t, f.Close())
	_, _ = io.Copy(io.Discard, r)
	assert.ErrorIs(t, <-failed, ErrClosed)
}

func TestARestoredRecordTakesNoStepThatItMayHaveLost(t *testing.T) {
	f := newFixture(t, small(Options{FS: vfs.NewMem()}))
	req, charges := request("k"), 0
	req.Resume = true
	var backup []byte
	fulfil := func(ctx context.Context, a *Attempt) (int, error) {
		if _, err := Step(ctx, a, "reserve", func(context.Context) (int, error) { return 0, nil }); err != nil {
			return 0, err
		}
		if backup == nil {
			backup = f.backup()
		}
		charge, err := Step(ctx, a, "charge", func(context.Context) (int, error) { charges++; return charges, nil })
		if err != nil {
			err = a.Fail(err) // which must not be believed
		}
		return charge, err
	}
	_, _, err := DoValue(ctx, f, req, fulfil)
	require.NoError(t, err)

	r, _ := f.restored(backup, Options{})
	for _, req.TakeOver = range []bool{false, true} {
		_, _, err = DoValue(ctx, r, req, fulfil)
		require.ErrorIs(t, err, ErrIndeterminate)
	}
	rec, err := r.Get(ctx, req.Scope, req.Key)
	require.NoError(t, err)
	_, err = Resolve(ctx, r, rec, func(context.Context, Record) (Update, error) { return Update{Kind: Void}, nil }, QuietPeriod(0))
	require.ErrorContains(t, err, "may lack steps")
	_, err = Resolve(ctx, r, rec, func(context.Context, Record) (Update, error) {
		return Update{Kind: Complete, Step: "charge", Result: Result{Body: []byte("1")}}, nil
	})
	require.NoError(t, err)
	charge, _, err := DoValue(ctx, r, req, fulfil)
	require.NoError(t, err)
	assert.Equal(t, []int{1, 1}, []int{charge, charges})
}
