package idemkv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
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

	"github.com/idemkv/idemkv/internal/faultfs"
	"github.com/idemkv/idemkv/internal/storedir"
)

func TestRepairLosesNothingToAFlippedBit(t *testing.T) {
	skipUnderRace(t)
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
	skipUnderRace(t)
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
		// It takes both of a segment's tables to lose it.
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
			_, noHead := c.changes[head]
			assert.Equal(t, c.lost || noHead, plan.FencesOpenRecords, what)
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
	skipUnderRace(t)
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

func TestRepairDeletesOnlyTheStoresFiles(t *testing.T) {
	s := newSpecimen(t, Options{}, false)
	foreign := []string{"shard-00/saved-copy/000002.log", "shard-00/000002.log.bak", "shard-00/HEAD.old"}
	own := []string{"shard-00/index/derived", "shard-00/MANIFEST-000900", "shard-00/OPTIONS-000901", "shard-00/000902.sst"}
	for _, name := range slices.Concat(foreign, own) {
		s.files[name] = []byte("text")
	}
	opts := s.with(t, map[string][]byte{"shard-00/HEAD": nil})
	s.repair(t, opts, "")
	left := treeOf(t, opts.FS, "store")
	assert.Subset(t, slices.Collect(maps.Keys(left)), foreign)
	for _, name := range own {
		assert.NotContains(t, left, name)
	}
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

				heads, _ := filepath.Glob(filepath.Join(f.path, "shard-*", "HEAD"))
				for _, head := range heads {
					data, err := os.ReadFile(head)
					require.NoError(t, err)
					require.NoError(t, os.WriteFile(head, flipped(data, 0), 0o600))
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
				assert.Equal(t, storedir.LatestFormat, f.desc.Format)
				f.requireReplay("last")
				if format >= 3 {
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
