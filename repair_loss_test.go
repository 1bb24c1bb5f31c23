package idemkv

import (
	"bytes"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/faultfs"
	"github.com/idemkv/idemkv/internal/logdb"
	"github.com/idemkv/idemkv/internal/salvage"
)

// A scenario builds a specimen step by step, on a disk whose syncs can fail.
type scenario struct {
	*fixture
	s      *specimen
	mem    vfs.FS
	hold   atomic.Pointer[chan struct{}] // holds up the next WAL sync
	failIn atomic.Int64                  // the WAL sync that fails, counted from now
}

func newScenario(t *testing.T, shards int) *scenario {
	r := &scenario{mem: vfs.NewMem()}
	opts := Options{Shards: shards, Logger: slog.New(slog.DiscardHandler)}
	opts.tuning.manualCompaction = true
	opts.FS = &faultfs.FS{FS: r.mem, Hook: faultfs.Before(func(op faultfs.Op, name string) error {
		if op != faultfs.Sync || !disk.IsWAL(name) {
			return nil
		}
		if hold := r.hold.Swap(nil); hold != nil {
			<-*hold
		}
		if r.failIn.Add(-1) == 0 {
			return syscall.ENOSPC
		}
		return nil
	})}
	r.fixture = newFixture(t, opts)
	r.s = &specimen{opts: r.given, used: map[string]time.Time{}}
	return r
}

func (r *scenario) fill(prefix string, n int) {
	for k := range n {
		r.time.Advance(time.Minute)
		r.s.used[fmt.Sprint(prefix, k)] = r.time.Now()
		r.put(fmt.Sprint(prefix, k), 0)
	}
}

func (r *scenario) healed() {
	eventually(r.t, func() bool { return r.recoveries.Load() == 1 && r.Health() == nil })
}

func (r *scenario) failSeal() {
	r.failIn.Store(2) // the first is the segment's last batch
	require.Error(r.t, r.shards[0].log.Seal(r.clock.Nanos()))
	r.healed()
}

func (r *scenario) stop() {
	require.NoError(r.t, r.Close())
	r.s.files = treeOf(r.t, r.mem, r.path)
}

// reopenedTables restarts the store, and returns the tables that its WALs became, as files to remove.
func (r *scenario) reopenedTables() map[string][]byte {
	old, err := r.mem.List("store/shard-00")
	require.NoError(r.t, err)
	r.reopen()
	names, err := r.mem.List("store/shard-00")
	require.NoError(r.t, err)
	added := map[string][]byte{}
	for _, name := range names {
		if !slices.Contains(old, name) && strings.HasSuffix(name, ".sst") {
			added["shard-00/"+name] = nil
		}
	}
	return added
}

// failBatch has a batch of that many frames rolled back.
func (r *scenario) failBatch(frames int) {
	hold := make(chan struct{})
	r.hold.Store(&hold)
	log := r.shards[0].log
	go log.Mark(r.clock.Nanos()) //nolint:errcheck // it only holds up the committer
	eventually(r.t, func() bool { return r.hold.Load() == nil })
	r.time.Advance(time.Millisecond)
	for i := range frames {
		s := Stored{Lease: time.Minute, Retention: time.Hour}
		s.Scope, s.Key, s.State, s.Attempt, s.Checkpoint = "merchant", fmt.Sprint("refused", i), StateInFlight, 1, make([]byte, 6000)
		s.CreatedAt, s.UpdatedAt, s.LeaseUntil = r.time.Now(), r.time.Now(), r.time.Now().Add(time.Minute)
		_, err := log.Append(encodeEntry(&s, new([]byte)), nil, logdb.Ref{}, r.clock.Nanos())
		require.NoError(r.t, err)
	}
	r.failIn.Store(2)
	close(hold)
	r.healed()
}

// repairWith stops the store, and repairs and checks a copy in which some files differ.
func (r *scenario) repairWith(changes map[string][]byte) (RepairPlan, tally) {
	r.stop()
	return r.s.repair(r.t, r.s.with(r.t, changes), "")
}

// eachRollback runs test on stores that have just healed. Their tables still hold the frames that were rolled back.
func eachRollback(t *testing.T, test func(t *testing.T, r *scenario)) {
	for _, frames := range []int{0, 1, 3, 4, 5, 12} {
		t.Run(fmt.Sprint("frames=", frames), func(t *testing.T) {
			r := newScenario(t, 1)
			if r.fill("before", 3); frames == 0 {
				r.failSeal()
			} else {
				r.failBatch(frames)
			}
			test(t, r)
		})
	}
}

func TestRollbackAloneCostsARepairNothing(t *testing.T) {
	eachRollback(t, func(t *testing.T, r *scenario) {
		r.fill("after", 2)
		r.reopen()
		r.seal()
		r.fill("next", 2)
		r.stop()
		plan, n := r.repairWith(map[string][]byte{r.s.manifest(): nil})
		assert.True(t, plan.Needed())
		assert.Empty(t, plan.Forgotten)
		assert.Equal(t, tally{kept: len(r.s.used)}, n)
	})
}

