package idemkv

import (
	"context"
	"errors"
	"reflect"
	"time"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/internal/ctxwait"
	"github.com/idemkv/idemkv/internal/storedir"
)

// This file has what an open store does by itself, and how it ends.

// spareDescriptors is how many file descriptors a store holds back, with one more for each shard,
// so that it can write even when the process has used up the others.
const spareDescriptors = 8

// maintain is the background work of an open store.
func (e *Engine) maintain() {
	tick := time.NewTicker(e.tickPeriod())
	defer tick.Stop()
	healer := healer{Engine: e, pauses: newBackOff(maxHealPause)}
	var reported string
	for {
		select {
		case <-tick.C:
		case <-e.life.Done():
			return
		case <-e.dir.Disk.Failed():
			healer.heal()
			continue
		}
		for i := range e.shards {
			e.tendSpace(&e.shards[i])
		}
		e.clock.Watch()
		_, _ = e.refreshDescriptor() // the disk guard keeps a failure, which starts a healing
		e.dir.Disk.KeepSpares(spareDescriptors + len(e.shards))
		if e.opts.tuning.manualCompaction {
			continue
		}
		if e.untidy.Load() {
			e.tidy(e.life)
		}
		e.warnOnce("idemkv: compaction failed, and will be retried", e.compact(e.life, false), &reported)
	}
}

// maintainIndex has a goroutine of its own, since a large merge must not hold up healing or compaction.
func (e *Engine) maintainIndex() {
	var reported string
	for pause := time.Duration(0); ctxwait.Sleep(e.life, pause); pause = e.tickPeriod() {
		e.warnOnce("idemkv: packing the index failed, and will be retried", e.tendIndex(e.life), &reported)
	}
}

// warnOnce logs the error of repeated work, unless the last try has reported the same.
func (e *Engine) warnOnce(message string, err error, reported *string) {
	if err == nil {
		*reported = ""
	} else if e.usable() == nil && err.Error() != *reported {
		*reported = err.Error()
		e.opts.Logger.Warn(message, "error", err)
	}
}

// Background work runs once in maxTick, or more often if the retention is so short that
// expired records would pile up in between.
const (
	ticksPerRetention = 32
	minTick           = 20 * time.Millisecond
	maxTick           = time.Second
)

func (e *Engine) tickPeriod() time.Duration {
	return min(max(e.rules.Retention/ticksPerRetention, minTick), maxTick)
}

// The values of Engine.phase.
const (
	phaseOpen     = iota
	phaseDraining // Shutdown has begun, and new claims are refused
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
			next++ // a stripe without owners gets no new ones, because admit now refuses claims
		}
		return next < len(e.stripes) && e.phase.Load() != phaseClosed
	}, e.Close)
}

// hasOwners reports whether a stripe has an attempt in flight that was claimed since Open.
// It checks reservations first, because a reservation turns into an open record.
func (e *Engine) hasOwners(stripe int) bool {
	if e.stripes[stripe].Reserved() > 0 {
		return true
	}
	now := e.clock.Now()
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
// can race with any call. It returns ErrUnavailable if the store had yet to recover from a failed write.
func (e *Engine) Close() error {
	e.closeOnce.Do(func() {
		e.confineBeforeClose()
		e.spawning.Lock()
		e.phase.Store(phaseClosed)
		e.spawning.Unlock()
		e.endLife()
		e.background.Wait()
		if !e.opts.ReadOnly && e.failure() == nil {
			// So that the next Open's clock does not start behind this one, and a repair sees where each log ends.
			for i := range e.shards {
				_ = e.shards[i].log.Mark(e.now().UnixNano()) // release reports a failure
			}
			_, _ = e.refreshDescriptor()
		}
		e.closeErr = unavailable(e.release())
	})
	return e.closeErr
}

// confineLimit bounds how long Close spends on storing a quarantine. What is left is found again after the next Open.
const confineLimit = 5 * time.Second

// confineBeforeClose makes quarantines durable and rebuilds damaged packs. A short-lived process,
// such as the idemkv command, ends before the background work would do that.
func (e *Engine) confineBeforeClose() {
	if e.opts.ReadOnly {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), confineLimit)
	defer cancel()
	if e.errUnconfined() != nil {
		_ = e.forEachShard(ctx, (*compaction).confine) // release reports a failed write
	}
	for i := range e.shards {
		if sh := &e.shards[i]; sh.hasDamagedPack() && sh.packed.mu.TryLock() {
			_ = e.renewPacks(ctx, sh)
			sh.packed.mu.Unlock()
		}
	}
}

// release frees whatever a whole or partial Open acquired.
func (e *Engine) release() error {
	e.endLife()
	e.savedMu.Lock()
	e.released = true
	e.savedMu.Unlock()
	err := e.closeShards()
	if e.phase.Load() == phaseClosed { // the next Open needs the reserve, and nothing else needs the room
		for i := range e.shards {
			e.fillReserve(&e.shards[i], 0)
		}
	}
	e.dir.Disk.KeepSpares(0)
	return errors.Join(err, e.dir.Unlock())
}

func (e *Engine) closeShards() (err error) {
	for i := range e.shards {
		if log := e.shards[i].log; log != nil {
			err = errors.Join(err, log.Close())
		}
		if packs := e.shards[i].packed.Set; packs != nil {
			packs.Close()
		}
	}
	if e.caches != nil {
		e.caches.Close()
		e.caches = nil
	}
	if outage := e.outage.Load(); outage != nil {
		return *outage
	}
	return errors.Join(e.dir.Disk.Err(), err)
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

// now returns the store time. If the wall clock has stepped, it first saves the new lag (wall
// time minus store time), so that what is written next shows the right time even after a kill.
// Replays call e.clock.Now instead, which spares them reading the wall clock.
func (e *Engine) now() time.Time {
	now, stepped := e.clock.Watch()
	if stepped {
		_, _ = e.refreshDescriptor() // the disk guard keeps a failure, which starts a healing
	}
	return timeOf(now)
}

// refreshDescriptor saves any change of the clock's lag or of the retention, and returns
// the present descriptor.
func (e *Engine) refreshDescriptor() (storedir.Descriptor, error) {
	e.savedMu.Lock()
	defer e.savedMu.Unlock()
	next := e.saved
	next.Timeline = *e.clock.Timeline()
	if e.opts.ReadOnly || e.released || e.restoring {
		return next, nil
	}
	// A tool's retention is not the service's, and counts only once the tool has added a key.
	if next.Retention != e.rules.Retention {
		if counts := e.meter.Stats(); !e.opts.Tool || counts.Claims > counts.TakeOvers {
			next.SetRetention(e.rules.Retention, e.opened)
		}
	}
	if reflect.DeepEqual(next, e.saved) {
		return next, nil
	}
	e.saved = next
	return next, e.dir.WriteDescriptor(&next)
}
