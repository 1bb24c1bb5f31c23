package idemkv

import (
	"fmt"
	"log/slog"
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
)

type r2 struct {
	*fixture
	s      *specimen
	mem    vfs.FS
	hold   atomic.Pointer[chan struct{}] // holds up the next WAL sync
	failIn atomic.Int64                  // the WAL sync that fails, counted from now
}

func newR2(t *testing.T, shards int) *r2 {
	r := &r2{mem: vfs.NewMem()}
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

func (r *r2) fill(prefix string, n int) {
	for k := range n {
		r.time.Advance(time.Minute)
		r.s.used[fmt.Sprint(prefix, k)] = r.time.Now()
		r.put(fmt.Sprint(prefix, k), 0)
	}
}

func (r *r2) healed() {
	eventually(r.t, func() bool { return r.recoveries.Load() == 1 && r.Health() == nil })
}

func (r *r2) failSeal() {
	r.failIn.Store(2) // the first is the segment's last batch
	require.Error(r.t, r.shards[0].log.Seal(r.clock.Nanos()))
	r.healed()
}

func (r *r2) stop() {
	require.NoError(r.t, r.Close())
	r.s.files = treeOf(r.t, r.mem, r.path)
}

// verdict repairs, and requires that no completed key can be claimed again outside a gap.
func (r *r2) verdict(opts Options, after vfs.FS) {
	t := r.t
	e, err := Open("store", opts)
	if err == nil {
		_ = e.Close()
	}
	t.Logf("Open before the repair: %v", err)
	plan, err := Repair(ctx, "store", opts, agree)
	require.NoError(t, err)
	t.Logf("forgotten: %v", plan.Forgotten)
	if after != nil {
		opts.FS = after
	}
	e, err = Open("store", opts)
	require.NoError(t, err)
	defer e.Close()
	twice := 0
	for key, used := range r.s.used {
		_, err := e.Claim(ctx, request(key))
		if err == nil && !slices.ContainsFunc(plan.Forgotten, func(g Gap) bool { return !used.Before(g.From) && !used.After(g.To) }) {
			twice++
		}
	}
	assert.Zero(t, twice, "of %d completed keys, these run again unannounced; plan: %+v", len(r.s.used), plan)
}

func TestReview2FailedSealThenLostWAL(t *testing.T) {
	r := newR2(t, 1)
	r.fill("before", 3)
	r.failSeal()
	r.fill("after", 50)
	r.stop()
	r.verdict(r.s.with(t, map[string][]byte{r.s.lastWAL(): nil}), nil)
}

func TestReview2FailedSealThenOneBadSector(t *testing.T) {
	r := newR2(t, 1)
	r.fill("before", 3)
	r.failSeal()
	r.fill("after", 50)
	r.stop()
	wal := r.s.lastWAL()
	r.verdict(r.s.with(t, map[string][]byte{wal: garbled(r.s.files[wal], 0, 512, seeded(0))}), nil)
}

// The real segment is sealed later, and its summary is readable.
func TestReview2FailedSealThenLostTable(t *testing.T) {
	r := newR2(t, 1)
	r.fill("before", 3)
	r.failSeal()
	r.fill("lost", 1)
	old := treeOf(t, r.mem, r.path)
	r.reopen()
	var table string
	for name := range treeOf(t, r.mem, r.path) {
		if _, known := old[name]; !known && strings.HasSuffix(name, ".sst") {
			table = name
		}
	}
	r.fill("readable", 50)
	r.seal()
	r.fill("next", 3)
	r.stop()
	r.verdict(r.s.with(t, map[string][]byte{table: nil}), nil)
}

// A batch of many frames is rolled back. Fewer frames take their numbers, and are lost with their table.
func TestReview2RolledBackFramesHideALostTable(t *testing.T) {
	r := newR2(t, 1)
	r.fill("before", 3)
	hold := make(chan struct{})
	r.hold.Store(&hold)
	log := r.shards[0].log
	go log.Mark(r.clock.Nanos()) //nolint:errcheck
	eventually(t, func() bool { return r.hold.Load() == nil })
	for i := range 12 { // one batch, with a frame for each entry
		s := Stored{Lease: time.Minute, Retention: time.Hour}
		s.Scope, s.Key, s.State, s.Attempt, s.Checkpoint = "merchant", fmt.Sprint("refused", i), StateInFlight, 1, make([]byte, 1500)
		s.CreatedAt, s.UpdatedAt, s.LeaseUntil = r.time.Now(), r.time.Now(), r.time.Now().Add(time.Minute)
		_, err := log.Append(encodeEntry(&s), logdb.Ref{}, r.clock.Nanos())
		require.NoError(t, err)
	}
	r.failIn.Store(2)
	close(hold)
	r.healed()
	r.fill("lost", 4)
	old := treeOf(t, r.mem, r.path)
	r.reopen()
	var table string
	for name := range treeOf(t, r.mem, r.path) {
		if _, known := old[name]; !known && strings.HasSuffix(name, ".sst") {
			table = name
		}
	}
	r.fill("readable", 10)
	r.stop()
	r.verdict(r.s.with(t, map[string][]byte{table: nil}), nil)
}

// HEAD is not synced, so it lags after a power loss. The end of the WAL gives EIO.
func TestReview2LaggingHeadAndUnreadableTail(t *testing.T) {
	r := newR2(t, 1)
	r.fill("before", 3)
	head := treeOf(t, r.mem, r.path)["shard-00/HEAD"]
	r.fill("after", 50)
	r.stop()
	wal := r.s.lastWAL()
	opts := r.s.with(t, map[string][]byte{"shard-00/HEAD": head})
	mem := opts.FS
	opts.FS = badTailFS{mem, wal, int64(len(r.s.files[wal]))}
	r.verdict(opts, mem)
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

// The two files that were being written come back as zeros.
func TestReview2ZeroedHeadAndWAL(t *testing.T) {
	r := newR2(t, 1)
	r.fill("before", 3)
	r.reopen()
	r.fill("after", 50)
	r.stop()
	wal := r.s.lastWAL()
	r.verdict(r.s.with(t, map[string][]byte{"shard-00/HEAD": make([]byte, 20), wal: make([]byte, len(r.s.files[wal]))}), nil)
}

// The newest WAL is empty and whole, as after a start without writes. HEAD and the last table are lost.
func TestReview2LostHeadAndLastTable(t *testing.T) {
	r := newR2(t, 2) // Close writes only to shard 0
	r.fill("before", 10)
	r.reopen()
	r.fill("after", 50)
	r.reopen()
	r.stop()
	r.verdict(r.s.with(t, map[string][]byte{"shard-01/HEAD": nil, slices.Max(r.s.names(".sst")): nil}), nil)
}

func TestReview2RepairDeletesForeignFiles(t *testing.T) {
	r := newR2(t, 1)
	r.fill("before", 3)
	r.stop()
	r.s.files["shard-00/saved-copy/000002.log"] = []byte("the operator's copy")
	opts := r.s.with(t, map[string][]byte{"shard-00/HEAD": nil})
	_, err := Repair(ctx, "store", opts, agree)
	require.NoError(t, err)
	_, err = opts.FS.Stat("store/shard-00/saved-copy/000002.log")
	assert.NoError(t, err)
}
