package idemotel

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/idemkv/idemkv/idem"
)

// statsTimeout keeps a hung database from holding up the process's other metrics.
const statsTimeout = 5 * time.Second

// A statsObserver turns a store's Stats into metrics, once for each collection.
//
// Its sizes are gauges and not up-down counters, because the replicas of one
// database all report the same, and must not be summed.
type statsObserver struct {
	store  statser
	common []attribute.KeyValue

	claims, updates, takeOvers, staleCompletions, expired, recoveries metric.Int64ObservableCounter
	up, ready, records, open, waiters, disk, live, index              metric.Int64ObservableGauge
	oldest                                                            metric.Float64ObservableGauge
}

func observeStats(meter metric.Meter, store statser, common []attribute.KeyValue) (metric.Registration, error) {
	const prefix = "idemkv.store."
	var all []metric.Observable
	var errs error
	counter := func(name, unit, description string) metric.Int64ObservableCounter {
		c, err := meter.Int64ObservableCounter(prefix+name, metric.WithUnit(unit), metric.WithDescription(description))
		all, errs = append(all, c), errors.Join(errs, err)
		return c
	}
	gauge := func(name, unit, description string) metric.Int64ObservableGauge {
		g, err := meter.Int64ObservableGauge(prefix+name, metric.WithUnit(unit), metric.WithDescription(description))
		all, errs = append(all, g), errors.Join(errs, err)
		return g
	}
	oldest, err := meter.Float64ObservableGauge(prefix+"indeterminate.max_age", metric.WithUnit("s"),
		metric.WithDescription("Time since the first claim of the oldest indeterminate record."))
	s := &statsObserver{
		store: store, common: slices.Clone(common), oldest: oldest,

		claims:           counter("claims", "{claim}", "Claims, by their answer, also those that bypass the wrapper."),
		updates:          counter("updates", "{update}", "Updates that changed a record, also those that bypass the wrapper."),
		takeOvers:        counter("takeovers", "{claim}", "Claims that acquired an indeterminate or quarantined record."),
		staleCompletions: counter("stale_completions", "{update}", "Completions and failures refused because the attempt had lost its record."),
		expired:          counter("expirations", "{record}", "Records removed after their retention."),
		recoveries:       counter("recoveries", "{recovery}", "Times that the store went back to work after a failed write."),

		up:      gauge("up", "", "Whether the store's statistics could be read."),
		ready:   gauge("ready", "", "Whether the store takes new keys."),
		records: gauge("record.count", "{record}", "Records, including expired ones that are not yet removed."),
		open:    gauge("open_record.count", "{record}", "Records that are in flight, indeterminate or quarantined."),
		waiters: gauge("waiter.count", "{claim}", "Duplicates that are waiting for an attempt in flight."),
		disk:    gauge("disk.size", "By", "Size of the store on disk."),
		live:    gauge("live.size", "By", "Size of the current entries in the log."),
		index:   gauge("index.size", "By", "Size of the index."),
	}
	if err := errors.Join(errs, err); err != nil {
		return nil, err
	}
	return meter.RegisterCallback(s.observe, append(all, oldest)...)
}

// observe returns no error, since that could cost the process its whole collection.
func (s *statsObserver) observe(ctx context.Context, o metric.Observer) error {
	ctx, cancel := context.WithTimeout(ctx, statsTimeout)
	defer cancel()
	stats, err := s.store.Stats(ctx)
	if errors.Is(err, idem.ErrClosed) { // it was closed past the wrapper
		return nil
	}
	plain := metric.WithAttributes(s.common...)
	with := func(label attribute.KeyValue) metric.ObserveOption {
		return metric.WithAttributes(append(slices.Clip(s.common), label)...)
	}

	o.ObserveInt64(s.up, oneIfNil(err), plain)
	if store, ok := s.store.(readier); ok {
		o.ObserveInt64(s.ready, oneIfNil(store.Ready()), plain)
	}
	if err != nil && stats == (idem.Stats{}) { // zeros would look like a restart
		return nil
	}
	for answer, n := range stats.ClaimsByAnswer {
		o.ObserveInt64(s.claims, int64(n), with(answerKey.String(answer.String())))
	}
	for kind, n := range stats.UpdatesByKind {
		o.ObserveInt64(s.updates, int64(n), with(callKey.String(kind.String())))
	}
	o.ObserveInt64(s.takeOvers, int64(stats.TakeOvers), plain)
	o.ObserveInt64(s.staleCompletions, int64(stats.StaleCompletions), plain)
	o.ObserveInt64(s.expired, int64(stats.Expired), plain)
	o.ObserveInt64(s.recoveries, int64(stats.Recoveries), plain)
	if err != nil { // a zero would end the alerts on the gauges
		return nil
	}
	o.ObserveInt64(s.records, stats.Records, plain)
	o.ObserveInt64(s.open, stats.InFlight, with(stateKey.String(idem.StateInFlight.String())))
	o.ObserveInt64(s.open, stats.Indeterminate, with(stateKey.String(idem.StateIndeterminate.String())))
	o.ObserveInt64(s.open, stats.Quarantined, with(stateKey.String(idem.StateQuarantined.String())))
	o.ObserveFloat64(s.oldest, stats.OldestIndeterminate.Seconds(), plain)
	o.ObserveInt64(s.waiters, stats.Waiters, plain)
	o.ObserveInt64(s.disk, stats.DiskBytes, plain)
	o.ObserveInt64(s.live, stats.LiveBytes, plain)
	o.ObserveInt64(s.index, stats.IndexBytes, plain)
	return nil
}

func oneIfNil(err error) int64 {
	if err == nil {
		return 1
	}
	return 0
}
