package idemkv

import (
	"context"
	"slices"
	"time"
)

// Horizon implements Operable.
func (e *Engine) Horizon(context.Context) (Horizon, error) {
	now := e.now()
	desc, _ := e.refreshDescriptor() // usable reports a failure
	since := e.clock.wallOf(desc.remembersSince(now))
	return Horizon{since, slices.DeleteFunc(slices.Clone(desc.Gaps), func(g Gap) bool { return g.To.Before(since) })}, e.usable()
}

type pastRetention struct {
	Retention time.Duration `json:"retention"`
	Until     time.Time     `json:"until"`
}

// setRetention remembers a shorter former retention for as long as it narrows the horizon.
func (d *descriptor) setRetention(retention time.Duration, now time.Time) {
	former := append(slices.Clone(d.Former), pastRetention{d.Retention, now.UTC()})
	d.Former = nil
	for _, p := range former {
		// A later change from a retention no longer than p's makes p irrelevant.
		d.Former = append(slices.DeleteFunc(d.Former, func(q pastRetention) bool { return q.Retention >= p.Retention }), p)
	}
	d.Retention = retention
}

func (d *descriptor) remembersSince(now time.Time) time.Time {
	bounds := []time.Time{d.Created, now.Add(-d.Retention)}
	for _, p := range d.Former {
		bounds = append(bounds, slices.MinFunc([]time.Time{p.Until, now.Add(-p.Retention)}, time.Time.Compare))
	}
	return slices.MaxFunc(bounds, time.Time.Compare)
}
