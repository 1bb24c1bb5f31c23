package idemkv

import (
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/faultfs"
	"github.com/idemkv/idemkv/internal/logdb"
)

var (
	errPowerLoss = errors.New("the power is off")
	errGlitch    = errors.New("the disk has lost a write")
)

// A fuse lets some number of changes through, and then keeps what a crash leaves.
type fuse struct {
	mu        sync.Mutex // one operation at a time, since CrashClone can deadlock against others
	fs        *vfs.MemFS
	left      int
	aim       string // a step of compaction at which it blows, however much is left
	crash     func(*vfs.MemFS) *vfs.MemFS
	survivor  *vfs.MemFS
	lastStep  string // of a compaction, while one is under way
	blownWhen string

	// glitch counts down to a change that fails while the power is on. As on Linux, a file whose sync
	// has failed still reads as it was written, but no later sync brings those bytes to the disk.
	glitch     int
	unsyncable map[string]bool
}

func (f *fuse) hook(op faultfs.Op, name string, do func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch op {
	case faultfs.Read, faultfs.Stat, faultfs.List, faultfs.Close, faultfs.DiskUsage, faultfs.Lock, faultfs.Open:
		return do()
	}
	if f.left--; f.left < 0 && f.survivor == nil {
		f.survivor, f.blownWhen = f.crash(f.fs), f.lastStep
	}
	if f.survivor != nil {
		return errPowerLoss
	}
	if f.glitch--; f.glitch == 0 {
		info, err := f.fs.Stat(name)
		f.unsyncable[name] = op == faultfs.Sync && err == nil && !info.IsDir()
		f.glitch = f.left % 60 // often in the healing, and sometimes never
		return errGlitch
	}
	switch {
	case op == faultfs.Create, op == faultfs.Write && f.fs.PathBase(name) == logdb.HeadName: // the same bytes are written anew
		delete(f.unsyncable, name)
	case op == faultfs.Sync && f.unsyncable[name]:
		return nil
	}
	return do()
}

func (f *fuse) intact() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.survivor == nil
}

func (f *fuse) step(name string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.lastStep = name; name == f.aim && f.survivor == nil {
		f.survivor, f.blownWhen = f.crash(f.fs), name
	}
}

// TestPowerLoss crashes one store again and again, from its creation on. Half of the
// stores also meet failed writes in between, and heal.
func TestPowerLoss(t *testing.T) {
	const crashesPerStore = 40
	crashes, withHoles, acks, recoveries, when := 0, 0, int64(0), uint64(0), map[string]int{}
	steps := []string{"opening", "swept", "copied", "dropped"}
	for store := 0; crashes < rounds(160, 100_000) && !t.Failed(); store++ {
		random := seeded(store)
		l := &ledger{t: t, failure: func(err error) {
			assert.True(t, errors.Is(err, errPowerLoss) || errors.Is(err, errGlitch), "store %d: %v", store, err)
		}}
		unsyncable := map[string]bool{}
		opts := Options{Shards: 1 + store%2}
		if store%3 == 0 {
			opts.tuning.hashMask = collide
		}
		if store%5 < 3 {
			opts = packEagerly(opts)
		}
		if store%4 == 1 {
			opts.EncryptionKey = testKey(1)
		}
		fs := vfs.NewCrashableMem()
		if store%2 == 0 { // as an application would, with no sync
			require.NoError(t, fs.MkdirAll("data/store", 0o700))
		}
		if store == 2 {
			createWithHole(t, fs, "data/store")
		}
		for until := crashes + crashesPerStore; crashes < until && !t.Failed(); {
			f := &fuse{fs: fs, left: random.IntN(300 * opts.Shards), crash: randomCrash(random), lastStep: "opening", unsyncable: unsyncable}
			if l.mend = f.intact; store%4 >= 2 {
				f.glitch, f.left = 1+random.IntN(f.left+1), f.left+random.IntN(200)
			}
			// Where a random crash lands depends on scheduling, so the first ones are aimed.
			if crashes == 0 {
				f.left = 0
			} else if crashes < len(steps) {
				f.left, f.aim = math.MaxInt, steps[crashes]
			}
			opts.FS, opts.tuning.compactionStep = &faultfs.FS{FS: fs, Hook: f.hook}, f.step
			l.life("data/store", opts, random, 10)
			if f.survivor == nil {
				require.Less(t, l.time.Now().Sub(epoch), time.Hour, "no life reaches the step %q", f.aim)
				continue
			}
			if f.survivor != fs {
				crashes++
				when[f.blownWhen]++
				clear(unsyncable)
			}
			fs = f.survivor
		}
		opts.FS, opts.tuning.compactionStep, l.mend = fs, nil, nil
		l.life("data/store", opts, random, 0)
		acks += l.acks.Load()
		withHoles += l.withHoles
		recoveries += l.recoveries
	}
	for _, step := range steps {
		require.Positive(t, when[step], "no crash after %s", step)
	}
	require.Positive(t, withHoles, "no log was recovered with a hole")
	require.Positive(t, recoveries, "no store healed")
	t.Logf("%d power losses, %d acknowledged writes, %d restarts with a hole, %d recoveries in place; the last step before each loss: %v",
		crashes, acks, withHoles, recoveries, when)
}

// randomCrash keeps none, some or all of what was not synced. One in five only
// kills the process: all stays readable, but is as unsynced as before.
func randomCrash(random *rand.Rand) func(*vfs.MemFS) *vfs.MemFS {
	cfg := vfs.CrashCloneCfg{UnsyncedDataPercent: []int{0, 0, 50, 90, -1}[random.IntN(5)], RNG: rand.New(rand.NewPCG(random.Uint64(), 0))}
	return func(fs *vfs.MemFS) *vfs.MemFS {
		if cfg.UnsyncedDataPercent < 0 {
			return fs
		}
		return fs.CrashClone(cfg)
	}
}

// createWithHole leaves a closed store whose log has a hole.
func createWithHole(t *testing.T, fs vfs.FS, path string) {
	f := &fixture{t: t, path: path, given: sealByHand(Options{FS: fs, Now: new(fakeClock).Now})}
	f.start()
	f.anchor("old")
	f.waste()
	f.seal()
	f.tick()
	require.True(t, hasHole(f.Engine))
	require.NoError(t, f.Close())
}
