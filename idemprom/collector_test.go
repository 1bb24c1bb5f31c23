package idemprom_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemprom"
)

type fixed struct {
	stats idemkv.Stats
	err   error
}

func (f fixed) Stats(context.Context) (idemkv.Stats, error) { return f.stats, f.err }

func scrape(t *testing.T, source idemprom.Source) string {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, registry.Register(idemprom.NewCollector(source)))
	w := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	require.Equal(t, http.StatusOK, w.Code, w.Body.String())
	return w.Body.String()
}

func requireLines(t *testing.T, text string, lines ...string) {
	t.Helper()
	require.Subset(t, strings.Split(text, "\n"), lines)
}

func TestFollowsAnEngine(t *testing.T) {
	store, err := idemkv.Open(t.TempDir(), idemkv.Options{MaxRecords: 2})
	require.NoError(t, err)
	defer store.Close()
	requireLines(t, scrape(t, store), "idemkv_up 1", "idemkv_healthy 1")

	do := func(key, payload string, outcome error) {
		req := idemkv.Request{Scope: "secret-scope", Key: key, Fingerprint: idemkv.FingerprintOf([]byte(payload))}
		_, _, _ = idemkv.Do(t.Context(), store, req, func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
			return idemkv.Result{}, outcome
		})
	}
	for range 4 {
		do("secret-1", "a", nil)
	}
	do("secret-1", "b", nil)
	do("secret-2", "a", errors.New("timeout"))
	do("secret-3", "a", nil)

	text := scrape(t, store)
	requireLines(t, text, `idemkv_claims_total{answer="acquired"} 2`, `idemkv_claims_total{answer="replayed"} 3`,
		`idemkv_claims_total{answer="conflict"} 1`, `idemkv_updates_total{kind="abandon"} 1`, "idemkv_unavailable_total 1",
		"idemkv_indeterminate_records 1", "idemkv_time_in_flight_seconds_count 1", "idemkv_up 1", "idemkv_healthy 0")
	require.NotContains(t, text, "secret")
	problems, err := promlint.New(strings.NewReader(text)).Lint()
	require.NoError(t, err)
	require.Empty(t, problems)

	require.NoError(t, store.Close())
	text = scrape(t, store)
	requireLines(t, text, "idemkv_up 0", `idemkv_claims_total{answer="acquired"} 2`)
	require.NotContains(t, text, "idemkv_indeterminate_records")
}

func TestExportsEachNumberOfStatsOnce(t *testing.T) {
	var stats idemkv.Stats
	names := make(map[int]string)
	for field, value := range reflect.ValueOf(&stats).Elem().Fields() {
		if field.Name == "TopScopes" { // scopes must not become labels
			continue
		}
		n := 1000 + field.Index[0]
		switch {
		case field.Type == reflect.TypeFor[idemkv.Histogram]():
			value.Set(reflect.ValueOf(idemkv.Histogram{Sum: time.Duration(n) * time.Second}))
		case field.Type == reflect.TypeFor[time.Duration]():
			value.SetInt(int64(n) * int64(time.Second))
		default:
			value.Set(reflect.ValueOf(n).Convert(field.Type))
		}
		names[n] = field.Name
	}
	text := scrape(t, fixed{stats: stats})
	for n, name := range names {
		require.Equal(t, 1, strings.Count(text, " "+strconv.Itoa(n)+"\n"), name)
	}
}

// damaged is a store that has quarantined records, and takes new keys.
type damaged struct{ fixed }

func (damaged) Health() error { return idemkv.ErrQuarantined }
func (damaged) Ready() error  { return nil }

func TestQuarantineLeavesAStoreHealthy(t *testing.T) {
	text := scrape(t, damaged{fixed{stats: idemkv.Stats{Quarantined: 3, Recoveries: 2}}})
	requireLines(t, text, "idemkv_healthy 1", "idemkv_quarantined_records 3", "idemkv_recoveries_total 2")
}

func TestBucketsAreCumulative(t *testing.T) {
	var stats idemkv.Stats
	stats.SyncLatency.Counts[0], stats.SyncLatency.Counts[10], stats.SyncLatency.Counts[31] = 1, 2, 4
	requireLines(t, scrape(t, fixed{stats: stats}),
		`idemkv_sync_duration_seconds_bucket{le="0.000512"} 1`, `idemkv_sync_duration_seconds_bucket{le="0.001024"} 3`,
		`idemkv_sync_duration_seconds_bucket{le="1073.741824"} 3`, `idemkv_sync_duration_seconds_bucket{le="+Inf"} 7`)
}

func TestFailureWithoutCountersIsNoRestart(t *testing.T) {
	text := scrape(t, fixed{err: idemkv.ErrUnavailable})
	requireLines(t, text, "idemkv_up 0")
	require.NotContains(t, text, "_total")
}

func TestTwoStoresShareARegistry(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	for _, name := range []string{"charges", "payouts"} {
		labelled := prometheus.WrapRegistererWith(prometheus.Labels{"store": name}, registry)
		require.NoError(t, labelled.Register(idemprom.NewCollector(fixed{})))
	}
	_, err := registry.Gather()
	require.NoError(t, err)
}
