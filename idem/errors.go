package idem

import (
	"errors"
	"fmt"
)

// Refusals of a claim. With each of them, Claim.Record tells what the store knows.
// Match all errors of this package with errors.Is. None contains a key, a
// payload or a result.
var (
	// ErrInFlight means that another attempt owns the key. Retry later.
	ErrInFlight = errors.New("idemkv: operation is in flight")
	// ErrCompleted means that the effect happened. Replay the result.
	ErrCompleted = errors.New("idemkv: operation has completed")
	// ErrFailed means that the operation was refused for good. Replay the result.
	ErrFailed = errors.New("idemkv: operation has failed")
	// ErrIndeterminate means that nobody knows whether the effect happened.
	// Retrying does not help until the record is reconciled.
	ErrIndeterminate = errors.New("idemkv: outcome of the operation is unknown")
	// ErrTooSoon is the ErrIndeterminate of a record whose quiet period is not over. A
	// request that timed out may still take effect, so look again later.
	ErrTooSoon = fmt.Errorf("%w, and its last attempt may still take effect", ErrIndeterminate)
	// ErrConflict means that the key was used for another operation or payload.
	ErrConflict = errors.New("idemkv: key was used for a different request")
)

// Errors about a record or an attempt.
var (
	// ErrNotFound means that the key has no record, or an expired one.
	ErrNotFound = errors.New("idemkv: record not found")
	// ErrStale means that the attempt no longer owns the record. Nothing was changed.
	ErrStale = errors.New("idemkv: attempt no longer owns the record")
	// ErrSettled is the ErrStale of an attempt that has itself completed or failed the record.
	ErrSettled = fmt.Errorf("%w: it has already settled it", ErrStale)
	// ErrNoResult comes with ErrCompleted or ErrFailed if there is nothing to
	// replay, because the result was erased or could not be stored.
	ErrNoResult = errors.New("idemkv: its result is not kept")
	// ErrNotStored means that the function given to Do ran, but that the store did
	// not take its outcome. What Do returns beside it is real. Do not run the
	// effect again under another key.
	ErrNotStored = errors.New("idemkv: outcome was not stored")
)

// Errors about a call or the store.
var (
	// ErrInvalid means that an argument is missing or makes no sense.
	ErrInvalid = errors.New("idemkv: invalid argument")
	// ErrTooLarge means that a field is over its limit.
	ErrTooLarge = errors.New("idemkv: too large")
	// ErrUnavailable means that the store cannot read or write. It wraps the cause.
	// A write that got this error may still have reached the disk.
	ErrUnavailable = errors.New("idemkv: store is unavailable")
	// ErrFull is the cause of an ErrUnavailable for a new key in a store that has
	// reached a limit on its records, its memory or its disk. Nothing was written.
	ErrFull = errors.New("store is full")
	// ErrDamaged is the cause of an ErrUnavailable for a damaged or missing file.
	ErrDamaged = errors.New("stored data is damaged or missing")
	// ErrQuarantined is the ErrDamaged of a record that cannot be read any more. A call for
	// its key gets it with ErrUnavailable, and with what is known of the record. Health
	// returns it without ErrUnavailable, because all other keys work.
	ErrQuarantined = fmt.Errorf("quarantined, because %w", ErrDamaged)
	// ErrClosed means that the store is closed or shutting down.
	ErrClosed = errors.New("idemkv: store is closed")
)

// Errors of Open.
var (
	// ErrInUse means that this or another process has the directory open.
	ErrInUse = errors.New("idemkv: store is in use")
	// ErrNotStore means that the directory holds something else, or nothing where a store must exist.
	ErrNotStore = errors.New("idemkv: not a store")
	// ErrNewerFormat means that a later release wrote the data.
	ErrNewerFormat = errors.New("idemkv: newer format")
	// ErrPartialCopy means that a Copy to the store has had no final pass, so it can lack keys.
	ErrPartialCopy = errors.New("idemkv: the copy to this store is not finished")
	// ErrEncryptionKey means that the encryption key is wrong, missing or not expected.
	ErrEncryptionKey = errors.New("idemkv: encryption key does not fit")
)

var (
	errCompletedNoResult = fmt.Errorf("%w; %w", ErrCompleted, ErrNoResult)
	errQuarantinedKey    = fmt.Errorf("%w for this key, which is %w", ErrUnavailable, ErrQuarantined)
	errFailedNoResult    = fmt.Errorf("%w; %w", ErrFailed, ErrNoResult)
)
