package idemkv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/faultfs"
	"github.com/idemkv/idemkv/internal/storedir"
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
			files[name], err = disk.ReadFile(fsys, path, 1<<30)
			require.NoError(t, err)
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

func TestRepairLosesNothingToAFlippedBit(t *testing.T) {
	eachSpecimen(t, func(t *testing.T, s *specimen, random *rand.Rand) {
		cases, repaired, corrected := 0, 0, 0
		for _, name := range s.names("") {
			for i := 0; usedSize(s.files[name]) > 0 && i < rounds(1, 50); i++ {
				bit := random.IntN(8 * usedSize(s.files[name]))
				what := fmt.Sprintf("%s with bit %d flipped", name, bit)
				plan, n := s.repair(t, s.with(t, map[string][]byte{name: flipped(s.files[name], bit)}), what)
				require.Equal(t, tally{kept: len(s.used)}, n, what)
				require.Empty(t, plan.Forgotten, what)
				if cases++; plan.Needed() {
					repaired, corrected = repaired+1, corrected+plan.CorrectedBits
				}
			}
		}
		require.Positive(t, corrected)
		t.Logf("%d flips: %d needed a repair, %d by a correction", cases, repaired, corrected)
	})
}

func TestRepairAdmitsAllThatItLoses(t *testing.T) {
	eachSpecimen(t, func(t *testing.T, s *specimen, random *rand.Rand) {
		names := slices.DeleteFunc(s.names(""), func(name string) bool { return name == storedir.DescriptorName })
		damage := func(name string, kind int) []byte {
			data := s.files[name]
			switch at := random.IntN(usedSize(data) + 1); kind % 3 {
			case 1:
				return data[:at]
			case 2:
				return garbled(data, at&^511, 512, random)
			}
			return nil
		}
		cases, lossy := 0, 0
		try := func(changes map[string][]byte) {
			what := fmt.Sprint("case ", cases, slices.Sorted(maps.Keys(changes)))
			plan, _ := s.repair(t, s.with(t, changes), what)
			if cases++; len(plan.Forgotten) > 0 {
				lossy++
			}
		}
		for _, name := range names {
			for range rounds(1, 15) {
				try(map[string][]byte{name: damage(name, cases)})
			}
		}
		// It takes both of a segment's tables to lose it. Without HEAD, a WAL that is cut between two writes shows no damage.
		names = slices.DeleteFunc(names, func(name string) bool { return strings.HasSuffix(name, "HEAD") })
		for range rounds(6, 400) {
			changes := map[string][]byte{}
			for range 2 + random.IntN(len(names)) {
				name := names[random.IntN(len(names))]
				changes[name] = damage(name, random.Int())
			}
			try(changes)
		}
		t.Logf("%d damaged stores: %d lost writes", cases, lossy)
	})
}

func TestRepairKeepsWhatFollowsTheDamage(t *testing.T) {
	s := newSpecimen(t, Options{}, false)
	wal := s.files[s.lastWAL()]
	// The last segment has no summary. In it, this destroys an update between a claim and its result.
	at := bytes.LastIndex(wal[:bytes.LastIndex(wal, []byte("step"))-1], []byte("step"))
	opts := s.with(t, map[string][]byte{s.lastWAL(): garbled(wal, at, 4, seeded(0))})
	plan, n := s.repair(t, opts, "")
	assert.Equal(t, tally{kept: len(s.used) - 1, indeterminate: 1}, n)
	used := s.used["wal9"]
	assert.Equal(t, []Gap{{From: used.Add(-gapMargin), To: used.Add(gapMargin)}}, plan.Forgotten)

	e, err := Open("store", opts)
	require.NoError(t, err)
	defer e.Close()
	assert.ErrorIs(t, e.Complete(ctx, s.open, resultOf("open")), ErrStale)
}

func TestRepairJudgesTheEndOfTheLog(t *testing.T) {
	const head = "shard-00/HEAD"
	for _, killed := range []bool{false, true} {
		s := newSpecimen(t, Options{}, killed)
		name := s.lastWAL()
		wal := s.files[name]
		last := bytes.LastIndex(wal, []byte("req-open"))
		manifests := map[string][]byte{}
		for _, name := range s.names("") {
			if strings.Contains(name, "MANIFEST") {
				manifests[name] = nil
			}
		}
		manifests[name] = garbled(wal, usedSize(wal)+4, 100, seeded(0))
		for what, c := range map[string]struct {
			changes map[string][]byte
			lost    bool
		}{
			"no HEAD":                 {map[string][]byte{head: nil}, false},
			"a torn write":            {manifests, false},
			"a short WAL":             {map[string][]byte{name: wal[:last]}, true},
			"no HEAD and a short WAL": {map[string][]byte{head: nil, name: wal[:last]}, true},
			"no HEAD and no WAL":      {map[string][]byte{head: nil, name: nil}, true},
		} {
			plan, n := s.repair(t, s.with(t, c.changes), what)
			assert.True(t, plan.Needed(), what)
			assert.Equal(t, c.lost, n.forgotten > 0, what)
			assert.Equal(t, c.lost, plan.FencesOpenRecords, what)
		}
	}
}

