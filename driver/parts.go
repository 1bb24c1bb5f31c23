package driver

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

// The parts of Store that also serve a store which has no Backend, such as the engine.

// Shorthands gives the store that embeds it a method for each of the usual updates.
type Shorthands struct{ store idem.Store }

// ShorthandsOf returns the shorthands for s.Update.
func ShorthandsOf(s idem.Store) Shorthands { return Shorthands{s} }

// Complete is Update with the kind Complete.
func (s Shorthands) Complete(ctx context.Context, tok idem.Token, res idem.Result) error {
	return errorOf(s.store.Update(ctx, tok, idem.Update{Kind: idem.Complete, Result: res}))
}

// Fail is Update with the kind Fail.
func (s Shorthands) Fail(ctx context.Context, tok idem.Token, res idem.Result) error {
	return errorOf(s.store.Update(ctx, tok, idem.Update{Kind: idem.Fail, Result: res}))
}

// Release is Update with the kind Release.
func (s Shorthands) Release(ctx context.Context, tok idem.Token) error {
	return errorOf(s.store.Update(ctx, tok, idem.Update{Kind: idem.Release}))
}

// Abandon is Update with the kind Abandon.
func (s Shorthands) Abandon(ctx context.Context, tok idem.Token) error {
	return errorOf(s.store.Update(ctx, tok, idem.Update{Kind: idem.Abandon}))
}

func errorOf(_ idem.Record, err error) error { return err }

// A WaitingRoom counts and limits the claims that wait under Request.Wait.
type WaitingRoom struct {
	// Capacity is Options.MaxWaiters.
	Capacity int
	waiters  atomic.Int64
}

// Waiters returns the number of claims in the room.
func (r *WaitingRoom) Waiters() int64 { return r.waiters.Load() }

// A Waiter is one claim's place in a WaitingRoom. The zero value has not entered.
type Waiter struct {
	room    *WaitingRoom
	entered time.Time
}

// Stay enters the room on its first call, and returns how much of limit is left.
// If that is not positive, the time is up or the room is full.
func (w *Waiter) Stay(room *WaitingRoom, limit time.Duration) time.Duration {
	if w.room == nil && limit > 0 {
		if room.waiters.Add(1) > int64(room.Capacity) {
			room.waiters.Add(-1)
			return 0
		}
		w.room, w.entered = room, time.Now()
	}
	return limit - time.Since(w.entered)
}

// Leave gives the place back, if the waiter has one.
func (w *Waiter) Leave() {
	if w.room != nil {
		w.room.waiters.Add(-1)
	}
}

// ErrShuttingDown is the answer to a new claim once Shutdown has begun.
var ErrShuttingDown = fmt.Errorf("%w: it is shutting down", idem.ErrClosed)

const (
	// drainPoll is how often Drain asks. Polling keeps a count of owners off the path of every claim.
	drainPoll = 5 * time.Millisecond
	// closeGrace is how long Drain waits for closing after its context has ended.
	closeGrace = 2 * time.Second
)

// Drain is the body of a Shutdown method. It waits while hasOwners, or until ctx
// ends, and then closes the store.
func Drain(ctx context.Context, hasOwners func() bool, closeStore func() error) (err error) {
	for err == nil && hasOwners() {
		if !ctxwait.Sleep(ctx, drainPoll) {
			err = ctx.Err()
		}
	}
	closed := make(chan error, 1)
	go func() { closed <- closeStore() }()
	select {
	case closeErr := <-closed:
		return errors.Join(err, closeErr)
	case <-ctx.Done():
	}
	select {
	case closeErr := <-closed:
		return errors.Join(err, closeErr)
	case <-time.After(closeGrace):
		return fmt.Errorf("%w: the server or the disk is stalled, and closing goes on in the background: %w", idem.ErrUnavailable, ctx.Err())
	}
}
