package idemkv

import (
	"context"
	"errors"

	"github.com/idemkv/idemkv/driver"
)

const (
	phaseOpen = iota
	phaseDraining
	phaseClosed
)

// Shutdown refuses new claims with ErrClosed, waits until the attempts claimed
// since Open are settled or past their lease, and closes the store. Replays go on
// until then. If ctx ends first, Shutdown closes the store and returns ctx's error,
// within two seconds even if the disk has stalled.
func (e *Engine) Shutdown(ctx context.Context) error {
	e.phase.CompareAndSwap(phaseOpen, phaseDraining)
	next := 0
	return driver.Drain(ctx, func() bool {
		for next < len(e.stripes) && !e.hasOwners(next) {
			next++ // a stripe that is clear stays so, because admit now refuses
		}
		return next < len(e.stripes) && e.usable() == nil
	}, e.Close)
}

// hasOwners looks at reservations first, since those turn into pinned entries.
func (e *Engine) hasOwners(stripe int) bool {
	if e.stripes[stripe].Reserved() > 0 {
		return true
	}
	now := e.clock.now()
	for s := range openRecords(e.stripes[stripe : stripe+1]) {
		if s.StateAt(now) == StateInFlight && !s.UpdatedAt.Before(e.opened) {
			return true
		}
	}
	return false
}

// Close closes the store at once. Writes that are already queued finish; other
// calls get ErrClosed. Attempts in flight keep their tokens for the next Open,
// and become indeterminate when their leases run out. Close can be repeated and
// can race with any call. It returns ErrUnavailable if a write had failed.
func (e *Engine) Close() error {
	e.closeOnce.Do(func() {
		e.spawning.Lock()
		e.phase.Store(phaseClosed)
		e.spawning.Unlock()
		e.endLife()
		e.background.Wait()
		if !e.opts.ReadOnly {
			// So that the next Open's clock does not start behind this one.
			_ = e.shards[0].log.Mark(e.now().UnixNano()) // release reports a failure
			_, _ = e.refreshDescriptor()
		}
		e.closeErr = unavailable(e.release())
	})
	return e.closeErr
}

// release frees whatever a whole or partial Open acquired.
func (e *Engine) release() error {
	e.endLife()
	e.savedMu.Lock()
	e.released = true
	e.savedMu.Unlock()
	return errors.Join(e.closeShards(), e.dir.lock.Close())
}

func (e *Engine) closeShards() (err error) {
	for i := range e.shards {
		if log := e.shards[i].log; log != nil {
			err = errors.Join(err, log.Close())
		}
	}
	if e.caches != nil {
		e.caches.Close()
		e.caches = nil
	}
	return errors.Join(e.dir.disk.Err(), err)
}

// spawn runs work on a goroutine that Close waits for, unless Close has begun.
func (e *Engine) spawn(work func()) bool {
	e.spawning.RLock()
	defer e.spawning.RUnlock()
	if e.phase.Load() == phaseClosed {
		return false
	}
	e.background.Go(work)
	return true
}
