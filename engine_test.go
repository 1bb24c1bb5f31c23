package idemkv

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The rules that every Store shares are tested by package storetest, which runs
// on the engine too. These tests are about what only the engine does.

func TestOneWinnerAndTwoWritesPerKey(t *testing.T) {
	for name, mask := range map[string]uint64{"distinct hashes": 0, "colliding hashes": collide} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, Options{Shards: 2, tuning: tuning{hashMask: mask, manualCompaction: true}})
			const keys, crowd = 40, 32
			var wins [keys]atomic.Int32
			var callers sync.WaitGroup
			for range crowd {
				callers.Go(func() {
					for k := range keys {
						key := fmt.Sprint(k)
						claim, err := f.Claim(ctx, request(key))
						switch {
						case err == nil:
							wins[k].Add(1)
							assert.NoError(t, f.Complete(ctx, claim.Token, resultOf(key)))
						case errors.Is(err, ErrCompleted):
							assert.Equal(t, resultOf(key), claim.Record.Result)
						default:
							assert.ErrorIs(t, err, ErrInFlight)
						}
					}
				})
			}
			callers.Wait()
			for k := range wins {
				assert.EqualValues(t, 1, wins[k].Load(), "winners of key %d", k)
			}
			assert.EqualValues(t, 2*keys, f.stats().Writes)
			for i := range f.stripes {
				assert.Zero(t, f.stripes[i].Reserved())
				assert.Empty(t, f.stripes[i].AppendPinned(nil))
			}
			f.reopen()
			for k := range keys {
				f.requireReplay(fmt.Sprint(k))
			}
		})
	}
}

func TestNothingIsVisibleBeforeItsSync(t *testing.T) {
	disk := newGate()
	f := newFixture(t, small(Options{FS: disk}))
	tok := f.acquire(request("k"))
	completed := make(chan error, 1)
	release := disk.hold(t, func() { completed <- f.Complete(ctx, tok, resultOf("k")) })

	impatient, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	_, err := f.Claim(impatient, request("k"))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.Empty(t, f.keys(f.Find(ctx, Query{State: StateCompleted})))
	assert.Empty(t, completed)

	release()
	require.NoError(t, <-completed)
	f.requireReplay("k")
}

func TestClaimCancelledInTheQueueUndoesItself(t *testing.T) {
	cancelMidway := func(t *testing.T, f *fixture, disk *gate, req Request) {
		cancellable, cancel := context.WithCancel(ctx)
		answer := make(chan error)
		release := disk.hold(t, func() {
			claim, err := f.Claim(cancellable, req)
			assert.Zero(t, claim)
			answer <- err
		})
		cancel()
		require.ErrorIs(t, <-answer, context.Canceled, "it must not wait for the disk")
		release()
	}
	t.Run("a new key is free", func(t *testing.T) {
		disk := newGate()
		f := newFixture(t, small(Options{FS: disk}))
		cancelMidway(t, f, disk, request("k"))
		assert.Equal(t, StateFree, f.state("k"))
		assert.Zero(t, f.stats().Records)
		f.reopen()
		f.put("k", 0)
	})
	t.Run("a take-over leaves the old owner in place", func(t *testing.T) {
		disk := newGate()
		f := newFixture(t, small(Options{FS: disk}))
		tok := f.acquire(request("k"))
		f.time.Advance(DefaultLease)
		takeOver := request("k")
		takeOver.TakeOver = true
		cancelMidway(t, f, disk, takeOver)
		f.reopen()
		assert.Equal(t, StateIndeterminate, f.state("k"))
		assert.NoError(t, f.Complete(ctx, tok, resultOf("k")))
	})
}

func TestCallersOwnTheirSlices(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	tok := f.acquire(request("k"))
	checkpoint, res := []byte("step 1"), resultOf("k")
	_, err := f.Update(ctx, tok, Update{Kind: Renew, Checkpoint: checkpoint})
	require.NoError(t, err)
	clear(checkpoint)
	scribble := func() {
		for range 3 { // from the log, and then from the cache
			rec, err := f.Get(ctx, "merchant", "k")
			require.NoError(t, err)
			require.Equal(t, "step 1", string(rec.Checkpoint))
			require.Equal(t, []string{"req-k"}, rec.RequestIDs)
			clear(rec.Checkpoint[:cap(rec.Checkpoint)])
			clear(rec.Result.Body[:cap(rec.Result.Body)])
			clear(rec.RequestIDs)
			require.Equal(t, "k", rec.Key)
			for found, err := range f.Find(ctx, Query{WithResults: true}) {
				require.NoError(t, err)
				clear(found.Checkpoint)
				clear(found.Result.Body)
			}
		}
	}
	scribble()
	require.NoError(t, f.Complete(ctx, tok, res))
	clear(res.Body)
	scribble()
	f.requireReplay("k")
}

