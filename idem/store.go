package idem

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"time"
)

// Store is what frontends are written against. The engine, pgstore, mongostore and
// memstore implement it, and package storetest checks any other.
type Store interface {
	// Claim asks for the right to run an operation. A nil error means that the
	// caller owns the attempt and that this is durable; nothing else does. A claim
	// whose context ends while it is being written undoes itself.
	Claim(ctx context.Context, req Request) (Claim, error)
	// Update changes the record that tok owns, durably, and returns it. It goes
	// through on a cancelled context, because the effect may have happened.
	Update(ctx context.Context, tok Token, u Update) (Record, error)
	// Get returns a record with its result, or ErrNotFound. It never claims.
	Get(ctx context.Context, scope, key string) (Record, error)
}

// A Request asks for a claim.
type Request struct {
	// Scope and Key are the record's identity: required, opaque, matched exactly.
	// The scope is a stable, authenticated principal such as a merchant, never a
	// token that rotates.
	Scope, Key string
	// Operation names what is being done. A retry must name the same.
	Operation string
	// Fingerprint is FingerprintOf the payload, or KeyOnly. It is required.
	Fingerprint Fingerprint
	// FormerFingerprint, unless zero, is what an earlier version of the caller would have
	// sent for the same request. A record with either counts as the same. It is never stored.
	FormerFingerprint Fingerprint

	// RequestID names this attempt in your logs. Find can search for it.
	RequestID string
	// Reference is a business identifier, such as an order number. Find can search for it.
	Reference string
	// Retention and Lease replace the store's for this record and this attempt.
	Retention, Lease time.Duration
	// Wait is how long a duplicate waits for the attempt in flight before it gets ErrInFlight.
	Wait time.Duration

	// Resume says that each effect of the operation is in a Step, so that a retry can take over
	// an indeterminate record and skip the steps that have ended. The retry still gets
	// ErrIndeterminate if a step that is not SafeToRepeat is unknown, if an earlier attempt
	// lacked Resume, or if the record is Restored. It needs a Fingerprint other than KeyOnly.
	Resume bool
	// OnlyAfterStep limits Resume to records in which a step has started, which proves that the
	// operation takes steps. It is for frontends, whose options cover handlers without steps too.
	OnlyAfterStep bool

	// TakeOver acquires an indeterminate record and fences out its last owner. The
	// caller must find out what that owner did before it does anything itself.
	TakeOver bool
	// IfAttempt, with TakeOver, takes over only the attempt with this
	// Record.AttemptID. If the record has moved on or is gone, the claim gets ErrStale.
	IfAttempt string
	// Quiet, with TakeOver, takes over only a record that has been indeterminate for this
	// long by the store's clock. Until then the claim gets ErrTooSoon.
	Quiet time.Duration

	// investigates marks the take-over of Resolve and Reconcile, which only looks unless it says otherwise.
	investigates bool
}

// A Claim is the answer to a Request.
type Claim struct {
	// Token is set if the error is nil.
	Token Token
	// Record is set with a nil error and with each refusal. Only ErrCompleted and
	// ErrFailed come with its Result.
	Record Record

	// Stored.Grant sets these.
	granted   time.Duration // when the lease began, by sinceStart; zero if unknown
	leasedFor time.Duration
	tookOver  *formerAttempt

	investigates bool // as in Request
}

// A Result is what a retry gets in place of a second run.
type Result struct {
	// Type lets a frontend tell its own envelope from bytes that someone else wrote.
	Type string
	Body []byte
}

// UpdateKind says what the owner of an attempt reports.
type UpdateKind uint8

// The kinds of update.
const (
	// Renew means "still working", and extends the lease.
	Renew UpdateKind = iota + 1
	// Complete means that the effect happened.
	Complete
	// Fail means that the operation is refused for good, like a declined card.
	Fail
	// Release means that this attempt did nothing. It frees the key, but after a
	// take-over or a checkpoint the record becomes indeterminate.
	Release
	// Abandon means that the effect may or may not have happened.
	Abandon
	// Void means that someone checked, and no attempt had any effect. It frees the key. If a step
	// has completed, it only forgets the unknown steps, and the record is indeterminate.
	Void
)

// String returns the kind's name in lower case.
func (k UpdateKind) String() string {
	return nameOf(int(k), "", "renew", "complete", "fail", "release", "abandon", "void")
}

// leadsTo returns the state after an update that ends an attempt. Release can also
// lead to StateIndeterminate, which only the rules can tell.
func (k UpdateKind) leadsTo() State {
	switch k {
	case Complete:
		return StateCompleted
	case Fail:
		return StateFailed
	case Release, Void:
		return StateFree
	}
	return StateIndeterminate
}

// An Update is the owner's report on its attempt.
type Update struct {
	Kind UpdateKind
	// Result is stored by Complete and Fail. With another kind it is ErrInvalid.
	Result Result
	// NoResult completes or fails with nothing to replay: retries get ErrNoResult.
	NoResult bool
	// Checkpoint and Reference replace the record's, unless they are empty.
	Checkpoint []byte
	Reference  string
	// RequestID and Reason go to the observer. Only an Investigator's Reason is stored, in Record.Resolution.
	RequestID, Reason string
	// Actor is for an Investigator, and names who has decided. The default is DefaultActor. If it is
	// set, the observer gets it before the Reason, and it counts towards MaxReasonBytes.
	Actor string
	// Step is for an Investigator, whose Complete, Fail or Void then settles that step alone.
	// Result is the step's value, in JSON. The record stays indeterminate until it is resumed.
	Step string
	// AllSteps lets Complete or Fail settle a record with an unknown step, as a last step does in its own
	// transaction. An Investigator needs it for any record with steps, since the remaining ones never run.
	// So does its Void, if the record's steps may be incomplete, as after a restore.
	AllSteps bool

	// steps replace the record's, unless they are empty.
	steps StepLog
	// resolution replaces the record's, unless it is nil.
	resolution *Resolution
	// restores makes an Abandon take back the take-over, which did nothing but look.
	restores *formerAttempt
}

