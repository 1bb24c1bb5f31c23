package idemkv

import (
	"context"
	"errors"
	"flag"
	"io/fs"
	"iter"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/faultfs"
)

var (
	long   = flag.Bool("long", false, "run the long forms of the crash, fault and history tests")
	packed = flag.Bool("packed", false, "pack the index of every test's store")
	seed   = flag.Uint64("seed", 1, "seed of the randomized tests")
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(victimEnv); dir != "" {
		runVictim(dir)
	}
	// The fuzzer's own signal handler stays behind.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("os/signal.NotifyContext.func1"))
}

func rounds(quick, full int) int {
	if *long {
		return full
	}
	return quick
}

// skipUnderRace is for a heavy test whose calls come one at a time, so that the race detector only slows it.
func skipUnderRace(t *testing.T) {
	if raceDetector {
		t.Skip("too slow under the race detector")
	}
}

func seeded(stream int) *rand.Rand { return rand.New(rand.NewPCG(*seed, uint64(stream))) }

var (
	ctx   = context.Background()
	epoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
)

type fakeClock struct{ elapsed atomic.Int64 }

func (c *fakeClock) Now() time.Time          { return epoch.Add(time.Duration(c.elapsed.Load())) }
func (c *fakeClock) Advance(d time.Duration) { c.elapsed.Add(int64(d)) }

// A fixture is an engine that a test can reopen, with a clock that it controls.
type fixture struct {
	*Engine
	t     *testing.T
	path  string
	given Options
	time  *fakeClock

	flipped map[string]bool // the tables that have been damaged
}

// collide leaves four hashes for all keys.
const collide = (1<<40 - 1) &^ (1<<39 | 1<<10)

// small makes a store seal a segment every few records, and compact only when asked.
func small(opts Options) Options {
	opts.tuning.segmentBytes, opts.tuning.manualCompaction = 2<<10, true
	return opts
}

// packEagerly makes a store pack all but its last few records, at each tick and at Open.
func packEagerly(opts Options) Options {
	opts.tuning.tableRecords = 1
	return opts
}

func newFixture(t *testing.T, opts Options) *fixture {
	t.Helper()
	f := &fixture{t: t, path: "store", given: opts, time: new(fakeClock)}
	if opts.FS == nil || opts.FS == disk.OS {
		f.path = filepath.Join(t.TempDir(), "store")
	}
	if opts.Now == nil {
		f.given.Now = f.time.Now
	}
	f.start()
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func (f *fixture) start() {
	f.t.Helper()
	if *packed {
		f.given = packEagerly(f.given)
	}
	e, err := Open(f.path, f.given)
	require.NoError(f.t, err)
	f.Engine = e
}

func (f *fixture) reopen() {
	f.t.Helper()
	require.NoError(f.t, f.Close())
	f.start()
}

func request(key string) Request {
	return Request{Scope: "merchant", Key: key, Operation: "charge", Fingerprint: FingerprintOf([]byte(key)), RequestID: "req-" + key}
}

func resultOf(key string) Result { return Result{Type: "text", Body: []byte("result of " + key)} }

func (f *fixture) acquire(req Request) Token {
	f.t.Helper()
	claim, err := f.Claim(ctx, req)
	require.NoError(f.t, err)
	return claim.Token
}

// put completes a key with resultOf(key). A zero retention is the store's.
func (f *fixture) put(key string, retention time.Duration) {
	f.t.Helper()
	req := request(key)
	req.Retention = retention
	require.NoError(f.t, f.Complete(ctx, f.acquire(req), resultOf(key)))
}

func (f *fixture) requireReplay(key string) {
	f.t.Helper()
	claim, err := f.Claim(ctx, request(key))
	require.ErrorIs(f.t, err, ErrCompleted, key)
	require.Equal(f.t, resultOf(key), claim.Record.Result)
}

func (f *fixture) state(key string) State {
	f.t.Helper()
	rec, err := f.Get(ctx, "merchant", key)
	if err != nil {
		require.ErrorIs(f.t, err, ErrNotFound)
	}
	return rec.State
}

func (f *fixture) stats() Stats {
	f.t.Helper()
	stats, err := f.Stats(ctx)
	require.NoError(f.t, err)
	return stats
}

// tick is one pass of the background compaction.
func (f *fixture) tick() {
	f.t.Helper()
	require.NoError(f.t, errors.Join(f.tendIndex(ctx), f.compact(ctx, false)))
}

func (f *fixture) keys(records iter.Seq2[Record, error]) (keys []string) {
	f.t.Helper()
	for rec, err := range records {
		require.NoError(f.t, err)
		keys = append(keys, rec.Key)
	}
	return keys
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, time.Millisecond)
}

// readTree returns every file under dir, by its relative path.
func readTree(t *testing.T, dir string) map[string][]byte {
	t.Helper()
	files := map[string][]byte{}
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[path], err = os.ReadFile(filepath.Join(dir, path))
		}
		return err
	}))
	return files
}

// freezable returns a file system that stops between two operations, as at a kill, while frozen is locked.
func freezable(fsys vfs.FS, frozen *sync.RWMutex) vfs.FS {
	return &faultfs.FS{FS: fsys, Hook: func(_ faultfs.Op, _ string, do func() error) error {
		frozen.RLock()
		defer frozen.RUnlock()
		return do()
	}}
}

// A gate is a file system whose WAL syncs can be held up.
type gate struct {
	mu      sync.RWMutex
	holding atomic.Int32
	vfs.FS
}

func newGate() *gate {
	g := new(gate)
	g.FS = &faultfs.FS{FS: vfs.NewMem(), Hook: faultfs.Before(func(op faultfs.Op, name string) error {
		if op == faultfs.Sync && disk.IsWAL(name) {
			g.holding.Add(1)
			defer g.holding.Add(-1)
			g.mu.RLock()
			defer g.mu.RUnlock()
		}
		return nil
	})}
	return g
}

// hold runs start, and returns once a sync is held up. Release lets it go.
func (g *gate) hold(t *testing.T, start func()) (release func()) {
	t.Helper()
	g.mu.Lock()
	release = sync.OnceFunc(g.mu.Unlock)
	t.Cleanup(release)
	go start()
	eventually(t, func() bool { return g.holding.Load() > 0 })
	return release
}
