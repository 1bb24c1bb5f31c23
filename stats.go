package idemkv

import (
	"context"
	"time"
)

// Stats is a store's state at one moment. Counters count this process's calls
// since it opened the store. Gauges cover the whole store.
type Stats struct {
	// Counters of the answers to claims.
	Claims                uint64 `json:"claims"`    // acquired, take-overs included
	TakeOvers             uint64 `json:"takeOvers"` // acquired from an indeterminate record
	Replays               uint64 `json:"replays"`
	Conflicts             uint64 `json:"conflicts"`
	InFlightRefusals      uint64 `json:"inFlightRefusals"`
	IndeterminateRefusals uint64 `json:"indeterminateRefusals"`

	// Counters of the updates that changed a record.
	Renewals    uint64 `json:"renewals"`
	Completions uint64 `json:"completions"`
	Failures    uint64 `json:"failures"`
	Releases    uint64 `json:"releases"`
	Abandons    uint64 `json:"abandons"`
	Voids       uint64 `json:"voids"`
	// StaleCompletions counts Complete and Fail refused with ErrStale. Each may be
	// an effect that happened after someone else had taken its record over.
	StaleCompletions uint64 `json:"staleCompletions"`

	// Unavailable counts the claims and updates that got ErrUnavailable.
	Unavailable uint64 `json:"unavailable"`
	// Expired counts the records that compaction has removed.
	Expired uint64 `json:"expired"`
	// Writes counts the entries that syncs have made durable, compaction's copies included.
	Writes uint64 `json:"writes"`

	// TimeInFlight runs from a record's first claim to its Complete or Fail.
	TimeInFlight Histogram `json:"timeInFlight"`
	// SyncLatency has one observation for each group commit.
	SyncLatency Histogram `json:"syncLatency"`

	// Gauges.
	Records       int64 `json:"records"` // expired ones included, until compaction reaches them
	InFlight      int64 `json:"inFlight"`
	Indeterminate int64 `json:"indeterminate"`
	// OldestIndeterminate is the time since the first claim of the oldest such record.
	OldestIndeterminate time.Duration `json:"oldestIndeterminateNanos"`
	Waiters             int64         `json:"waiters"`
	DiskBytes           int64         `json:"diskBytes"`
	IndexBytes          int64         `json:"indexBytes"`

	// LiveBytes is the size of the current entries in an Engine's log.
	LiveBytes int64 `json:"liveBytes"`
	// RewrittenBytes counts what Pebble's own compactions wrote. It should stay at zero.
	RewrittenBytes int64 `json:"rewrittenBytes"`
}

// Stats implements Operable. Its cost follows the number of open records and of
// files. After a write has failed, it still returns the counters beside the error.
func (e *Engine) Stats(context.Context) (Stats, error) {
	stats := e.meter.Stats()
	if err := e.usable(); err != nil {
		return stats, err
	}
	stats.Records, stats.Waiters = e.records.Load(), e.waiters.Load()

	now := e.clock.now()
	for s := range openRecords(e.stripes[:]) {
		if s.stateAt(now) == StateInFlight {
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
