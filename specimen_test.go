package idemkv

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
)

func agree(RepairPlan) error { return nil }

// A specimen is the files of a store, and what must be known of its keys after a repair.
type specimen struct {
	files map[string][]byte
	opts  Options
	used  map[string]time.Time // when each completed key was first used
	open  Token
}

// newSpecimen makes a store with tables, a WAL, holes, relocated records, and records of several entries.
func newSpecimen(t *testing.T, opts Options, killed bool) *specimen {
	var frozen sync.RWMutex
	mem := vfs.NewMem()
	opts.FS = freezable(mem, &frozen)
	opts.Logger = slog.New(slog.DiscardHandler)
	f := newFixture(t, small(opts))
	s := &specimen{opts: f.given, used: map[string]time.Time{}}
	put := func(prefix string, n int) {
		for k := range n {
			key := fmt.Sprint(prefix, k)
			f.time.Advance(time.Minute)
			s.used[key] = f.time.Now()
			token := f.acquire(request(key))
			if k%3 == 0 {
				_, err := f.Update(ctx, token, Update{Checkpoint: []byte("step"), Kind: Renew})
				require.NoError(t, err)
			}
			require.NoError(t, f.Complete(ctx, token, resultOf(key)))
		}
	}
	put("moved", 4)
	f.put("expired", time.Second)
	put("early", 4)
	require.NoError(t, f.Compact(ctx))
	put("table", 20)
	f.reopen()
	f.seal()
	f.waste()
	f.seal()
	f.tick()
	require.True(t, hasHole(f.Engine))
	put("late", 8)
	f.reopen()
	put("wal", 12)
	s.used["open"] = f.time.Now()
	s.open = f.acquire(request("open"))
	if killed {
		frozen.Lock()
		defer frozen.Unlock()
	} else {
		require.NoError(t, f.Close())
	}
	s.files = treeOf(t, mem, f.path)
	return s
}

// treeOf is readTree for any file system.
func treeOf(t *testing.T, fsys vfs.FS, dir string) map[string][]byte {
	files := map[string][]byte{}
	names, err := fsys.List(dir)
	require.NoError(t, err)
	for _, name := range names {
		path := fsys.PathJoin(dir, name)
		if info, err := fsys.Stat(path); err == nil && info.IsDir() {
			for inner, data := range treeOf(t, fsys, path) {
				files[name+"/"+inner] = data
			}
		} else if name != "LOCK" {
			data, err := disk.ReadFile(fsys, path, 1<<30)
			if !errors.Is(err, fs.ErrNotExist) { // an open store deletes obsolete files in the background
				require.NoError(t, err)
				files[name] = data
			}
		}
	}
	return files
}

// with returns the options of a copy of the store in which some files differ. A nil one is removed.
func (s *specimen) with(t *testing.T, changes map[string][]byte) Options {
	mem := vfs.NewCrashableMem()
	for name, data := range s.files {
		path := filepath.Join("store", name)
		require.NoError(t, errors.Join(mem.MkdirAll(filepath.Dir(path), 0o700), disk.SyncPath(mem, path)))
		if changed, ok := changes[name]; ok {
			if data = changed; data == nil {
				continue
			}
		}
		require.NoError(t, disk.WriteFile(mem, path, slices.Clone(data)))
	}
	opts := s.opts
	opts.FS = mem
	return opts
}

func (s *specimen) names(suffix string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.files)), func(name string) bool { return !strings.HasSuffix(name, suffix) })
}

func (s *specimen) lastWAL() string { return slices.Max(s.names(".log")) }

func (s *specimen) manifest() string {
	return slices.Max(slices.DeleteFunc(s.names(""), func(name string) bool { return !strings.Contains(name, "/MANIFEST") }))
}

// A tally counts what became of the keys.
type tally struct{ kept, indeterminate, quarantined, forgotten int }

