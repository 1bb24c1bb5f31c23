package idem

import (
	"fmt"
	"time"
)

// Limits on fields, in bytes. A longer one gets ErrTooLarge.
const (
	MaxScopeBytes      = 1 << 10
	MaxKeyBytes        = 1 << 10
	MaxOperationBytes  = 4 << 10
	MaxRequestIDBytes  = 256
	MaxReferenceBytes  = 1 << 10
	MaxCheckpointBytes = 64 << 10
	MaxResultTypeBytes = 256
	MaxReasonBytes     = 4 << 10
)

// MaxRequestIDs is how many request IDs a record keeps.
const MaxRequestIDs = 256

// The defaults of every store's options.
const (
	DefaultRetention      = 24 * time.Hour
	DefaultLease          = 30 * time.Second
	DefaultMaxResultBytes = 4 << 20
	DefaultMaxWaiters     = 1 << 16
)

// ResultBytesLimit is the most that MaxResultBytes can be set to.
const ResultBytesLimit = 256 << 20

// These keep every deadline within 64 bits of nanoseconds.
const (
	maxLease     = 365 * 24 * time.Hour
	maxRetention = 100 * maxLease
)

// CheckIdentity returns ErrInvalid or ErrTooLarge unless scope and key can name a record.
func CheckIdentity(scope, key string) error {
	switch {
	case scope == "":
		return fmt.Errorf("%w: Scope is empty", ErrInvalid)
	case key == "":
		return fmt.Errorf("%w: Key is empty", ErrInvalid)
	case len(scope) > MaxScopeBytes:
		return tooLarge("Scope", len(scope), MaxScopeBytes)
	case len(key) > MaxKeyBytes:
		return tooLarge("Key", len(key), MaxKeyBytes)
	}
	return nil
}

// CheckRequest returns ErrInvalid or ErrTooLarge for a request that no store accepts.
func (r *Rules) CheckRequest(req *Request) error {
	if err := CheckIdentity(req.Scope, req.Key); err != nil {
		return err
	}
	switch {
	case req.Fingerprint == Fingerprint{}:
		return fmt.Errorf("%w: Fingerprint is zero; use FingerprintOf(payload), or KeyOnly to compare nothing", ErrInvalid)
	case len(req.Operation) > MaxOperationBytes:
		return tooLarge("Operation", len(req.Operation), MaxOperationBytes)
	case len(req.RequestID) > MaxRequestIDBytes:
		return tooLarge("RequestID", len(req.RequestID), MaxRequestIDBytes)
	case len(req.Reference) > MaxReferenceBytes:
		return tooLarge("Reference", len(req.Reference), MaxReferenceBytes)
	case req.IfAttempt != "" && !req.TakeOver:
		return fmt.Errorf("%w: IfAttempt needs TakeOver", ErrInvalid)
	case req.Quiet < 0 || req.Quiet > 0 && !req.TakeOver:
		return fmt.Errorf("%w: Quiet needs TakeOver, and cannot be negative", ErrInvalid)
	case req.Wait < 0:
		return fmt.Errorf("%w: Wait is negative", ErrInvalid)
	}
	if err := checkDuration("Lease", req.Lease, maxLease); err != nil {
		return err
	}
	return checkDuration("Retention", req.Retention, maxRetention)
}

// CheckUpdate returns ErrInvalid or ErrTooLarge for an update that no store accepts.
func (r *Rules) CheckUpdate(tok Token, u *Update) error {
	hasResult := u.Result.Type != "" || len(u.Result.Body) > 0
	switch {
	case tok.scope == "":
		return fmt.Errorf("%w: Token is zero; only a claim without an error has one", ErrInvalid)
	case u.Kind < Renew || u.Kind > Void:
		return fmt.Errorf("%w: Update.Kind is not one of the six kinds", ErrInvalid)
	case (hasResult || u.NoResult) && u.Kind != Complete && u.Kind != Fail:
		return fmt.Errorf("%w: only Complete and Fail take a result, not %s", ErrInvalid, u.Kind)
	case hasResult && u.NoResult:
		return fmt.Errorf("%w: both Result and NoResult are set", ErrInvalid)
	case len(u.Result.Body) > r.MaxResultBytes:
		return tooLarge("Result.Body", len(u.Result.Body), r.MaxResultBytes)
	case len(u.Result.Type) > MaxResultTypeBytes:
		return tooLarge("Result.Type", len(u.Result.Type), MaxResultTypeBytes)
	case len(u.Checkpoint) > MaxCheckpointBytes:
		return tooLarge("Checkpoint", len(u.Checkpoint), MaxCheckpointBytes)
	case len(u.Reference) > MaxReferenceBytes:
		return tooLarge("Reference", len(u.Reference), MaxReferenceBytes)
	case len(u.Reason) > MaxReasonBytes:
		return tooLarge("Reason", len(u.Reason), MaxReasonBytes)
	}
	return nil
}

func tooLarge(field string, size, limit int) error {
	return fmt.Errorf("%w: %s has %d bytes, and the limit is %d", ErrTooLarge, field, size, limit)
}

func checkDuration(field string, d, limit time.Duration) error {
	if d < 0 || d > limit {
		return fmt.Errorf("%w: %s is %v, and must be 0 (the default) to %v", ErrInvalid, field, d, limit)
	}
	return nil
}
