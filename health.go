package idemkv

import (
	"fmt"
	"time"

	"github.com/idemkv/idemkv/driver"
)

// stallLimit is how long a sync may take before Health reports it.
const stallLimit = 10 * time.Second

// usable returns nil if what the index says can be trusted.
func (e *Engine) usable() error {
	if e.phase.Load() == phaseClosed {
		return ErrClosed
	}
	if err := e.dir.disk.Err(); err != nil {
		return fmt.Errorf("%w: a write failed, and the store must be reopened: %w", ErrUnavailable, err)
	}
	return nil
}

// Health returns nil if the store takes new keys, and otherwise why not. It is
// for a readiness probe, and does no I/O.
//
// ErrFull and a stalled disk pass by themselves, and a full store still replays
// and settles. After any other ErrUnavailable every call fails: Close the store,
// remove the cause, and Open it again.
func (e *Engine) Health() error {
	if err := e.usable(); err != nil {
		return err
	}
	switch {
	case e.phase.Load() == phaseDraining:
		return driver.ErrShuttingDown
	case e.opts.ReadOnly:
		return fmt.Errorf("%w: opened read-only", ErrUnavailable)
	case e.atRecordLimit():
		return e.errTooManyRecords()
	}
	for i := range e.shards {
		sh := &e.shards[i]
		if low := sh.lowSpace.Load(); low != nil {
			return *low
		}
		if stalled := sh.log.Stalled(); stalled > stallLimit {
			return fmt.Errorf("%w: a write to %s has been running for %v", ErrUnavailable, sh.path, stalled.Round(time.Second))
		}
	}
	return nil
}