// check opens the store, and requires that no result is wrong and no key forgotten outside a gap.
func (s *specimen) check(t *testing.T, opts Options, what string) (n tally, gaps []Gap) {
	e, err := Open("store", opts)
	require.NoError(t, err, what)
	defer e.Close()
	for i := range e.shards { // Engine.Verify would also report quarantined records
		for _, u := range e.shards[i].log.Segments() {
			require.NoError(t, e.shards[i].log.Verify(u.Segment), what)
		}
	}
	horizon, err := e.Horizon(ctx)
	require.NoError(t, err)
	for key, used := range s.used {
		rec, err := e.Get(ctx, "merchant", key)
		switch {
		case errors.Is(err, ErrNotFound):
			n.forgotten++
			require.True(t, slices.ContainsFunc(horizon.Gaps, func(g Gap) bool { return !used.Before(g.From) && !used.After(g.To) }),
				"%s: %s of %v is forgotten outside %v", what, key, used, horizon.Gaps)
		case errors.Is(err, ErrQuarantined) || rec.State == StateQuarantined:
			n.quarantined++
		case rec.State == StateCompleted:
			n.kept++
			require.Equal(t, resultOf(key), rec.Result, what)
		case len(horizon.Gaps) == 0:
			n.kept++
			require.Equal(t, "open in-flight", fmt.Sprint(key, " ", rec.State), "%s: %v", what, err)
		default:
			n.indeterminate++
			require.True(t, rec.State == StateIndeterminate && rec.Restored, "%s: %s is %v: %v", what, key, rec.State, err)
		}
	}
	for open := range openRecords(e.stripes[:]) {
		if rec, err := e.Get(ctx, open.Scope, open.Key); err == nil {
			require.False(t, rec.State.Settled(), "%s: %s has an open entry beside its result", what, rec.Key)
		}
	}
	seen := map[string]bool{}
	for rec, err := range e.Find(ctx, Query{Scope: "merchant"}) {
		require.NoError(t, err, what)
		require.False(t, seen[rec.Key], "%s: %s has two records", what, rec.Key)
		seen[rec.Key] = true
	}
	return n, horizon.Gaps
}

// repair repairs the store and checks it, and that the plan was true and changed nothing.
func (s *specimen) repair(t *testing.T, opts Options, what string) (RepairPlan, tally) {
	before := treeOf(t, opts.FS, "store")
	unchanged := func(RepairPlan) error {
		require.True(t, maps.EqualFunc(before, treeOf(t, opts.FS, "store"), bytes.Equal), "%s: the plan changed the store", what)
		return nil
	}
	plan, err := Repair(ctx, "store", opts, unchanged)
	require.NoError(t, err, what)
	if !plan.Needed() {
		_ = unchanged(plan)
	}
	n, gaps := s.check(t, opts, what)
	require.ElementsMatch(t, plan.Forgotten, gaps, what)
	announced := 0
	for _, shard := range plan.Shards {
		announced += shard.Quarantined
	}
	require.LessOrEqual(t, n.quarantined, announced, what)
	return plan, n
}

func eachSpecimen(t *testing.T, test func(t *testing.T, s *specimen, random *rand.Rand)) {
	for i, opts := range []Options{{}, {EncryptionKey: testKey(1), Shards: 2}} {
		for j, killed := range []bool{false, true} {
			if i == j && !*long {
				continue
			}
			t.Run(fmt.Sprintf("encrypted and sharded=%v/killed=%v", i > 0, killed), func(t *testing.T) {
				test(t, newSpecimen(t, opts, killed), seeded(2*i+j))
			})
		}
	}
}

func usedSize(data []byte) int { return len(bytes.TrimRight(data, "\x00")) }

func flipped(data []byte, bit int) []byte {
	data = slices.Clone(data)
	data[bit/8] ^= 1 << (bit % 8)
	return data
}

func garbled(data []byte, from, size int, random *rand.Rand) []byte {
	data = slices.Clone(data)
	for i := from; i < min(from+size, len(data)); i++ {
		data[i] = byte(random.Uint32())
	}
	return data
}
