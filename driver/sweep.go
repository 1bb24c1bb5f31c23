package driver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/idemkv/idemkv/internal/ctxwait"
)

// A Sweeper is a Backend that leaves it to the Store to say when expired records are removed.
type Sweeper interface {
	Backend
	// SweepEvery is the pause between two sweeps in the background. It must be positive.
	SweepEvery() time.Duration
	// SweepSome deletes a bounded number of expired records, but none that was claimed again meanwhile.
	SweepSome(ctx context.Context) (deleted int, more bool, err error)
	// NoteRetention comes before each sweep in the background. It lets Horizon know that this
	// process's retention is in use until the next one.
	NoteRetention(ctx context.Context) error
}

// Sweep deletes all expired records of a store whose backend is a Sweeper, and returns how many.
func Sweep(ctx context.Context, s *Store) (swept int, err error) {
	backend, ok := s.backend.(Sweeper)
	if !ok {
		return 0, fmt.Errorf("idemkv: %w: the store's backend is not a driver.Sweeper", errors.ErrUnsupported)
	}
	for more := true; more && err == nil; {
		if err = s.usable(ctx); err == nil {
			var deleted int
			deleted, more, err = backend.SweepSome(ctx)
			s.meter.Expired(deleted)
			swept += deleted
		}
	}
	return swept, err
}

func (s *Store) keepSweeping(backend Sweeper) {
	for ctxwait.Sleep(s.life, backend.SweepEvery()) {
		noteErr := backend.NoteRetention(s.life)
		_, sweepErr := Sweep(s.life, s)
		if err := errors.Join(noteErr, sweepErr); err != nil && s.life.Err() == nil {
			s.opts.Logger.Warn("idemkv: sweeping expired records failed", "error", err)
		}
	}
}
