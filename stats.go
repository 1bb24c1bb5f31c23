package idemkv

import (
	"context"
)

// Stats implements Operable. Its cost follows the number of open records and of
// files. After a write has failed, it still returns the counters beside the error.
func (e *Engine) Stats(context.Context) (Stats, error) {
	stats := e.meter.Stats()
	if err := e.usable(); err != nil {
		return stats, err
	}
	stats.Records, stats.Waiters = e.records.Load(), e.waiting.Waiters()

	now := e.clock.now()
	for s := range openRecords(e.stripes[:]) {
		if s.StateAt(now) == StateInFlight {
			stats.InFlight++
		} else if s.Live(now) {
			stats.Indeterminate++
			stats.OldestIndeterminate = max(stats.OldestIndeterminate, now.Sub(s.CreatedAt))
		}
	}
	for i := range e.stripes {
		stats.IndexBytes += int64(e.stripes[i].TableBytes())
	}
	descriptor, err := e.dir.disk.Stat(e.dir.join(descriptorName))
	if err == nil { // a store that is being restored has none yet
		stats.DiskBytes = descriptor.Size()
	}
	for i := range e.shards {
		log := e.shards[i].log
		footprint, err := log.Footprint()
		if err != nil {
			return stats, unavailable(err)
		}
		stats.DiskBytes += footprint.DiskBytes
		stats.RewrittenBytes += footprint.RewrittenBytes
		stats.LiveBytes += liveBytes(log.Stretches())
	}
	return stats, nil
}
