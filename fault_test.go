package idemkv

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/faultfs"
)

// siteOf names a kind of operation on a kind of file, such as "sync .log".
func siteOf(op faultfs.Op, name string) string {
	if strings.HasSuffix(name, ".pack") {
		name = ".pack"
	}
	return string(op) + " " + strings.Map(func(r rune) rune {
		if r >= '0' && r <= '9' {
			return -1
		}
		return r
	}, filepath.Base(name))
}

// TestInjectedErrors fails each kind of operation on each kind of file, at several
// of the places where three lives of a store use it, once or for a while. The same
// engine must then work again.
func TestInjectedErrors(t *testing.T) {
	recovered := map[string]uint64{}
	run := func(site string, nth int, lasting bool) (counts map[string]int) {
		var mu sync.Mutex
		counts = map[string]int{}
		fs := vfs.NewMem()
		faulty := &faultfs.FS{FS: fs, Hook: faultfs.Before(func(op faultfs.Op, name string) error {
			mu.Lock()
			defer mu.Unlock()
			at := siteOf(op, name)
			if counts[at]++; at == site && (counts[at] == nth || lasting && counts[at] > nth) {
				return syscall.EIO
			}
			return nil
		})}
		l := &ledger{t: t, failure: func(err error) {
			assert.ErrorIs(t, err, ErrUnavailable, "%s #%d", site, nth)
			assert.ErrorContains(t, err, syscall.EIO.Error(), "%s #%d", site, nth)
		}}
		l.mend = func() bool {
			mu.Lock()
			defer mu.Unlock()
			lasting = lasting && counts[site] < nth
			return true
		}
		random := seeded(0)
		for range 3 {
			l.life("store", packEagerly(Options{FS: faulty}), random, 8)
		}
		recovered[site] += l.recoveries
		l.failure = func(err error) { assert.NoError(t, err, "after %s #%d", site, nth) }
		l.life("store", Options{FS: fs}, random, 5)
		return counts
	}

	// Which operations a run reaches depends on how its goroutines interleave.
	counts, hit, faults := map[string]int{}, map[string]bool{}, 0
	for range 10 {
		maps.Copy(counts, run("", 0, false))
	}
	random := seeded(1)
	for _, site := range slices.Sorted(maps.Keys(counts)) {
		order := random.Perm(counts[site])
		for i := 0; i < min(len(order), rounds(1, 40)) || !hit[site] && i < 50; i++ {
			nth := 1 + order[i%len(order)]
			if run(site, nth, random.IntN(2) == 0)[site] >= nth {
				hit[site] = true
				faults++
			}
			require.False(t, t.Failed(), "%s #%d", site, nth)
		}
	}
	for _, site := range []string{"sync .log", "write .log", "reuse .log", "stat .log", "write .sst", "sync .sst", "read .sst", "write MANIFEST-", "sync MANIFEST-", "write HEAD", "write .pack", "read .pack"} {
		// These must be covered, even if no run so far has happened to reach them in an open store.
		for tries := 0; !hit[site] || recovered[site] == 0 && !strings.HasPrefix(site, "read") && !strings.HasSuffix(site, ".pack"); tries++ {
			require.Less(t, tries, 1000, "the store no longer does this: %s", site)
			if nth := 1 + random.IntN(max(counts[site], 1)); run(site, nth, false)[site] >= nth {
				hit[site] = true
				faults++
			}
		}
	}
	var recoveries uint64
	for _, n := range recovered {
		recoveries += n
	}
	t.Logf("%d faults at %d kinds of operation and file, and %d recoveries in place", faults, len(hit), recoveries)
}

func TestFailedReadIsNotANewKey(t *testing.T) {
	var broken atomic.Bool
	f := newFixture(t, small(Options{FS: &faultfs.FS{FS: vfs.NewMem(), Hook: faultfs.Before(func(op faultfs.Op, _ string) error {
		if broken.Load() && op == faultfs.Read {
			return syscall.EIO
		}
		return nil
	})}}))
	f.put("k", 0)
	for k := range 50 { // so that Open has no reason to read its block
		f.put(fmt.Sprint(k), 0)
	}
	f.reopen()
	broken.Store(true)
	_, err := f.Claim(ctx, request("k"))
	assert.True(t, errors.Is(err, ErrUnavailable) && errors.Is(err, syscall.EIO), err)
	broken.Store(false)
	f.requireReplay("k")
}
