package ranking

import (
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
)

// requireHonest checks each bound of r against the true counts.
func requireHonest(t *testing.T, r idem.Ranking, truth map[string]uint64) {
	t.Helper()
	listed := map[string]bool{}
	for _, c := range r.Scopes() {
		listed[c.Scope] = true
		require.LessOrEqual(t, c.AtLeast, truth[c.Scope], c.Scope)
		require.GreaterOrEqual(t, c.AtMost, truth[c.Scope], c.Scope)
	}
	for scope, n := range truth {
		if !listed[scope] && n > r.OthersAtMost {
			t.Fatalf("%s has %d, but others have at most %d", scope, n, r.OthersAtMost)
		}
	}
}

func TestAHeavyScopeIsFoundAmongAMillion(t *testing.T) {
	var table Table
	for i := range 1_000_000 {
		table.Add(strconv.Itoa(i), 1)
		if i >= 500_000 && i%50 == 0 {
			table.Add("heavy", 1)
		}
	}
	require.LessOrEqual(t, len(table.entries), 2*kept)
	r := Rank(&table)
	require.Equal(t, "heavy", r.Top[0].Scope)
	require.LessOrEqual(t, r.Top[0].AtLeast, uint64(10_000))
	require.GreaterOrEqual(t, r.Top[0].AtMost, uint64(10_000))
	require.LessOrEqual(t, r.Top[0].AtMost-r.Top[0].AtLeast, r.Total/kept)
}

func TestBoundsHoldAcrossTables(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 1))
		skewed := rand.NewZipf(random, 1.01, float64(1+10*seed), 2000)
		tables, truth := []*Table{{}, {}}, map[string]uint64{}
		for i := range 6000 { // the heavy scopes change as time passes
			scope, n := strconv.Itoa(int(skewed.Uint64())+i/1000*20), 1+random.Uint64N(100)
			tables[i/3000].Add(scope, n)
			truth[scope] += n
		}
		r := Rank(tables...)
		requireHonest(t, r, truth)
		for _, c := range r.Scopes() {
			require.LessOrEqual(t, c.AtMost-c.AtLeast, r.Total/kept)
		}
	}
}

func TestATableDoesNotPinTheCallersString(t *testing.T) {
	body := strings.Repeat("x", 1<<20)
	var table Table
	table.Add(body[:8], 1)
	table.Add(body[:8], 1)
	require.NotSame(t, unsafe.StringData(body), unsafe.StringData(Rank(&table).Top[0].Scope))
}

func TestOldEventsAreForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var recent Recent
		clock := NewClock()
		scopes := func() []idem.ScopeCount { return recent.Rank(clock.Elapsed()).Scopes() }
		recent.Add(&clock, "old", 1000, 1)
		synctest.Sleep(2*period - time.Second)
		recent.Add(&clock, "new", 1, 2)
		require.Len(t, scopes(), 2)
		synctest.Sleep(time.Second)
		require.Equal(t, []idem.ScopeCount{{Scope: "new", AtLeast: 1, AtMost: 1}}, scopes())
		require.Equal(t, period, time.Since(clock.Since(clock.Elapsed())))

		recent.Add(&clock, "new", 1, 3)
		synctest.Sleep(2 * period)
		require.Empty(t, scopes())
	})
}

func TestAStormIsSampledAndACalmIsExact(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var recent Recent
		clock, truth, serial := NewClock(), map[string]uint64{}, uint64(0)
		add := func(scope string, n uint64) {
			serial++
			recent.Add(&clock, scope, n, serial)
			truth[scope] += n
		}
		for i := range 200_000 { // in strict turns, which taking every nth event would get wrong
			add("even", 1)
			add("odd"+strconv.Itoa(i%4), 1)
		}
		add("one large", 50_000)
		r := recent.Rank(clock.Elapsed())
		require.True(t, r.Sampled)
		require.Less(t, recent.counted, uint64(10*exactPerSecond))
		requireHonest(t, r, truth)
		require.Len(t, r.Scopes(), 6)
		require.InEpsilon(t, 200_000, r.Top[0].AtLeast, 0.25)

		synctest.Sleep(2 * period)
		for range 5000 {
			add("calm", 1)
			synctest.Sleep(time.Millisecond)
		}
		require.Equal(t, idem.Ranking{Top: [10]idem.ScopeCount{{Scope: "calm", AtLeast: 5000, AtMost: 5000}}, Total: 5000}, recent.Rank(clock.Elapsed()))
	})
}

func TestConcurrentCallers(t *testing.T) {
	var (
		recent  Recent
		serial  atomic.Uint64
		callers sync.WaitGroup
	)
	clock := NewClock()
	for _, scope := range []string{"a", "b", "c"} {
		callers.Go(func() {
			for i := range 20_000 {
				if recent.Add(&clock, scope, 1, serial.Add(1)); i%1000 == 0 {
					recent.Rank(clock.Elapsed())
				}
			}
		})
	}
	callers.Wait()
	requireHonest(t, recent.Rank(clock.Elapsed()), map[string]uint64{"a": 20_000, "b": 20_000, "c": 20_000})
}
