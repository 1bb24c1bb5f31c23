// Package ctxwait waits on a channel under a context.
package ctxwait

import (
	"context"
	"time"
)

// For waits for done. It returns ctx's error if that has ended, even if done is closed too.
func For(ctx context.Context, done <-chan struct{}) error {
	cancelled := ctx.Done()
	if cancelled == nil {
		<-done
		return nil
	}
	select {
	case <-done:
	case <-cancelled:
	}
	return ctx.Err()
}

// Sleep reports whether ctx lasted for d.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