func nameOf(i int, names ...string) string {
	if i < len(names) && names[i] != "" {
		return names[i]
	}
	return "invalid"
}

// What a store may offer beyond the three methods of Store.

// A Batcher is a Store that shares its syncs among the items of one call.
//
// A batch is not a transaction. It has one answer for each item, in order, and
// they are those that single calls in that order would get. So of two claims for
// one key the first can acquire it, and the second then gets ErrInFlight, without
// waiting, or ErrConflict.
//
// Items with a Wait do their waiting after the others are claimed, counted from the
// start of the call, and for no longer than a third of the shortest lease that
// the batch holds. Nobody renews those leases until the call has returned.
type Batcher interface {
	Store
	ClaimBatch(ctx context.Context, reqs []Request) []ClaimAnswer
	UpdateBatch(ctx context.Context, updates []TokenUpdate) []UpdateAnswer
}

// A ClaimAnswer is what Claim would have returned.
type ClaimAnswer struct {
	Claim
	Err error
}

// A TokenUpdate is what Update would have been given.
type TokenUpdate struct {
	Token  Token
	Update Update
}

// An UpdateAnswer is what Update would have returned.
type UpdateAnswer struct {
	Record Record
	Err    error
}

// A Finder is a Store that can be searched. Its iterators yield each record at
// most once, in no particular order, and end after an error. They see every
// record that matches from their start to their end, and may see others that
// match for a part of that time. The loop's body may call the store.
type Finder interface {
	Store
	// Find yields the records that match q.
	Find(ctx context.Context, q Query) iter.Seq2[Record, error]
	// Indeterminate yields the records whose outcome is unknown, lapsed leases
	// included, at a cost that does not depend on the number of settled ones.
	Indeterminate(ctx context.Context) iter.Seq2[Record, error]
}

// An Operable store has what support staff and monitoring need.
type Operable interface {
	Finder
	// Erase removes the result, checkpoint, steps and Resolution.Reason of a completed or failed
	// record, whose key goes on deduplicating. The reason goes to the observer.
	Erase(ctx context.Context, scope, key, reason string) (Record, error)
	// Horizon tells how far back a missing record proves anything.
	Horizon(ctx context.Context) (Horizon, error)
	// Stats returns the store's counters and gauges.
	Stats(ctx context.Context) (Stats, error)
}

// A Query selects the records that match all of its non-zero fields. With a
// Reference, a RequestID or a Key, it is a lookup. Without, it is a
// listing, which can read every record that was written since Since.
type Query struct {
	Scope, Key string
	Reference  string
	// RequestID matches any attempt of a record.
	RequestID string
	State     State
	// Since and Until select Since <= CreatedAt < Until.
	Since, Until time.Time
	// Limit ends the search after that many records.
	Limit int
	// WithResults includes results, checkpoints and steps.
	WithResults bool
}

// Check returns ErrInvalid for a query that cannot be meant.
func (q *Query) Check() error {
	switch {
	case q.Limit < 0:
		return fmt.Errorf("%w: Limit is negative", ErrInvalid)
	case q.State > StateQuarantined:
		return fmt.Errorf("%w: State %d does not exist", ErrInvalid, q.State)
	case !q.Until.IsZero() && q.Until.Before(q.Since):
		return fmt.Errorf("%w: Until is before Since", ErrInvalid)
	}
	return nil
}

// Select returns what Find yields for s, and whether it matches at all.
func (q *Query) Select(s *Stored, now time.Time) (Record, bool) {
	if !s.Live(now) {
		return Record{}, false
	}
	rec := s.View(now)
	if !q.WithResults {
		rec.Result.Body, rec.Checkpoint, rec.Steps = nil, nil, ""
	}
	return rec, q.Matches(&rec)
}

// Matches reports whether rec, as callers see it, has what q asks for.
func (q *Query) Matches(rec *Record) bool {
	return (q.Scope == "" || q.Scope == rec.Scope) &&
		(q.Key == "" || q.Key == rec.Key) &&
		(q.Reference == "" || q.Reference == rec.Reference) &&
		(q.RequestID == "" || slices.Contains(rec.RequestIDs, q.RequestID)) &&
		(q.State == StateFree || q.State == rec.State) &&
		!rec.CreatedAt.Before(q.Since) &&
		(q.Until.IsZero() || rec.CreatedAt.Before(q.Until))
}

// A Horizon bounds what a store remembers. A key that the store does not know has not been
// used after Since, unless that was in a gap, or the attempt was released or
// voided, or the request or IndeterminateRetention set a shorter retention.
type Horizon struct {
	Since time.Time `json:"since"`
	Gaps  []Gap     `json:"gaps,omitempty"`
	// Quarantined counts the records that damage has made unreadable. Get still finds
	// them, but a search can miss one whose reference, request ID or scope was lost.
	Quarantined int64 `json:"quarantined,omitzero"`
}

// A Gap is the time between a backup and its restore, or a period that a repair could
// not read. Keys first used in it are forgotten, and would run again.
type Gap struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
}
