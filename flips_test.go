package idemkv

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/pack"
)

// busyStore is a store as concurrent callers leave it: full frames, several segments, and
// an active one that is partly in a table and partly in the WAL. Every 50th key stays open.
func busyStore(t *testing.T, opts Options, keys int, killed bool) *specimen {
	mem := vfs.NewMem()
	var frozen sync.RWMutex
	opts.FS, opts.tuning = freezable(mem, &frozen), tuning{segmentBytes: 256 << 10, manualCompaction: true}
	opts.tuning.tableRecords = int64(keys / 4) // Open packs the older half
	f := newFixture(t, opts)
	const callers = 32
	for _, span := range [][2]int{{0, keys * 19 / 20}, {keys * 19 / 20, keys}} {
		f.reopen()
		var group sync.WaitGroup
		for c := range callers {
			group.Go(func() {
				for k := span[0] + c; k < span[1]; k += callers {
					claim, err := f.Claim(ctx, request(fmt.Sprint(k)))
					if assert.NoError(t, err) && k%50 != 0 {
						assert.NoError(t, f.Complete(ctx, claim.Token, busyResult(k)))
					}
				}
			})
		}
		group.Wait()
	}
	if killed {
		frozen.Lock()
		defer frozen.Unlock()
	} else {
		require.NoError(t, f.Close())
	}
	return &specimen{opts: f.given, files: treeOf(t, mem, f.path)}
}

var busyBytes = incompressible(1 << 20)

func busyResult(k int) Result { return Result{Body: busyBytes[k*100:][:512]} }

// TestFlippedBits flips one bit at a time, anywhere in the bytes that a store's files use.
func TestFlippedBits(t *testing.T) {
	skipUnderRace(t)
	const keys = 2000
	var lost []int // for each flip, the keys that it made unreadable
	repairs, random := 0, seeded(0)
	for i := range 4 {
		var opts Options
		if i >= 2 {
			opts.EncryptionKey = testKey(1)
		}
		s := busyStore(t, opts, keys, i%2 == 0)
		names, total := slices.Sorted(maps.Keys(s.files)), 0
		for _, name := range names {
			total += 8 * usedSize(s.files[name])
		}
		for range rounds(60, 5000) / 4 {
			file, bit := 0, random.IntN(total)
			for ; bit >= 8*usedSize(s.files[names[file]]); file++ {
				bit -= 8 * usedSize(s.files[names[file]])
			}
			what := fmt.Sprintf("store %d, %s, bit %d", i, names[file], bit)
			opts := s.with(t, map[string][]byte{names[file]: flipped(s.files[names[file]], bit)})
			e, err := Open("store", opts)
			if err != nil {
				repairs++
				plan, err := Repair(ctx, "store", opts, agree)
				require.NoError(t, err, what)
				require.Empty(t, plan.Forgotten, what)
				e, err = Open("store", opts)
				require.NoError(t, err, what)
			}
			lost = append(lost, countQuarantined(t, e, keys, what))
			require.NoError(t, e.Close(), what)
		}
	}
	slices.Sort(lost)
	harmless, _ := slices.BinarySearch(lost, 1)
	require.Less(t, harmless, len(lost), "no flip hit a record")
	hit := lost[harmless:]
	t.Logf("%d flips: %d needed a repair; %d cost no key; the other %d quarantined a median of %d keys, %d at the 90th percentile, %d at the 99th, and at most %d",
		len(lost), repairs, harmless, len(hit), hit[len(hit)/2], hit[len(hit)*9/10], hit[len(hit)*99/100], hit[len(hit)-1])
}

// countQuarantined retries every key of a busyStore. Each must get its own answer, or be quarantined.
func countQuarantined(t *testing.T, e *Engine, keys int, what string) (n int) {
	for k := range keys {
		claim, err := e.Claim(ctx, request(fmt.Sprint(k)))
		if errors.Is(err, pack.ErrUnreadable) {
			require.NoError(t, e.tendIndex(ctx), what)
			claim, err = e.Claim(ctx, request(fmt.Sprint(k)))
		}
		switch {
		case errors.Is(err, ErrQuarantined):
			n++
		case k%50 == 0:
			require.ErrorIs(t, err, ErrInFlight, what)
		case !errors.Is(err, ErrCompleted) || !slices.Equal(claim.Record.Result.Body, busyResult(k).Body):
			require.Fail(t, "a key is new, or has a wrong result", "%s: key %d: %v", what, k, err)
		}
	}
	require.NoError(t, e.compact(ctx, false), what)
	require.NoError(t, e.errUnconfined(), what)
	require.EqualValues(t, n, e.held.quarantined.Load(), what)
	return n
}
