// Package idemprom exports a store's [idem.Stats] to Prometheus.
//
// No metric is labelled with a scope or a key. To find the integration behind a
// number, use [idem.TopScopes] or `idemkv stats`. docs/operations.md lists the metrics
// and the alerts that are worth having.
package idemprom

import (
	"context"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/idemkv/idemkv/idem"
)

// A Source is a store that has statistics, such as any [idem.Operable].
type Source interface {
	Stats(ctx context.Context) (idem.Stats, error)
}

// statsTimeout is below Prometheus's default scrape timeout, so that a hung database does not fail the scrape.
const statsTimeout = 5 * time.Second

// NewCollector returns a collector that calls source.Stats once for each scrape.
//
// If that fails, the scrape still succeeds: idemkv_up is 0, and the gauges are
// left out, since a zero would end the alerts on them. If source has a Ready
// method, as every store in this module does, idemkv_healthy reports it. So
// quarantined records leave it at 1: alert on idemkv_quarantined_records.
//
// To register several stores, give each a label with [prometheus.WrapRegistererWith].
func NewCollector(source Source) prometheus.Collector { return collector{source} }

type collector struct{ source Source }

// Describe does not ask the source, which may be down when the collector is registered.
func (collector) Describe(descs chan<- *prometheus.Desc) {
	var none idem.Stats
	for _, metric := range slices.Concat([]prometheus.Metric{up(nil), healthy(nil)}, counters(&none), gauges(&none)) {
		descs <- metric.Desc()
	}
}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), statsTimeout)
	defer cancel()
	stats, err := c.source.Stats(ctx)
	metrics <- up(err)
	if store, ok := c.source.(interface{ Ready() error }); ok {
		metrics <- healthy(store.Ready())
	}
	if err != nil && stats == (idem.Stats{}) { // zeros would look like a restart
		return
	}
	known := counters(&stats)
	if err == nil {
		known = append(known, gauges(&stats)...)
	}
	for _, metric := range known {
		metrics <- metric
	}
}

func up(err error) prometheus.Metric {
	return gauge("up", "Whether the store's statistics could be read.", oneIfNil(err))
}

func healthy(err error) prometheus.Metric {
	return gauge("healthy", "Whether the store takes new keys.", oneIfNil(err))
}

func oneIfNil(err error) int64 {
	if err == nil {
		return 1
	}
	return 0
}

// counters returns what the process has counted, which stays valid when the store fails.
func counters(s *idem.Stats) []prometheus.Metric {
	claims := describe("claims_total", "Claims, by their answer.", "answer")
	updates := describe("updates_total", "Updates that changed a record, by kind.", "kind")
	var labelled []prometheus.Metric
	for answer, n := range s.ClaimsByAnswer {
		labelled = append(labelled, counter(claims, n, answer.String()))
	}
	for kind, n := range s.UpdatesByKind {
		labelled = append(labelled, counter(updates, n, kind.String()))
	}
	return append(labelled,
		counter(describe("takeovers_total", "Claims that acquired an indeterminate or quarantined record."), s.TakeOvers),
		counter(describe("stale_completions_total", "Completions and failures refused because the attempt had lost its record."), s.StaleCompletions),
		counter(describe("unavailable_total", "Claims and updates refused because the store could not read or write."), s.Unavailable),
		counter(describe("expired_total", "Records removed after their retention."), s.Expired),
		counter(describe("writes_total", "Entries made durable."), s.Writes),
		counter(describe("recoveries_total", "Times that the store went back to work after a failed write."), s.Recoveries),
		histogram("time_in_flight_seconds", "Time from a record's first claim to its completion or failure.", s.TimeInFlight),
		histogram("sync_duration_seconds", "Time taken by each commit.", s.SyncLatency),
	)
}

func gauges(s *idem.Stats) []prometheus.Metric {
	return []prometheus.Metric{
		gauge("records", "Records, including expired ones that are not yet removed.", s.Records),
		gauge("in_flight_records", "Records that an attempt owns.", s.InFlight),
		gauge("indeterminate_records", "Records whose outcome is unknown.", s.Indeterminate),
		gauge("quarantined_records", "Records that damage has made unreadable, and whose keys are refused.", s.Quarantined),
		gauge("oldest_indeterminate_age_seconds", "Time since the first claim of the oldest indeterminate record.", s.OldestIndeterminate.Seconds()),
		gauge("waiters", "Duplicates that are waiting for an attempt in flight.", s.Waiters),
		gauge("disk_bytes", "Size of the store on disk.", s.DiskBytes),
		gauge("live_bytes", "Size of the current entries in the log.", s.LiveBytes),
		gauge("index_bytes", "Size of the index.", s.IndexBytes),
		gauge("rewritten_bytes", "Bytes written by Pebble's own compactions since the store was opened.", s.RewrittenBytes),
	}
}

func describe(name, help string, label ...string) *prometheus.Desc {
	return prometheus.NewDesc("idemkv_"+name, help, label, nil)
}

func counter(desc *prometheus.Desc, value uint64, label ...string) prometheus.Metric {
	return prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(value), label...)
}

func gauge[N int64 | uint64 | float64](name, help string, value N) prometheus.Metric {
	return prometheus.MustNewConstMetric(describe(name, help), prometheus.GaugeValue, float64(value))
}

func histogram(name, help string, h idem.Histogram) prometheus.Metric {
	buckets := make(map[float64]uint64)
	var atMost uint64
	for i, count := range h.Counts[:len(h.Counts)-1] { // the last is +Inf, which is implied
		atMost += count
		buckets[h.Bound(i).Seconds()] = atMost
	}
	return prometheus.MustNewConstHistogram(describe(name, help), h.Count(), h.Sum.Seconds(), buckets)
}
