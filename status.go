package idemkv

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/internal/logdb"
	"github.com/idemkv/idemkv/internal/pack"
	"github.com/idemkv/idemkv/internal/storedir"
)

// stallLimit is how long a sync may take before Health reports it.
const stallLimit = 10 * time.Second

// usable returns nil unless the store is closed or healing.
func (e *Engine) usable() error {
	if e.phase.Load() == phaseClosed {
		return ErrClosed
	}
	return e.failure()
}

// Ready returns nil if the store takes new keys, and otherwise why not. It is for a
// readiness probe, and does no I/O. The store recovers by itself from a failed write,
// a stalled disk and ErrFull once the cause has passed. A full store still replays and settles.
func (e *Engine) Ready() error {
	if err := e.usable(); err != nil {
		return err
	}
	switch {
	case e.phase.Load() == phaseDraining:
		return driver.ErrShuttingDown
	case e.opts.ReadOnly:
		return fmt.Errorf("%w: opened read-only", ErrUnavailable)
	}
	for i := range e.shards {
		sh := &e.shards[i]
		if err := e.diskRefusal(sh); err != nil {
			return err
		}
		if stalled := sh.log.Stalled(); stalled > stallLimit {
			return fmt.Errorf("%w: a write to %s has been running for %v", ErrUnavailable, sh.path, stalled.Round(time.Second))
		}
	}
	return e.memoryRefusal()
}

// Health is Ready, but also reports damage that the store has found, as ErrDamaged without
// ErrUnavailable. With quarantined records that is ErrQuarantined. All other keys work,
// so alert on Health, and take a process out of service only on Ready.
func (e *Engine) Health() error {
	return errors.Join(e.Ready(), e.errQuarantined(), e.errUnconfined())
}

// errUnconfined returns the damage in segments that compaction has yet to drop, or in packs, or nil.
func (e *Engine) errUnconfined() error {
	for i := range e.shards {
		if e.shards[i].hasDamagedPack() {
			return fmt.Errorf("idemkv: %s: %w: %w", e.shards[i].path, ErrDamaged, pack.ErrUnreadable)
		}
		for _, s := range e.shards[i].log.Suspects() {
			if errors.Is(s.Err, ErrDamaged) {
				return fmt.Errorf("idemkv: %s: %w", e.shards[i].path, s.Err)
			}
		}
	}
	return nil
}

// Stats implements Operable. Its cost grows with the number of open records and of
// files. While the store heals, it still returns the counters beside the error.
func (e *Engine) Stats(context.Context) (Stats, error) {
	stats := e.meter.Stats()
	stats.Recoveries = e.recoveries.Load()
	if err := e.usable(); err != nil {
		return stats, err
	}
	stats.Records, stats.IndexBytes, stats.DiskBytes = e.countPacked()
	stats.Records += e.held.records.Load()
	stats.IndexBytes += e.held.openBytes.Load()
	stats.Waiters = e.waiting.Waiters()

	now := e.clock.Now()
	for s := range openRecords(e.stripes[:]) {
		stats.CountOpen(s, now)
	}
	for i := range e.stripes {
		stats.IndexBytes += int64(e.stripes[i].TableBytes())
	}
	descriptor, err := e.dir.Disk.Stat(e.dir.Disk.PathJoin(e.dir.Path, storedir.DescriptorName))
	if err == nil { // a store that is being restored has none yet
		stats.DiskBytes += descriptor.Size()
	}
	for i := range e.shards {
		log := e.shards[i].log
		footprint, err := log.Footprint()
		if err != nil {
			return stats, unavailable(err)
		}
		stats.DiskBytes += footprint.DiskBytes
		stats.RewrittenBytes += footprint.RewrittenBytes
		stats.LiveBytes += sum(log.Segments()).Live
	}
	return stats, nil
}

// Verify reads every entry and summary in the store. It goes on past damage, and
// returns all that it found as ErrDamaged. That includes damaged summaries and
// index files, which cost no record. It quarantines the records that it cannot read, and while there
// are any, its error matches ErrQuarantined. If progress is not nil, it is told how many of the
// log's bytes are done.
func (e *Engine) Verify(ctx context.Context, progress func(done, total int64)) error {
	if err := e.usable(); err != nil {
		return err
	}
	var done, total int64
	segments := make([][]logdb.Usage, len(e.shards))
	for i := range e.shards {
		segments[i] = e.shards[i].log.Segments()
		total += sum(segments[i]).Bytes
	}
	var damage error
	for i := range e.shards {
		if err := e.shards[i].packed.Verify(ctx); errors.Is(err, pack.ErrUnreadable) {
			damage = errors.Join(damage, fmt.Errorf("%w: %w", ErrDamaged, err))
		}
		for _, u := range segments[i] {
			err := errors.Join(ctx.Err(), e.shards[i].log.Verify(u.Segment))
			if errors.Is(err, ErrDamaged) {
				damage = errors.Join(damage, fmt.Errorf("%s: %w", e.shards[i].path, err))
				_ = e.quarantine(&e.shards[i], u.Segment, nil) // fails only for the damage that is reported
			} else if err != nil && !errors.Is(err, logdb.ErrDropped) {
				return unavailable(errors.Join(damage, err))
			}
			if done += u.Bytes; progress != nil {
				progress(done, total)
			}
		}
	}
	return unavailable(errors.Join(damage, e.errQuarantined()))
}