func TestRollbackHidesNoLostWAL(t *testing.T) {
	eachRollback(t, func(_ *testing.T, r *scenario) {
		r.fill("lost", 1)
		r.stop()
		r.repairWith(map[string][]byte{r.s.lastWAL(): nil})
	})
}

func TestRollbackHidesNoBadSector(t *testing.T) {
	eachRollback(t, func(t *testing.T, r *scenario) {
		r.fill("after", 50)
		r.stop()
		wal := r.s.lastWAL()
		_, n := r.repairWith(map[string][]byte{wal: garbled(r.s.files[wal], 0, 512, seeded(0))})
		assert.Greater(t, n.kept, 45)
	})
}

func TestRollbackHidesNoLostTable(t *testing.T) {
	for what, goOn := range map[string]func(r *scenario, lost map[string][]byte){
		"before a WAL":  func(r *scenario, _ map[string][]byte) { r.fill("readable", 10) },
		"before an end": func(r *scenario, _ map[string][]byte) { r.fill("readable", 10); r.seal() },
		"before a summary": func(r *scenario, lost map[string][]byte) {
			r.seal()
			lost[slices.Min(slices.Collect(maps.Keys(r.reopenedTables())))] = nil
		},
		"with the summary": func(r *scenario, lost map[string][]byte) {
			r.seal()
			tables := slices.Sorted(maps.Keys(r.reopenedTables()))
			lost[tables[0]], lost[tables[1]] = nil, nil
		},
	} {
		t.Run(what, func(t *testing.T) {
			eachRollback(t, func(_ *testing.T, r *scenario) {
				r.fill("lost", 1)
				lost := r.reopenedTables()
				goOn(r, lost)
				r.fill("next", 3)
				r.repairWith(lost)
			})
		})
	}
}

func TestRepairOfAShardThatTookNoWriteSinceItsStart(t *testing.T) {
	r := newScenario(t, 2)
	r.fill("before", 50)
	r.reopen()
	r.stop()
	table := slices.Max(r.s.names(".sst"))
	plan, n := r.repairWith(map[string][]byte{table: flipped(r.s.files[table], 100)})
	assert.Equal(t, 1, plan.CorrectedBits)
	assert.Empty(t, plan.Forgotten)
	assert.Equal(t, tally{kept: 50}, n)
}

func TestRepairFencesAnOpenRecordBeforeItCanExpire(t *testing.T) {
	r := newScenario(t, 1)
	r.given.IndeterminateRetention = time.Hour
	r.reopen()
	r.acquire(request("open")) // a lost write may have renewed or completed it
	r.reopen()
	r.fill("quarantined", 3)
	lost := r.reopenedTables()
	r.seal()
	r.stop()
	r.time.Advance(2 * time.Hour)
	lost["shard-00/HEAD"], r.s.opts, r.s.used = nil, r.given, map[string]time.Time{}
	opts := r.s.with(t, lost)
	r.s.repair(t, opts, "")
	e, err := Open("store", opts)
	require.NoError(t, err)
	defer e.Close()
	_, err = e.Claim(ctx, request("open"))
	assert.ErrorIs(t, err, ErrIndeterminate)
}

// HEAD is not synced, so it lags after a power loss. The end of the WAL gives EIO.
func TestRepairAdmitsAnUnreadableTailThoughHeadLags(t *testing.T) {
	r := newScenario(t, 1)
	r.fill("before", 3)
	head := treeOf(t, r.mem, r.path)["shard-00/HEAD"]
	r.fill("after", 50)
	r.stop()
	wal := r.s.lastWAL()
	opts := r.s.with(t, map[string][]byte{"shard-00/HEAD": head})
	failing := opts
	failing.FS = badTailFS{opts.FS, wal, int64(len(r.s.files[wal]))}
	_, err := Repair(ctx, "store", failing, agree)
	require.NoError(t, err)
	n, _ := r.s.check(t, opts, "")
	assert.Positive(t, n.forgotten)
}

type badTailFS struct {
	vfs.FS
	name string
	size int64
}

func (b badTailFS) Open(name string, opts ...vfs.OpenOption) (vfs.File, error) {
	f, err := b.FS.Open(name, opts...)
	if err == nil && strings.HasSuffix(name, b.name) {
		if info, _ := f.Stat(); info.Size() == b.size {
			return &badTail{File: f}, nil
		}
	}
	return f, err
}

type badTail struct {
	vfs.File
	at int64
}

func (f *badTail) Read(p []byte) (int, error) {
	n, err := f.ReadAt(p, f.at)
	f.at += int64(n)
	return n, err
}

func (f *badTail) ReadAt(p []byte, at int64) (int, error) {
	if good := 4096 - at; int64(len(p)) > good {
		n, _ := f.File.ReadAt(p[:max(good, 0)], at)
		return n, syscall.EIO
	}
	return f.File.ReadAt(p, at)
}

