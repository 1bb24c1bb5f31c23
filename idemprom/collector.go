// Package idemprom exports a store's [idem.Stats] to Prometheus.
//
// No metric is labelled with a scope or a key. To find the integration behind a
// number, use [idemkv.Options.Observer]. docs/operations.md lists the metrics
// and the alerts that are worth having.
package idemprom

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/idemkv/idemkv/idem"
)

// A Source is a store that has statistics, such as any [idem.Operable].
type Source interface {
	Stats(ctx context.Context) (idem.Stats, error)
}

// statsTimeout keeps a database that hangs from outlasting Prometheus's default scrape timeout.
const statsTimeout = 5 * time.Second

// NewCollector returns a collector that calls source.Stats once for each scrape.
//
// If that fails, the scrape still succeeds: idemkv_up is 0, and the gauges are
// left out, since a zero would end the alerts on them. If source has a Health
// method, as [idemkv.Engine] does, idemkv_healthy reports it.
//
// To register several stores, give each a label with [prometheus.WrapRegistererWith].
func NewCollector(source Source) prometheus.Collector { return collector{source} }

type collector struct{ source Source }

func (collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{up, healthy, timeInFlight, syncLatency} {
		descs <- desc
	}
	var none idem.Stats
	for _, s := range append(counters(&none), gauges(&none)...) {
		descs <- s.desc
	}
}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), statsTimeout)
	defer cancel()
	stats, err := c.source.Stats(ctx)
	metrics <- success(up, err)
	if store, ok := c.source.(interface{ Health() error }); ok {
		metrics <- success(healthy, store.Health())
	}
	if err != nil && stats == (idem.Stats{}) { // zeros would look like a restart
		return
	}
	for _, s := range counters(&stats) {
		metrics <- s.metric(prometheus.CounterValue)
	}
	metrics <- histogram(timeInFlight, stats.TimeInFlight)
	metrics <- histogram(syncLatency, stats.SyncLatency)
	if err == nil {
		for _, s := range gauges(&stats) {
			metrics <- s.metric(prometheus.GaugeValue)
		}
	}
}

func success(desc *prometheus.Desc, err error) prometheus.Metric {
	s := sample{desc: desc}
	if err == nil {
		s.value = 1
	}
	return s.metric(prometheus.GaugeValue)
}

func histogram(desc *prometheus.Desc, h idem.Histogram) prometheus.Metric {
	buckets := make(map[float64]uint64)
	var atMost uint64
	for i, count := range h.Counts[:len(h.Counts)-1] { // the last is +Inf, which is implied
		atMost += count
		buckets[h.Bound(i).Seconds()] = atMost
	}
	return prometheus.MustNewConstHistogram(desc, h.Count(), h.Sum.Seconds(), buckets)
}

func describe(name, help string, label ...string) *prometheus.Desc {
	return prometheus.NewDesc("idemkv_"+name, help, label, nil)
}

var (
	up      = describe("up", "Whether the store's statistics could be read.")
	healthy = describe("healthy", "Whether the store takes new keys.")

	claims      = describe("claims_total", "Claims, by their answer.", "answer")
	updates     = describe("updates_total", "Updates that changed a record, by kind.", "kind")
	takeOvers   = describe("takeovers_total", "Claims that acquired an indeterminate record.")
	stale       = describe("stale_completions_total", "Completions and failures refused because the attempt had lost its record.")
	unavailable = describe("unavailable_total", "Claims and updates refused because the store could not read or write.")
	expired     = describe("expired_total", "Records removed after their retention.")
	writes      = describe("writes_total", "Entries made durable.")
	rewritten   = describe("rewritten_bytes", "Bytes written by Pebble's own compactions since the store was opened.")

	timeInFlight = describe("time_in_flight_seconds", "Time from a record's first claim to its completion or failure.")
	syncLatency  = describe("sync_duration_seconds", "Time taken by each commit.")

	records       = describe("records", "Records, including expired ones that are not yet removed.")
	inFlight      = describe("in_flight_records", "Records that an attempt owns.")
	indeterminate = describe("indeterminate_records", "Records whose outcome is unknown.")
	oldest        = describe("oldest_indeterminate_age_seconds", "Time since the first claim of the oldest indeterminate record.")
	waiters       = describe("waiters", "Duplicates that are waiting for an attempt in flight.")
	diskBytes     = describe("disk_bytes", "Size of the store on disk.")
	liveBytes     = describe("live_bytes", "Size of the current entries in the log.")
	indexBytes    = describe("index_bytes", "Size of the index.")
)

// A sample is one series at one moment.
type sample struct {
	desc   *prometheus.Desc
	value  float64
	labels []string
}

func sampleOf[N int64 | uint64 | float64](desc *prometheus.Desc, value N, labels ...string) sample {
	return sample{desc, float64(value), labels}
}

func (s sample) metric(kind prometheus.ValueType) prometheus.Metric {
	return prometheus.MustNewConstMetric(s.desc, kind, s.value, s.labels...)
}

// counters returns what the process has counted, which outlives a failure of the store.
func counters(s *idem.Stats) []sample {
	return []sample{
		sampleOf(claims, s.Claims, "acquired"),
		sampleOf(claims, s.Replays, "replayed"),
		sampleOf(claims, s.Conflicts, "conflict"),
		sampleOf(claims, s.InFlightRefusals, "in_flight"),
		sampleOf(claims, s.IndeterminateRefusals, "indeterminate"),
		sampleOf(updates, s.Renewals, idem.Renew.String()),
		sampleOf(updates, s.Completions, idem.Complete.String()),
		sampleOf(updates, s.Failures, idem.Fail.String()),
		sampleOf(updates, s.Releases, idem.Release.String()),
		sampleOf(updates, s.Abandons, idem.Abandon.String()),
		sampleOf(updates, s.Voids, idem.Void.String()),
		sampleOf(takeOvers, s.TakeOvers),
		sampleOf(stale, s.StaleCompletions),
		sampleOf(unavailable, s.Unavailable),
		sampleOf(expired, s.Expired),
		sampleOf(writes, s.Writes),
	}
}

func gauges(s *idem.Stats) []sample {
	return []sample{
		sampleOf(records, s.Records),
		sampleOf(inFlight, s.InFlight),
		sampleOf(indeterminate, s.Indeterminate),
		sampleOf(oldest, s.OldestIndeterminate.Seconds()),
		sampleOf(waiters, s.Waiters),
		sampleOf(diskBytes, s.DiskBytes),
		sampleOf(liveBytes, s.LiveBytes),
		sampleOf(indexBytes, s.IndexBytes),
		sampleOf(rewritten, s.RewrittenBytes),
	}
}
