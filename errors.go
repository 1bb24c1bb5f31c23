package idemkv

import (
	"context"
	"errors"
	"fmt"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/logdb"
)

// unavailable gives a storage error its public kind.
func unavailable(err error) error {
	switch {
	case err == nil, errors.Is(err, ErrUnavailable), errors.Is(err, ErrClosed),
		errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return err
	case errors.Is(err, logdb.ErrClosed):
		return ErrClosed
	}
	return fmt.Errorf("%w: %w", ErrUnavailable, err)
}

// openError gives the failures of Open and Restore their kind.
func openError(dir string, err error) error {
	for _, kind := range []error{ErrInvalid, ErrNotStore, ErrNewerFormat, ErrEncryptionKey, ErrUnavailable, context.Canceled, context.DeadlineExceeded} {
		if errors.Is(err, kind) {
			return err
		}
	}
	if errors.Is(err, disk.ErrLocked) {
		return fmt.Errorf("%w: %s is open in this or another process", ErrInUse, dir)
	}
	return fmt.Errorf("%w: opening %s: %w", ErrUnavailable, dir, err)
}