func TestLimitsNameTheFieldAndKeepTheAttempt(t *testing.T) {
	f := newFixture(t, Options{})
	secret := func(n int) string { return strings.Repeat("s", n) }
	largest := Request{
		Scope: secret(MaxScopeBytes), Key: secret(MaxKeyBytes), Operation: secret(MaxOperationBytes), Fingerprint: KeyOnly,
		RequestID: secret(MaxRequestIDBytes), Reference: secret(MaxReferenceBytes), Lease: year, Retention: 100 * year,
	}
	refused := func(err error, field string, limit int) {
		t.Helper()
		require.ErrorIs(t, err, ErrTooLarge)
		assert.ErrorContains(t, err, fmt.Sprintf("%s has %d bytes, and the limit is %d", field, limit+1, limit))
		assert.NotContains(t, err.Error(), "sss")
	}
	req := largest
	for field, text := range map[string]*string{
		"Scope": &req.Scope, "Key": &req.Key, "Operation": &req.Operation, "RequestID": &req.RequestID, "Reference": &req.Reference,
	} {
		*text += "s"
		_, err := f.Claim(ctx, req)
		refused(err, field, len(*text)-1)
		req = largest
	}

	tok := f.acquire(largest)
	body := bytes.Repeat([]byte("s"), DefaultMaxResultBytes+1)
	refused(f.Complete(ctx, tok, Result{Body: body}), "Result.Body", DefaultMaxResultBytes)
	_, err := f.Update(ctx, tok, Update{Kind: Renew, Checkpoint: body[:MaxCheckpointBytes+1]})
	refused(err, "Checkpoint", MaxCheckpointBytes)

	want, err := f.Update(ctx, tok, Update{Kind: Complete, Result: Result{Body: body[1:]}, Checkpoint: body[:MaxCheckpointBytes]})
	require.NoError(t, err)
	f.reopen()
	got, err := f.Get(ctx, largest.Scope, largest.Key)
	require.NoError(t, err)
	assert.True(t, assert.ObjectsAreEqual(want, got))
}

func TestRequestIDsKeepTheFirstAndTheLatest(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	req := request("k")
	req.TakeOver = true
	for i := range MaxRequestIDs + 5 {
		req.RequestID = fmt.Sprint(i)
		require.NoError(t, f.Abandon(ctx, f.acquire(req)))
	}
	rec, err := f.Get(ctx, "merchant", "k")
	require.NoError(t, err)
	require.Len(t, rec.RequestIDs, MaxRequestIDs)
	assert.Equal(t, []string{"0", "6"}, rec.RequestIDs[:2])
	assert.Equal(t, req.RequestID, rec.RequestID())
}

func TestTokenTravelsButDoesNotPrint(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	tok := f.acquire(request("secret-key"))
	var logged bytes.Buffer
	slog.New(slog.NewJSONHandler(&logged, nil)).Info("", "token", tok, "event", Event{Key: "secret-key"})
	text, err := json.Marshal(tok)
	require.NoError(t, err)
	printed := fmt.Sprintf("%v %+v %#v %s", tok, tok, tok, &logged)
	assert.NotContains(t, printed, "secret-key")
	assert.NotContains(t, printed, string(text))

	var back Token
	require.NoError(t, json.Unmarshal(text, &back))
	f.reopen()
	assert.NoError(t, f.Complete(ctx, back, Result{}))
	assert.NoError(t, back.UnmarshalText(append(bytes.Trim(text, `"`), "\r\n"...)))
	assert.ErrorIs(t, back.UnmarshalText(text[1:len(text)-5]), ErrInvalid)
	assert.ErrorIs(t, back.UnmarshalText([]byte(tok.String())), ErrInvalid)
}

func TestBatchDoesNotWaitOutItsOwnLeases(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	f.acquire(request("held"))
	mine, waiting := request("mine"), request("held")
	mine.Lease, waiting.Wait = 30*time.Millisecond, time.Hour
	answers := f.ClaimBatch(ctx, []Request{waiting, mine})
	assert.ErrorIs(t, answers[0].Err, ErrInFlight)
	assert.NoError(t, answers[1].Err)
}

func TestBatchesThatCrossDoNotDeadlock(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem(), Shards: 2})
	const keys = 3 * maxRound
	var wins [keys]atomic.Int32
	var batches sync.WaitGroup
	for stream := range 4 {
		batches.Go(func() {
			order := append(seeded(stream).Perm(keys), 0, 1, 2)
			reqs := make([]Request, len(order))
			for i, k := range order {
				reqs[i] = request(fmt.Sprint(k))
			}
			for i, answer := range f.ClaimBatch(ctx, reqs) {
				if answer.Err == nil {
					wins[order[i]].Add(1)
					assert.Less(t, i, keys, "a repeated key overtook its first mention")
				} else {
					assert.ErrorIs(t, answer.Err, ErrInFlight)
				}
			}
		})
	}
	batches.Wait()
	for k := range wins {
		require.EqualValues(t, 1, wins[k].Load())
	}
	assert.Less(t, f.stats().SyncLatency.Count(), uint64(keys/4), "items must share their syncs")
}

func TestHorizonFollowsChangesOfRetention(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem(), Retention: time.Hour})
	sees := func() time.Duration {
		horizon, err := f.Horizon(ctx)
		require.NoError(t, err)
		return f.time.Now().Sub(horizon.Since)
	}
	f.time.Advance(time.Minute)
	assert.Equal(t, time.Minute, sees(), "since it was created")
	f.time.Advance(100 * time.Hour)
	assert.Equal(t, time.Hour, sees())

	f.given.Retention = 10 * time.Hour
	f.reopen()
	assert.Equal(t, time.Hour, sees(), "older records had the old retention")
	f.time.Advance(3 * time.Hour)
	assert.Equal(t, 3*time.Hour, sees())
	f.time.Advance(100 * time.Hour)

	f.given.Retention, f.given.Tool = 0, true
	f.reopen()
	assert.Equal(t, 10*time.Hour, sees(), "a tool sees the service's retention")
	f.put("k", 0)
	f.time.Advance(100 * time.Hour)
	assert.Equal(t, DefaultRetention, sees(), "whoever adds keys is no tool")
}
