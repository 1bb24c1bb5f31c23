package idem

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A Record is what a store knows of one key. Its slices are the caller's to keep or change.
type Record struct {
	Scope, Key  string
	Operation   string
	Fingerprint Fingerprint
	State       State
	// NoResult is set if the record is settled but its result was erased or never stored.
	NoResult bool
	Result   Result
	// RequestIDs are those of the attempts that had one, oldest first. Past
	// MaxRequestIDs, the first and the latest are kept.
	RequestIDs []string
	Reference  string
	// Attempt counts from 1, and grows with each take-over. An investigation that decides
	// nothing gives its number back.
	Attempt    int
	Checkpoint []byte
	// Steps are those that Step has stored. They come and go with the Checkpoint.
	Steps StepLog `json:",omitzero"`
	// Restored is set if the record was open when the store was restored from a backup, or when a
	// repair lost writes. Its latest checkpoints, steps and attempts may be missing from it.
	Restored bool
	// Quarantined is set from when damage has made a record unreadable until someone
	// resolves it. Its result, checkpoint and steps are lost. So are its other fields, unless an
	// earlier version of it could be read: see QuarantineScope.
	Quarantined bool `json:",omitzero"`
	// Resolution is set once Resolve or Reconcile has stored a finding. Each finding replaces it.
	Resolution Resolution `json:",omitzero"`

	// The times are wall times, for people and logs. The store judges every duration on
	// a clock of its own, so decide nothing by comparing them with time.Now.
	//
	// CreatedAt is the time of the first claim, and UpdatedAt that of the last claim or update.
	CreatedAt, UpdatedAt time.Time
	// LeaseUntil is when the record becomes or became indeterminate; zero once it is settled.
	LeaseUntil time.Time
	// ExpiresAt is when the key becomes free again; zero for never.
	ExpiresAt time.Time
	// ClockLag is how far UpdatedAt is ahead of the store's own clock, after steps of the
	// wall clock. It keeps AttemptID the same through them.
	ClockLag time.Duration `json:",omitzero"`
}

// A Resolution tells who resolved a record or one of its steps, and why. Erase removes the Reason.
type Resolution struct {
	Actor  string `json:"actor"`
	Reason string `json:"reason,omitzero"`
}

// AttemptID names the record's latest attempt as it stands, for Request.IfAttempt.
// Unlike the attempt's number, it changes when the owner is heard from again, and
// does not recur when a key is freed and reused.
func (r Record) AttemptID() string {
	return strconv.Itoa(r.Attempt) + "-" + strconv.FormatInt(r.UpdatedAt.Add(-r.ClockLag).UnixMicro(), 36)
}

// Unshare copies r's slices, so that it shares none with the record that it was copied from.
func (r *Record) Unshare() {
	r.RequestIDs, r.Checkpoint, r.Result.Body = clone(r.RequestIDs), clone(r.Checkpoint), clone(r.Result.Body)
}

// clone is slices.Clone without spare capacity. The compiler sees that make is followed by
// copy, and does not clear the bytes first.
func clone[T byte | string](s []T) []T {
	if s == nil {
		return nil
	}
	c := make([]T, len(s))
	copy(c, s)
	return c
}

// OriginalRequestID returns the first of RequestIDs, or "".
func (r Record) OriginalRequestID() string {
	if len(r.RequestIDs) == 0 {
		return ""
	}
	return r.RequestIDs[0]
}

// RequestID returns the latest of RequestIDs, or "".
func (r Record) RequestID() string {
	if len(r.RequestIDs) == 0 {
		return ""
	}
	return r.RequestIDs[len(r.RequestIDs)-1]
}

// State is where a record stands.
type State uint8

// The states.
const (
	// StateFree is that of a key without a record, as after Release or Void.
	StateFree State = iota
	StateInFlight
	StateCompleted
	StateFailed
	StateIndeterminate
	// StateQuarantined is that of an engine's record whose bytes were damaged. It is like
	// StateIndeterminate, except that only Resolve takes it over: no job or retry does.
	StateQuarantined
)

// QuarantineScope is the Scope under which a search shows a quarantined record whose own
// scope and key were lost. Its Key is then made up. The lost key is still refused, since the
// store knows its hash, and can be resolved under its real name. Under the made-up one, the
// record can only be voided, which gives up on the key: a retry with it would run again.
const QuarantineScope = "idemkv.quarantine"

var stateNames = []string{"free", "in-flight", "completed", "failed", "indeterminate", "quarantined"}

// Settled reports whether s is completed or failed.
func (s State) Settled() bool { return s == StateCompleted || s == StateFailed }

// String returns the state's name in lower case.
func (s State) String() string { return nameOf(int(s), stateNames...) }

// MarshalText implements encoding.TextMarshaler.
func (s State) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler. Case and word separators do not count.
func (s *State) UnmarshalText(text []byte) error {
	bare := strings.NewReplacer("-", "", "_", "", " ", "").Replace
	i := slices.IndexFunc(stateNames, func(name string) bool { return strings.EqualFold(bare(name), bare(string(text))) })
	if i < 0 {
		return fmt.Errorf("%w: state must be one of %s", ErrInvalid, strings.Join(stateNames[1:], ", "))
	}
	*s = State(i)
	return nil
}

// A Fingerprint stands for a request's payload, which is never stored. The zero
// value is ErrInvalid, so that nobody turns the comparison off by forgetting it. A record
// has it only if damage has destroyed its own, and then matches any request.
type Fingerprint [sha256.Size]byte

// FingerprintOf returns the SHA-256 of payload.
func FingerprintOf(payload []byte) Fingerprint { return sha256.Sum256(payload) }

// KeyOnly is the fingerprint of a request for which the key alone decides:
// neither operation nor payload is compared. A record that it created conflicts
// with a request that has a real fingerprint, as that asks for a comparison
// which cannot be made.
var KeyOnly = Fingerprint(bytes.Repeat([]byte{0xff}, sha256.Size))
