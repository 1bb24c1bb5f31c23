package idemkv

import (
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v7"

	"github.com/idemkv/idemkv/internal/ctxwait"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/logdb"
)

// When a write fails, the disk guard discards every later one, and calls get ErrUnavailable.
// The engine then heals: it closes Pebble, and opens it again on what the disk holds.
//
// The index is kept. It shows only acknowledged writes, and each log is cut back to exactly
// those before it takes another. So tokens stay valid, a write that failed has not happened,
// and healing a billion keys takes only as long as Pebble needs to list its tables.
//
// What must stay true:
//   - Every acknowledged entry gets into the index, even if a failure comes in between.
//   - Nobody reads or replaces an entry by its position before it is acknowledged, since
//     the position of a failed write is used again.
//   - No compaction spans a healing.

const (
	// The pause between two tries to heal doubles from minHealPause to maxHealPause.
	minHealPause = 5 * time.Millisecond
	maxHealPause = time.Second
	// A failure within relapseWindow of the last healing does not reset the pause to minHealPause.
	relapseWindow = 10 * time.Second
	// maxUpdatePause is the longest pause between two tries of an update.
	maxUpdatePause = 100 * time.Millisecond
)

func newBackOff(limit time.Duration) *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{InitialInterval: minHealPause, RandomizationFactor: 0.25, Multiplier: 2, MaxInterval: limit}
}

// failure returns the error of calls between a failed write and the end of the healing.
func (e *Engine) failure() error {
	if err := e.outage.Load(); err != nil {
		return *err
	}
	if err := e.dir.Disk.Err(); err != nil {
		return errHealing(err)
	}
	return nil
}

func errHealing(cause error) error {
	return fmt.Errorf("%w: a write failed, and the store is trying to recover: %w", ErrUnavailable, logdb.Suspended(cause))
}

// A healer brings the store back after each failed write. It runs on the maintenance goroutine.
type healer struct {
	*Engine
	pauses *backoff.ExponentialBackOff
	healed time.Time
}

// heal returns once the store works again, or is being closed.
func (h *healer) heal() {
	cause := h.dir.Disk.Err()
	if cause == nil {
		return
	}
	h.opts.Logger.Error("idemkv: a write failed, and the store is trying to recover", "error", cause.Error())
	h.outage.Store(new(errHealing(cause)))
	// This waits for a compaction that is under way. No other one starts during an outage.
	_ = h.forEachShard(h.life, func(*compaction) error { return nil })
	if time.Since(h.healed) > relapseWindow {
		h.pauses.Reset()
	}
	for err := cause; err != nil; err = h.reopen(err) {
		if !errors.Is(err, cause) { // callers need the first cause, and what stands in the way now
			err = fmt.Errorf("%w; and then: %w", cause, err)
		}
		h.outage.Store(new(errHealing(err)))
		if !ctxwait.Sleep(h.life, h.pauses.NextBackOff()/h.opts.tuning.healSpeedup) {
			return
		}
	}
	h.healed = time.Now()
	h.recoveries.Add(1)
	h.outage.Store(nil)
	h.opts.Logger.Info("idemkv: the store has recovered")
	h.tidy(h.life)
}

// reopen is one try to heal from failure.
func (e *Engine) reopen(failure error) error {
	for i := range e.shards {
		if e.shards[i].log.Suspend(failure); disk.IsFull(failure) {
			e.shards[i].space.reserve.Spend()
		}
	}
	if err := e.resetDisk(); err != nil {
		return err
	}
	for i := range e.shards {
		sh := &e.shards[i]
		if err := sh.log.Resume(); err != nil {
			return err
		}
		sh.space.unflushed.Store(0)
		if err := sh.log.Mark(e.clock.Nanos()); err != nil { // shows that the new WAL can be synced
			return err
		}
		e.measureSpace(sh)
	}
	return nil
}

// persevere calls try until it no longer asks for another, for at most a lease or 30 seconds.
// It is for an owner's report: if that is lost, a known outcome becomes an unknown one.
func (e *Engine) persevere(try func() (again bool)) {
	if !try() {
		return
	}
	pauses, start := newBackOff(maxUpdatePause), time.Now()
	for time.Since(start) < e.opts.tuning.patience && ctxwait.Sleep(e.life, pauses.NextBackOff()/e.opts.tuning.healSpeedup) && try() { //nolint:revive // the condition does the work
	}
}

// worthRetrying reports whether an update that got err should be tried again. A renewal is
// not: its sender repeats it anyway, and the attempt's next update would have to wait for it.
func worthRetrying(u *Update, err error) bool {
	return err != nil && u.Kind != Renew && errors.Is(err, ErrUnavailable) && !errors.Is(err, ErrDamaged) && !errors.Is(err, logdb.ErrReadOnly)
}

// resetDisk lets writes through again after a failure, and begins with the descriptor: the
// last change to it may have been discarded, or may be in the page cache alone.
func (e *Engine) resetDisk() error {
	e.savedMu.Lock()
	defer e.savedMu.Unlock()
	e.dir.Disk.Reset()
	return e.dir.WriteDescriptor(&e.saved)
}
