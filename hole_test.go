package idemkv

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
)

// hasHole reports whether a segment of e was dropped before an older one.
func hasHole(e *Engine) bool {
	for i := range e.shards {
		segments := e.shards[i].log.Segments()
		if segments[len(segments)-1].Segment-segments[0].Segment >= uint64(len(segments)) {
			return true
		}
	}
	return false
}

// sealByHand makes a store whose segments end only where the test says.
func sealByHand(opts Options) Options {
	opts.tuning.manualCompaction = true
	return opts
}

func (f *fixture) seal() {
	f.t.Helper()
	for i := range f.shards {
		require.NoError(f.t, f.shards[i].log.Seal(f.clock.Nanos()))
	}
}

// anchor ends a segment that is too full of live records to be dropped.
func (f *fixture) anchor(name string) {
	f.t.Helper()
	f.putMany(name, 16, 16<<10)
	f.seal()
}

// waste writes dead bytes, which make a segment worth dropping.
func (f *fixture) waste() {
	f.t.Helper()
	tok := f.acquire(request("waste"))
	_, err := f.Update(ctx, tok, Update{Kind: Renew, Checkpoint: make([]byte, 16<<10)})
	require.NoError(f.t, err)
	_, err = f.Update(ctx, tok, Update{Kind: Void})
	require.NoError(f.t, err)
}

// Each case writes to a segment that stays, and overrules that in one that goes.
func TestNothingComesBackThroughAHole(t *testing.T) {
	for name, overrule := range map[string]func(*fixture, Token) State{
		"released": func(f *fixture, tok Token) State {
			require.NoError(t, f.Release(ctx, tok))
			return StateFree
		},
		"completed and expired": func(f *fixture, tok Token) State {
			require.NoError(t, f.Complete(ctx, tok, Result{}))
			f.time.Advance(time.Second)
			return StateFree
		},
		"completed and copied": func(f *fixture, tok Token) State {
			require.NoError(t, f.Complete(ctx, tok, Result{}))
			return StateCompleted
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, sealByHand(Options{FS: vfs.NewMem()}))
			req := request("k")
			req.Retention = time.Second
			tok := f.acquire(req)
			f.anchor("old")
			want := overrule(f, tok)
			for range 4 { // each drop writes the tombstone again, into a segment that the next one drops
				f.waste()
				f.seal()
				f.tick()
				require.Len(t, f.shards[0].log.Segments(), 2)
				f.reopen()
				require.True(t, hasHole(f.Engine))
				require.Equal(t, want, f.state("k"))
				require.Zero(t, f.stats().InFlight)
			}

			var backup bytes.Buffer
			_, err := f.Backup(ctx, &backup)
			require.NoError(t, err)
			restored, err := Restore(ctx, &backup, "restored", f.given)
			require.NoError(t, err)
			assert.Equal(t, f.stats().Records, restored.Records)
			assert.Zero(t, restored.Indeterminate)
			assert.NoError(t, f.Verify(ctx, nil))
		})
	}
}

func TestTimeOfASweepOutlivesItsSegment(t *testing.T) {
	f := newFixture(t, sealByHand(Options{FS: vfs.NewMem()}))
	f.putMany("ballast", 16, 16<<10)
	short := request("k")
	short.Retention = time.Minute
	require.NoError(t, f.Complete(ctx, f.acquire(short), Result{Body: make([]byte, 64<<10)}))
	f.seal()
	f.time.Advance(time.Minute)
	f.tick()
	require.EqualValues(t, 1, f.stats().Expired)

	f.time.Advance(-time.Minute)
	f.seal()
	tok := f.acquire(request("k"))
	f.tick()
	f.reopen()
	assert.EqualValues(t, 17, f.stats().Records)
	assert.NoError(t, f.Complete(ctx, tok, Result{}))
}

func TestLongLivedRecordsAreNotCopiedAgainAndAgain(t *testing.T) {
	f := newFixture(t, sealByHand(Options{FS: vfs.NewMem()}))
	f.anchor("old")
	before := f.stats().Writes
	const rounds = 20
	for round := range rounds {
		req := request(fmt.Sprint(round))
		req.Retention = time.Second
		require.NoError(t, f.Complete(ctx, f.acquire(req), Result{Body: make([]byte, 1<<20)}))
		f.time.Advance(time.Second)
		f.tick()
		require.Less(t, f.logBytes(), int64(300<<10))
	}
	// A claim, a completion, and the markers of the old hole and the new one.
	assert.LessOrEqual(t, f.stats().Writes-before, uint64(4*rounds))
	assert.Len(t, f.keys(f.Find(ctx, Query{})), 16)
}

func TestCompactRemovesWhatAHoleLeftBehind(t *testing.T) {
	f := newFixture(t, sealByHand(Options{FS: disk.OS}))
	const checkpoint = "mB4%tL8&jY3c" // compression leaves it as it is
	req := request("k")
	req.Retention = time.Second
	tok := f.acquire(req)
	_, err := f.Update(ctx, tok, Update{Kind: Renew, Checkpoint: []byte(checkpoint)})
	require.NoError(t, err)
	f.anchor("old")
	require.NoError(t, f.Complete(ctx, tok, Result{}))
	f.seal()
	f.time.Advance(time.Second)
	f.tick()
	require.True(t, hasHole(f.Engine) && f.onDisk(checkpoint))

	require.NoError(t, f.Compact(ctx))
	assert.False(t, f.onDisk(checkpoint))
}

func TestFindFollowsRecordsOutOfAHole(t *testing.T) {
	f := newFixture(t, sealByHand(Options{FS: vfs.NewMem()}))
	f.anchor("old")
	f.put("moved", 0)
	f.waste()
	f.seal()
	f.anchor("new")
	var found []string
	for rec, err := range f.Find(ctx, Query{}) {
		require.NoError(t, err)
		if found = append(found, rec.Key); len(found) == 1 {
			f.seal() // the copy then lands in a segment that the search has not heard of
			f.tick()
			require.True(t, hasHole(f.Engine))
		}
	}
	assert.Len(t, found, 33)
	assert.True(t, slices.Contains(found, "moved"))
}

func TestCompactWithNothingToRemoveCopiesNothing(t *testing.T) {
	f := newFixture(t, sealByHand(Options{FS: vfs.NewMem()}))
	f.anchor("old")
	f.put("one more", 0)
	before := f.stats().Writes
	for range 2 {
		require.NoError(t, f.Compact(ctx))
		f.tick()
	}
	assert.Equal(t, before, f.stats().Writes)
}

func TestIdleStoreRestsAfterTheClockWentBack(t *testing.T) {
	f := newFixture(t, sealByHand(Options{FS: vfs.NewMem()}))
	f.anchor("old")
	f.time.Advance(time.Hour)
	f.waste()
	f.seal()
	f.time.Advance(-time.Hour)
	f.tick()
	syncs := f.stats().SyncLatency.Count()
	f.tick()
	assert.Equal(t, syncs, f.stats().SyncLatency.Count(), "an idle store writes nothing")
	assert.False(t, hasHole(f.Engine), "dropping the segment would lose its later time")
}

func TestListingSinceFindsWhatWasWrittenAfterTheClockWentBack(t *testing.T) {
	f := newFixture(t, sealByHand(Options{FS: vfs.NewMem()}))
	since, tok := f.time.Now(), f.acquire(request("k"))
	f.time.Advance(-time.Second)
	f.seal()
	require.NoError(t, f.Complete(ctx, tok, Result{}))
	f.seal()
	assert.Equal(t, []string{"k"}, f.keys(f.Find(ctx, Query{Since: since})))
}