func TestRepairTakesAReadErrorForALoss(t *testing.T) {
	s := newSpecimen(t, Options{}, false)
	for _, failure := range []error{syscall.EIO, fs.ErrPermission} {
		opts := s.with(t, nil)
		mem := opts.FS
		opts.FS = &faultfs.FS{FS: mem, Hook: faultfs.Before(func(op faultfs.Op, name string) error {
			// The new log can have a file of the same name.
			if info, err := mem.Stat(name); op == faultfs.Read && strings.HasSuffix(name, s.lastWAL()) && err == nil && info.Size() == int64(len(s.files[s.lastWAL()])) {
				return failure
			}
			return nil
		})}
		plan, err := Repair(ctx, "store", opts, agree)
		opts.FS = mem
		n, _ := s.check(t, opts, failure.Error())
		if errors.Is(failure, fs.ErrPermission) {
			require.ErrorIs(t, err, failure)
			assert.Zero(t, n.forgotten)
		} else {
			require.NoError(t, err)
			assert.Len(t, plan.Forgotten, 1)
			assert.Equal(t, 13, n.forgotten)
		}
	}
}

type crampedFS struct{ vfs.FS }

func (crampedFS) GetDiskUsage(string) (vfs.DiskUsage, error) {
	return vfs.DiskUsage{AvailBytes: 1 << 10, TotalBytes: 1 << 30}, nil
}

func TestRepairThatIsRefusedChangesNothing(t *testing.T) {
	s := newSpecimen(t, Options{Shards: 2, EncryptionKey: testKey(1)}, false)
	errNo, lost := errors.New("no"), map[string][]byte{"shard-01/HEAD": nil}
	descriptor := s.files[storedir.DescriptorName]
	for what, c := range map[string]struct {
		changes map[string][]byte
		adjust  func(*Options)
		want    error
		says    string
	}{
		"declined":          {lost, nil, errNo, ""},
		"no room":           {lost, func(o *Options) { o.FS = crampedFS{o.FS} }, ErrFull, "needs"},
		"wrong key":         {lost, func(o *Options) { o.EncryptionKey = testKey(2) }, ErrEncryptionKey, ""},
		"no descriptor":     {map[string][]byte{storedir.DescriptorName: nil}, nil, ErrDamaged, "restore a backup"},
		"ruined descriptor": {map[string][]byte{storedir.DescriptorName: garbled(descriptor, 30, 8, seeded(0))}, nil, ErrDamaged, "restore a backup"},
		"another shard":     {map[string][]byte{"shard-00/HEAD": s.files["shard-01/HEAD"]}, nil, ErrDamaged, "another shard"},
	} {
		opts := s.with(t, c.changes)
		if c.adjust != nil {
			c.adjust(&opts)
		}
		before := treeOf(t, opts.FS, "store")
		_, err := Repair(ctx, "store", opts, func(RepairPlan) error { return errNo })
		assert.ErrorIs(t, err, c.want, what)
		assert.ErrorContains(t, err, c.says, what)
		assert.True(t, maps.EqualFunc(before, treeOf(t, opts.FS, "store"), bytes.Equal), what)
	}

	opts := s.with(t, lost)
	cancelled, cancel := context.WithCancel(ctx)
	before := treeOf(t, opts.FS, "store")
	_, err := Repair(cancelled, "store", opts, func(RepairPlan) error { cancel(); return nil })
	assert.ErrorIs(t, err, context.Canceled)
	assert.True(t, maps.EqualFunc(before, treeOf(t, opts.FS, "store"), bytes.Equal))
}