func TestRepairAdmitsALostWALThoughHeadLags(t *testing.T) {
	r := newScenario(t, 1)
	r.fill("before", 3)
	r.reopen()
	head, err := disk.ReadFile(r.mem, "store/shard-00/HEAD", 100)
	require.NoError(t, err)
	r.fill("after", 50)
	r.stop()
	r.repairWith(map[string][]byte{"shard-00/HEAD": flipped(head, 0), r.s.lastWAL(): nil})
}

// The two files that were being written come back as zeros.
func TestRepairAdmitsAZeroedHeadAndWAL(t *testing.T) {
	r := newScenario(t, 1)
	r.fill("before", 3)
	r.reopen()
	r.fill("after", 50)
	r.stop()
	wal := r.s.lastWAL()
	r.repairWith(map[string][]byte{"shard-00/HEAD": make([]byte, 20), wal: make([]byte, len(r.s.files[wal]))})
}

// The newest WAL is empty and whole, as after a start without writes. HEAD and the last table are lost.
func TestRepairAdmitsALostHeadAndLastTable(t *testing.T) {
	r := newScenario(t, 2) // Close writes only to shard 0
	r.fill("before", 10)
	r.reopen()
	r.fill("after", 50)
	r.reopen()
	r.stop()
	r.repairWith(map[string][]byte{"shard-01/HEAD": nil, slices.Max(r.s.names(".sst")): nil})
}

// The completion is lost, and the log goes on beyond the expiry of the claim before it.
func TestRepairAnnouncesAClaimThatTheLogHasOutlived(t *testing.T) {
	r := newScenario(t, 1)
	r.given.IndeterminateRetention = time.Hour
	r.reopen()
	r.s.opts = r.given
	r.s.used["paid"] = r.time.Now()
	token := r.acquire(request("paid"))
	r.time.Advance(10 * time.Second)
	r.put("other", 0)
	r.seal()
	r.reopen()
	r.time.Advance(10 * time.Second)
	require.NoError(t, r.Complete(ctx, token, resultOf("paid")))
	lost := r.reopenedTables()
	r.fill("next", 1)
	r.time.Advance(2 * time.Hour)
	r.fill("later", 1)
	r.requireReplay("paid")
	r.repairWith(lost)
}

// Only the manifest is lost, so the plan announces nothing.
func TestRepairAfterTheClockWentBack(t *testing.T) {
	r := newScenario(t, 1)
	r.time.Advance(365 * 24 * time.Hour)
	r.put("glitch", 0)
	r.seal()
	r.time.Advance(-365 * 24 * time.Hour)
	r.fill("key", 3)
	r.reopen()
	r.fill("more", 1)
	r.requireReplay("key0")
	r.stop()
	r.repairWith(map[string][]byte{r.s.manifest(): nil})
}

// A refused result and the acknowledged one have the same key, size and position.
func TestRepairReplaysNoResultThatWasRolledBack(t *testing.T) {
	r := newScenario(t, 1)
	r.opts.tuning.patience = 0 // Complete gives up, as in an outage of 30 seconds
	r.fill("before", 3)
	r.s.used["paid"] = r.time.Now()
	token := r.acquire(request("paid"))
	large := r.acquire(request("large")) // fills the frame that the healing's mark takes over
	third := r.acquire(request("third"))
	hold := make(chan struct{})
	r.hold.Store(&hold)
	go r.shards[0].log.Mark(r.clock.Nanos()) //nolint:errcheck // it only holds up the committer
	eventually(t, func() bool { return r.hold.Load() == nil })
	r.failIn.Store(2)
	time.AfterFunc(200*time.Millisecond, func() { close(hold) })
	for _, answer := range r.UpdateBatch(ctx, []TokenUpdate{
		{Token: large, Update: Update{Kind: Complete, Result: Result{Body: make([]byte, 7850)}}},
		{Token: token, Update: Update{Kind: Complete, Result: resultOf("XXXX")}},
		{Token: third, Update: Update{Kind: Complete, Result: Result{Body: make([]byte, 7850)}}},
	}) {
		require.Error(t, answer.Err)
	}
	r.healed()
	require.NoError(t, r.Complete(ctx, token, resultOf("paid")))
	r.seal()
	old := treeOf(t, r.mem, r.path)
	r.reopen()
	r.fill("next", 3)
	r.requireReplay("paid")
	r.stop()
	// The restart may merge the cut table with the next. Take the tables as they are before that.
	changes := map[string][]byte{}
	for _, name := range r.s.names(".sst") {
		file, err := salvage.Read(r.mem, "store/"+name)
		require.NoError(t, err)
		if slices.ContainsFunc(file.Records, func(rec salvage.Record) bool {
			return rec.Sequence == 0 || bytes.Contains(rec.Value, resultOf("paid").Body)
		}) {
			changes[name] = nil
		}
	}
	for name, data := range old {
		if strings.HasSuffix(name, ".sst") {
			changes[name] = data
		}
	}
	r.repairWith(changes)
}
