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
