package idemkv

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
)

const damageKeys = 60

// storeFiles returns a store with tables, summaries, a hole and a WAL, as a kill leaves it or as Close does.
func storeFiles(t *testing.T, killed bool) map[string][]byte {
	var frozen sync.RWMutex
	t.Chdir(t.TempDir())
	opts := packEagerly(small(Options{FS: freezable(disk.OS, &frozen)}))
	opts.tuning.segmentBytes = 4 << 10
	f := newFixture(t, opts)
	for k := range damageKeys {
		if f.put(fmt.Sprint(k), 0); k == damageKeys/3 || k == 2*damageKeys/3 {
			f.reopen()
		}
	}
	f.seal()
	f.waste()
	f.seal()
	f.tick()
	require.True(t, hasHole(f.Engine))
	f.acquire(request("open"))
	f.seal()
	f.put("tail", 0)
	if killed {
		frozen.Lock()
		defer frozen.Unlock()
		return readTree(t, f.path)
	}
	require.NoError(t, f.Close())
	return readTree(t, f.path)
}

func memoryStore(t *testing.T, files map[string][]byte) Options {
	fs := vfs.NewMem()
	for name, data := range files {
		require.NoError(t, fs.MkdirAll(filepath.Dir(filepath.Join("store", name)), 0o700))
		require.NoError(t, disk.WriteFile(fs, filepath.Join("store", name), slices.Clone(data)))
	}
	return small(Options{FS: fs, Now: new(fakeClock).Now})
}

// TestDamageIsNeverANewKey removes, shortens and alters each file in turn.
func TestDamageIsNeverANewKey(t *testing.T) {
	random, cases, noticed := seeded(0), 0, 0
	for _, killed := range []bool{false, true} {
		files := storeFiles(t, killed)
		for _, name := range slices.Sorted(maps.Keys(files)) {
			data := files[name]
			used := len(bytes.TrimRight(data, "\x00"))
			variants := map[string][]byte{"removed": nil, "emptied": {}}
			for i := 0; used > 0 && i < rounds(4, 150); i++ {
				at := random.IntN(used)
				if i < 2 {
					at = used - 1 - random.IntN(min(used, 60)) // where a torn write would be
				}
				if i%4 == 0 {
					variants[fmt.Sprint("cut at ", at)] = data[:at]
					continue
				}
				flipped := slices.Clone(data)
				flipped[at] ^= 1 << random.IntN(8)
				variants[fmt.Sprint("flipped at ", at)] = flipped
			}
			for how, variant := range variants {
				damaged := maps.Clone(files)
				if damaged[name] = variant; variant == nil {
					delete(damaged, name)
				}
				if cases++; checkDamaged(t, memoryStore(t, damaged), fmt.Sprintf("%s %s (killed: %v)", name, how, killed)) {
					noticed++
				}
			}
		}
	}
	require.Greater(t, noticed, cases/3)
	t.Logf("%d damaged stores: %d gave errors, and the others every record", cases, noticed)
}

func checkDamaged(t *testing.T, opts Options, what string) (noticed bool) {
	e, err := Open("store", opts)
	if err != nil {
		require.True(t, errors.Is(err, ErrDamaged) || errors.Is(err, ErrNewerFormat), "%s: %v", what, err)
		_, err = Open("store", opts)
		require.Error(t, err, "%s: the second Open took the damage for the truth", what)
		return true
	}
	defer e.Close()
	keys := []string{"tail"} // the last write, which a WAL that is cut short loses first
	for k := range damageKeys {
		keys = append(keys, fmt.Sprint(k))
	}
	for _, key := range keys {
		claim, err := e.Claim(ctx, request(key))
		if errors.Is(err, ErrUnavailable) {
			noticed = true
			continue
		}
		require.ErrorIs(t, err, ErrCompleted, what)
		require.Equal(t, resultOf(key), claim.Record.Result, what)
	}
	_, err = e.Claim(ctx, request("open"))
	require.True(t, errors.Is(err, ErrInFlight) || errors.Is(err, ErrQuarantined), "%s: %v", what, err)
	if noticed {
		require.ErrorIs(t, e.Verify(ctx, nil), ErrDamaged, what)
	}
	return noticed
}

func TestDamagedSummariesAreRebuilt(t *testing.T) {
	files, summaries := storeFiles(t, false), 0
	db, err := pebble.Open("store/shard-00", &pebble.Options{FS: memoryStore(t, files).FS, ReadOnly: true, Logger: quietLogger{}})
	require.NoError(t, err)
	levels, err := db.SSTables()
	require.NoError(t, errors.Join(err, db.Close()))
	for _, table := range slices.Concat(levels...) {
		if key := table.Smallest.UserKey; key[6]&0x3f == 0x3f { // the labels and the summary
			files[fmt.Sprintf("shard-00/%s.sst", table.FileNum)][20] ^= 0xff
			summaries++
		}
	}
	require.Greater(t, summaries, 1)
	var logged bytes.Buffer
	f := &fixture{t: t, path: "store", given: memoryStore(t, files), time: new(fakeClock)}
	f.given.Logger = slog.New(slog.NewTextHandler(&logged, nil))
	f.start()
	defer f.Close()

	assert.Contains(t, logged.String(), "cannot be read")
	for k := range damageKeys {
		f.requireReplay(fmt.Sprint(k))
		assert.Len(t, f.keys(f.Find(ctx, Query{RequestID: fmt.Sprint("req-", k)})), 1)
	}
	assert.ErrorIs(t, f.Verify(ctx, nil), ErrDamaged)
	restored, _ := f.restored(f.backup(), Options{})
	assert.NoError(t, restored.Verify(ctx, nil))
	restored.requireReplay("0")
	assert.ErrorIs(t, f.Health(), ErrDamaged)
	f.tick()
	assert.NoError(t, errors.Join(f.Health(), f.Verify(ctx, nil)), "compaction has rewritten their segments")
}

type quietLogger struct{ pebble.Logger }

func (quietLogger) Infof(string, ...any) {}