// TestRepairSurvivesAFailureAtAnyStep takes the disk as a power loss would leave it before each
// change, and as a failure of each change does.
func TestRepairSurvivesAFailureAtAnyStep(t *testing.T) {
	s := newSpecimen(t, Options{Shards: 2}, true)
	changes := map[string][]byte{s.names(".sst")[0]: nil}
	for _, name := range s.names(".log") {
		size := usedSize(s.files[name])
		changes[name] = garbled(s.files[name], size/2, 4, seeded(0))[:size*3/4]
	}
	plan, want := s.repair(t, s.with(t, changes), "")
	require.NotEmpty(t, plan.Forgotten)

	// watched calls step before each change to the disk.
	watched := func(step func(mem *vfs.MemFS) error) Options {
		var mu sync.Mutex
		opts := s.with(t, changes)
		mem := opts.FS.(*vfs.MemFS)
		opts.FS = &faultfs.FS{FS: mem, Hook: func(op faultfs.Op, _ string, do func() error) error {
			mu.Lock()
			defer mu.Unlock()
			if slices.Contains([]faultfs.Op{faultfs.Create, faultfs.Rename, faultfs.Remove, faultfs.Mkdir, faultfs.Sync}, op) {
				if err := step(mem); err != nil {
					return err
				}
			}
			return do()
		}}
		return opts
	}
	random, stride := seeded(0), rounds(25, 1)
	var disks []vfs.FS
	steps := 0
	_, err := Repair(ctx, "store", watched(func(mem *vfs.MemFS) error {
		if steps++; random.IntN(stride) == 0 {
			for _, percent := range []int{0, 50, 100} {
				disks = append(disks, mem.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: percent, RNG: random}))
			}
		}
		return nil
	}), agree)
	require.NoError(t, err)
	for failAt := 0; failAt < steps; failAt += 1 + random.IntN(2*stride-1) {
		left := failAt
		opts := watched(func(*vfs.MemFS) error {
			if left--; left == -1 {
				return syscall.ENOSPC
			}
			return nil
		})
		_, _ = Repair(ctx, "store", opts, agree)
		disks = append(disks, opts.FS.(*faultfs.FS).FS)
	}

	for i, fsys := range disks {
		opts, what := s.opts, fmt.Sprint("disk ", i)
		opts.FS = fsys
		if e, err := Open("store", opts); err == nil {
			require.NoError(t, e.Close())
		} else {
			require.ErrorIs(t, err, ErrDamaged, what)
			_, err = Repair(ctx, "store", opts, agree)
			require.NoError(t, err, what)
		}
		n, gaps := s.check(t, opts, what)
		require.Equal(t, want, n, what)
		require.Equal(t, plan.Forgotten, gaps, what)
		for name := range treeOf(t, fsys, "store") {
			require.NotContains(t, strings.ToLower(name), "repair", what)
		}
	}
	t.Logf("%d steps, %d disks", steps, len(disks))
}

func TestRepairRemovesAPartialCopy(t *testing.T) {
	s := newSpecimen(t, Options{}, false)
	s.files["shard-00/repair.building/000005.sst"] = []byte("an erased result")
	opts := s.with(t, nil)
	plan, _ := s.repair(t, opts, "")
	assert.Equal(t, RepairPlan{Unfinished: true}, plan)
	assert.NotContains(t, treeOf(t, opts.FS, "store"), "shard-00/repair.building/000005.sst")
}

func TestRepairOfGoldenStores(t *testing.T) {
	for format := storedir.FirstFormat; format <= storedir.LatestFormat; format++ {
		for name, key := range goldenKeys {
			t.Run(fmt.Sprintf("format%d/%s", format, name), func(t *testing.T) {
				f := &fixture{t: t, path: t.TempDir(), given: small(Options{EncryptionKey: key, Now: func() time.Time { return epoch.Add(2 * time.Second) }})}
				require.NoError(t, os.CopyFS(f.path, os.DirFS(goldenPath(format, name))))
				linked, elsewhere := filepath.Join(f.path, "shard-01"), filepath.Join(t.TempDir(), "disk")
				require.NoError(t, errors.Join(os.Rename(linked, elsewhere), os.Symlink(elsewhere, linked)))
				plan, err := Repair(ctx, f.path, f.given, agree)
				require.NoError(t, err)
				require.False(t, plan.Needed())

				manifests, _ := filepath.Glob(filepath.Join(f.path, "shard-*", "MANIFEST-*"))
				for _, manifest := range manifests {
					require.NoError(t, os.Remove(manifest))
				}
				plan, err = Repair(ctx, f.path, f.given, agree)
				require.NoError(t, err)
				assert.Len(t, plan.Shards, 2)
				assert.Empty(t, plan.Forgotten)
				assert.FileExists(t, filepath.Join(elsewhere, "HEAD"))

				f.start()
				defer f.Close()
				_, err = Repair(ctx, f.path, f.given, agree)
				assert.ErrorIs(t, err, ErrInUse)
				assert.Equal(t, format, f.desc.Format)
				f.requireReplay("last")
				if format >= storedir.FormatWithQuarantine {
					for _, key := range []string{"quarantined", "nameless"} {
						f.requireQuarantined(key)
						f.resolve(key, Update{Kind: Fail})
					}
				}
				checkGoldenRecords(t, f, golden(t, format, name+".token"), false)
			})
		}
	}
}
