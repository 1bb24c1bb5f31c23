package idemkv

import (
	"context"
	"time"
)

// A waiter is the state of one claim under Request.Wait. The zero value has not waited yet.
type waiter struct {
	start time.Time
	timer *time.Timer
}

// wait blocks until the in-flight entry that op found is replaced or its lease
// lapses, and returns nil to have the claim look again. Once limit has passed it
// returns ErrInFlight.
func (w *waiter) wait(ctx context.Context, e *Engine, op *operation, limit time.Duration, leaseUntil time.Time) error {
	if w.timer == nil {
		if e.waiters.Add(1) > int64(e.opts.MaxWaiters) {
			e.waiters.Add(-1)
			return ErrInFlight
		}
		w.start, w.timer = time.Now(), time.NewTimer(limit)
	}
	left := limit - time.Since(w.start)
	if left <= 0 {
		return ErrInFlight
	}
	replaced := op.stripe.Watch(op.old.Position)
	if replaced == nil {
		return nil
	}
	w.timer.Reset(min(left, max(leaseUntil.Sub(e.clock.now()), time.Millisecond)))
	select {
	case <-replaced:
	case <-w.timer.C:
	case <-e.life.Done():
	case <-ctx.Done():
	}
	return nil
}

func (w *waiter) stop(e *Engine) {
	if w.timer != nil {
		w.timer.Stop()
		e.waiters.Add(-1)
	}
}
