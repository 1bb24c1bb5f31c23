package idemkv

import (
	"context"
	"sync"
	"time"
)

// A lazyContext is context.WithCancelCause, put off until someone looks at it.
// Joining and leaving the parent's children is half of what Do adds to a claim.
type lazyContext struct {
	parent context.Context

	mu        sync.Mutex
	made      context.Context
	stop      context.CancelCauseFunc
	cancelled bool
	cause     error
}

func (c *lazyContext) Deadline() (time.Time, bool) { return c.parent.Deadline() }
func (c *lazyContext) Done() <-chan struct{}       { return c.get().Done() }
func (c *lazyContext) Err() error                  { return c.get().Err() }
func (c *lazyContext) Value(key any) any           { return c.get().Value(key) }

func (c *lazyContext) get() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.made == nil {
		if c.made, c.stop = context.WithCancelCause(c.parent); c.cancelled {
			c.stop(c.cause)
		}
	}
	return c.made
}

func (c *lazyContext) cancel(cause error) {
	c.mu.Lock()
	if !c.cancelled {
		c.cancelled, c.cause = true, cause
	}
	stop, cause := c.stop, c.cause
	c.mu.Unlock()
	if stop != nil { // unlocked, because a child that is cancelled may look at its parent
		stop(cause)
	}
}
