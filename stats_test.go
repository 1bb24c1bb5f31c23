package idemkv

import (
	"errors"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestStats(t *testing.T) {
	f := newFixture(t, small(Options{FS: vfs.NewMem()}))
	late, done := f.acquire(request("late")), f.acquire(request("done"))
	f.acquire(request("stuck"))
	f.put("short", time.Second)
	f.time.Advance(3 * time.Second)
	require.NoError(t, f.Complete(ctx, done, Result{}))
	conflicting, takeOver := request("done"), request("late")
	conflicting.Operation, takeOver.TakeOver = "refund", true
	f.ClaimBatch(ctx, []Request{request("done"), conflicting, request("late")})
	f.time.Advance(time.Minute)
	f.ClaimBatch(ctx, []Request{request("stuck"), takeOver})
	require.ErrorIs(t, f.Complete(ctx, late, Result{}), ErrStale)
	require.NoError(t, f.Compact(ctx))

	got := f.stats()
	assert.Equal(t, 3*time.Second, got.TimeInFlight.Sum)
	assert.Equal(t, time.Microsecond, got.TimeInFlight.Quantile(0.5))
	assert.Equal(t, time.Microsecond<<22, got.TimeInFlight.Quantile(1))
	for _, positive := range []int64{got.DiskBytes, got.IndexBytes, got.LiveBytes, int64(got.SyncLatency.Count())} {
		assert.Positive(t, positive)
	}
	assert.Equal(t, Stats{
		Claims: 5, TakeOvers: 1, Replays: 1, Conflicts: 1, InFlightRefusals: 1, IndeterminateRefusals: 1,
		Completions: 2, StaleCompletions: 1, Expired: 1, Writes: 7 + 3,
		Records: 3, InFlight: 1, Indeterminate: 1, OldestIndeterminate: 63 * time.Second,
		TopScopes: got.TopScopes, TimeInFlight: got.TimeInFlight, SyncLatency: got.SyncLatency, DiskBytes: got.DiskBytes, IndexBytes: got.IndexBytes, LiveBytes: got.LiveBytes,
	}, got)
}

func TestMeterWithoutAnObserverAllocatesNothing(t *testing.T) {
	meter, req, refusal := NewMeter(nil), request("k"), errors.Join(ErrConflict)
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		var rec Record
		meter.Claimed(&req, &rec, refusal)
		meter.Updated(Token{}, &Update{Kind: Complete}, &rec, true, nil)
	}))
}
