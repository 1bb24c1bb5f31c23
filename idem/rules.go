package idem

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// This file is for implementers of Store: the transition rules, as
// pure functions. A store locks a key, loads its Stored, calls a rule, and
// saves what that returns. A nil *Stored is a key without a record.

// Stored is a Record as a store keeps it. Its State does not show a lapsed lease; View does.
type Stored struct {
	Record
	Fence            Fence
	Lease, Retention time.Duration

	tookOver *formerAttempt // only in the answer of Rules.Claim, and never saved
}

// A formerAttempt is what a take-over replaced in an indeterminate record. An investigation
// that decides nothing puts it back.
type formerAttempt struct {
	number                           int
	fence                            Fence
	checkpoint                       string
	lease                            time.Duration
	updatedAt, leaseUntil, expiresAt time.Time
}

func (s *Stored) attempt() *formerAttempt {
	return &formerAttempt{s.Attempt, s.Fence, string(s.PackCheckpoint()), s.Lease, s.UpdatedAt, s.LeaseUntil, s.ExpiresAt}
}

func (s *Stored) restore(a *formerAttempt) {
	s.State, s.Attempt, s.Fence, s.Lease = StateIndeterminate, a.number, a.fence, a.lease
	s.UpdatedAt, s.LeaseUntil, s.ExpiresAt = a.updatedAt, a.leaseUntil, a.expiresAt
}

// Live reports whether the record exists and has not expired.
func (s *Stored) Live(now time.Time) bool {
	return s != nil && s.State != StateFree && (s.ExpiresAt.IsZero() || now.Before(s.ExpiresAt))
}

// StateAt returns the state that callers see at now.
func (s *Stored) StateAt(now time.Time) State {
	switch {
	case s.State.Settled(), s.State == StateFree, s.State == StateInFlight && now.Before(s.LeaseUntil):
		return s.State
	case s.Quarantined:
		return StateQuarantined
	}
	return StateIndeterminate
}

// View returns the record as callers see it at now. It shares s's slices.
func (s *Stored) View(now time.Time) Record {
	rec := s.Record
	rec.State = s.StateAt(now)
	return rec
}

// Token returns the token of the record's latest attempt.
func (s *Stored) Token() Token { return Token{s.Scope, s.Key, s.Fence} }

// Grant returns the answer to the claim that s resulted from. A store calls it
// before it saves s, since the answer notes when its lease began to run.
func (s *Stored) Grant() (claim Claim) {
	s.GrantTo(&claim)
	return claim
}

// GrantTo is Grant in place, which saves copying the Claim.
func (s *Stored) GrantTo(claim *Claim) {
	claim.Token, claim.granted, claim.leasedFor, claim.tookOver = s.Token(), sinceStart(), s.Lease, s.tookOver
	claim.Record = s.Record
}

// Refuse returns the error that a claim gets from s and fills in rec for it, or
// returns nil if the claim would acquire the key. It needs no lock.
func (s *Stored) Refuse(req *Request, now time.Time, rec *Record) error {
	if !s.Live(now) {
		if req.IfAttempt != "" {
			return fmt.Errorf("%w: the record is gone", ErrStale)
		}
		return nil
	}
	state := s.StateAt(now)
	// Only someone who names a quarantined record's attempt has seen that its checkpoint is lost.
	ownerless := state == StateIndeterminate || state == StateQuarantined && req.IfAttempt != ""
	var err error
	switch {
	case req.IfAttempt != "" && (!ownerless || req.IfAttempt != s.AttemptID()):
		err = fmt.Errorf("%w: attempt %s is the latest, and is %s", ErrStale, s.AttemptID(), state)
		if state == StateInFlight && req.Wait > 0 { // it may be an investigation, which can end with nothing changed
			err = fmt.Errorf("%w; %w", err, ErrInFlight)
		}
	case !s.isSameAs(req):
		err = ErrConflict
	case state == StateIndeterminate && req.Resume && s.canResume(req):
		return nil
	case ownerless && req.TakeOver:
		left := req.Quiet - max(now.Sub(s.LeaseUntil), 0)
		if left <= 0 {
			return nil
		}
		err = fmt.Errorf("%w: its quiet period ends in %v", ErrTooSoon, (left + time.Second - 1).Truncate(time.Second))
	default:
		*rec = s.Record
		rec.State = state
		return refusalOf(state, s.NoResult)
	}
	*rec = s.View(now)
	rec.Result, rec.Checkpoint, rec.Steps = Result{}, nil, ""
	return err
}

func (s *Stored) isSameAs(req *Request) bool {
	return req.Operation == s.Operation && (req.Fingerprint == s.Fingerprint || req.FormerFingerprint == s.Fingerprint) ||
		req.Fingerprint == KeyOnly || s.Fingerprint == Fingerprint{}
}

func refusalOf(state State, noResult bool) error {
	switch {
	case state == StateInFlight:
		return ErrInFlight
	case state == StateIndeterminate:
		return ErrIndeterminate
	case state == StateQuarantined:
		return errQuarantinedKey
	case state == StateCompleted && noResult:
		return errCompletedNoResult
	case state == StateCompleted:
		return ErrCompleted
	case noResult:
		return errFailedNoResult
	}
	return ErrFailed
}

// Rules holds the settings that the transition rules depend on. It is for
// implementers of Store; driver.Options explains the fields.
type Rules struct {
	Retention, Lease, IndeterminateRetention time.Duration
	MaxResultBytes                           int
}

// Resolve checks the settings and replaces zeros with defaults. Call it before any rule.
func (r *Rules) Resolve() error {
	if r.MaxResultBytes < 0 || r.MaxResultBytes > ResultBytesLimit {
		return fmt.Errorf("%w: MaxResultBytes is %d, and must be 0 to %d", ErrInvalid, r.MaxResultBytes, ResultBytesLimit)
	}
	err := cmp.Or(
		checkDuration("Retention", r.Retention, maxRetention),
		checkDuration("Lease", r.Lease, maxLease),
		checkDuration("IndeterminateRetention", r.IndeterminateRetention, maxRetention),
	)
	r.Retention = cmp.Or(r.Retention, DefaultRetention)
	r.Lease = cmp.Or(r.Lease, DefaultLease)
	r.MaxResultBytes = cmp.Or(r.MaxResultBytes, DefaultMaxResultBytes)
	return err
}

// Claim applies a request that passed CheckRequest. With a nil error, the store
// saves next and answers with next.Grant(). Otherwise it saves
// nothing and answers with next.Record and the error.
func (r *Rules) Claim(cur *Stored, req *Request, fence Fence, now time.Time) (next Stored, err error) {
	if err := cur.Refuse(req, now, &next.Record); err != nil {
		return next, err
	}
	if cur != nil {
		next = *cur
	}
	r.Acquire(&next, req, fence, now)
	return next, nil
}

// Acquire is Claim in place, for a request that s.Refuse has let pass. For a key without a record, s is free.
func (r *Rules) Acquire(s *Stored, req *Request, fence Fence, now time.Time) {
	if s.Live(now) {
		s.tookOver = s.attempt()
		if s.Steps != "" && !req.Resume && !req.investigates {
			s.Steps = s.Steps.notResumable().orNone()
		}
	} else {
		*s = Stored{}
		s.Scope, s.Key, s.Operation, s.Fingerprint = req.Scope, req.Key, req.Operation, req.Fingerprint
		s.CreatedAt, s.Retention = now, r.Retention
		if req.Resume {
			s.Steps = resumableLog
		}
	}
	s.Attempt++
	s.Fence = fence
	s.Lease = cmp.Or(req.Lease, r.Lease)
	s.Retention = cmp.Or(req.Retention, s.Retention)
	s.Reference = cmp.Or(req.Reference, s.Reference)
	s.RequestIDs = withRequestID(s.RequestIDs, req.RequestID)
	r.leaveOpen(s, StateInFlight, now, s.Lease)
}

func withRequestID(ids []string, id string) []string {
	switch {
	case id == "" || len(ids) > 0 && id == ids[len(ids)-1]:
		return ids
	case len(ids) >= MaxRequestIDs:
		return slices.Concat(ids[:1], ids[2:], []string{id})
	}
	return append(slices.Clip(ids), id)
}

func (r *Rules) leaveOpen(s *Stored, state State, now time.Time, lease time.Duration) {
	s.State, s.UpdatedAt, s.LeaseUntil = state, now, now.Add(lease)
	switch {
	case s.Quarantined: // it may stand for a completed record, whose retention must not be cut short
		if !s.ExpiresAt.IsZero() {
			s.ExpiresAt = slices.MaxFunc([]time.Time{s.ExpiresAt, s.LeaseUntil.Add(s.Retention)}, time.Time.Compare)
		}
	case r.IndeterminateRetention > 0:
		s.ExpiresAt = s.LeaseUntil.Add(r.IndeterminateRetention)
	default:
		s.ExpiresAt = time.Time{}
	}
}

// Update applies an update that passed CheckUpdate. If it reports a change, the
// store saves next, or deletes the record if next.State is StateFree. In every
// case it answers with next.Record and the error.
func (r *Rules) Update(cur *Stored, tok Token, u *Update, now time.Time) (next Stored, changed bool, err error) {
	if cur != nil {
		next = *cur
	}
	changed, err = r.Apply(&next, tok, u, now)
	return next, changed, err
}

// Apply is Update in place. For a key without a record, s is free.
func (r *Rules) Apply(s *Stored, tok Token, u *Update, now time.Time) (changed bool, err error) {
	if !s.Live(now) || s.Fence != tok.fence {
		*s = Stored{}
		return false, ErrStale
	}
	if s.State.Settled() {
		if u.Kind == Complete && s.State == StateCompleted || u.Kind == Fail && s.State == StateFailed {
			return false, nil
		}
		return false, ErrSettled
	}
	if s.Quarantined && s.Scope == QuarantineScope && u.Kind.leadsTo().Settled() {
		return false, fmt.Errorf("%w: this record's key is lost, so it can only be voided; to complete or fail it, name its real scope and key", ErrInvalid)
	}
	if steps := cmp.Or(u.steps, s.Steps); steps != "" && u.needsAllSteps() && len(steps.Unknown()) > 0 {
		return false, errWholeOperation
	}
	s.Reference = cmp.Or(u.Reference, s.Reference)
	if len(u.Checkpoint) > 0 {
		s.Checkpoint = u.Checkpoint
	}
	if u.steps != "" {
		s.Steps = u.steps.orNone()
	}
	if u.resolution != nil {
		s.Resolution = *u.resolution
	}
	// Release says only that this attempt did nothing. An earlier attempt, a checkpoint or a step
	// may have had an effect, so with any of those the key is not freed.
	keepsKey := u.Kind == Release && (s.Attempt > 1 || len(s.Checkpoint) > 0 || s.Steps.hasSteps())
	if u.Kind == Void {
		s.Steps, keepsKey = s.Steps.afterVoid()
	}
	switch {
	case u.Kind == Renew:
		r.leaveOpen(s, StateInFlight, now, s.Lease)
	case u.Kind == Abandon && u.restores != nil && u.restores.checkpoint == string(s.PackCheckpoint()):
		s.restore(u.restores)
	case u.Kind == Abandon, keepsKey:
		r.leaveOpen(s, StateIndeterminate, now, 0)
	case u.Kind == Release, u.Kind == Void:
		s.State, s.UpdatedAt, s.LeaseUntil, s.ExpiresAt = StateFree, now, time.Time{}, time.Time{}
	default:
		s.State, s.UpdatedAt, s.LeaseUntil, s.ExpiresAt = StateCompleted, now, time.Time{}, now.Add(s.Retention)
		if u.Kind == Fail {
			s.State = StateFailed
		}
		s.Result, s.NoResult, s.Quarantined = u.Result, u.NoResult, false
	}
	return true, nil
}

// Erase removes the result, checkpoint, steps and Resolution.Reason of a settled record. Its answers
// are used like those of Update. A record that is still open gets ErrInFlight, ErrIndeterminate
// or ErrQuarantined, because its owner or its reconciler needs the checkpoint.
func (r *Rules) Erase(cur *Stored, now time.Time) (next Stored, changed bool, err error) {
	if !cur.Live(now) {
		return next, false, ErrNotFound
	}
	next = *cur
	next.State, next.NoResult, next.Result, next.Checkpoint, next.Steps = cur.StateAt(now), cur.State.Settled(), Result{}, nil, ""
	if !cur.State.Settled() {
		return next, false, refusalOf(next.State, false)
	}
	next.Resolution.Reason = ""
	return next, !cur.isErased(), nil
}

func (r *Record) isErased() bool {
	return r.NoResult && len(r.Checkpoint) == 0 && r.Steps == "" && r.Resolution.Reason == ""
}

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
	case req.Resume && req.Fingerprint == KeyOnly:
		return fmt.Errorf("%w: Resume needs a real Fingerprint, or a retry could take the remaining steps with another payload", ErrInvalid)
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
	case u.Step != "", u.Actor != "":
		return fmt.Errorf("%w: Update.Step and Update.Actor are only for the answer of an Investigator", ErrInvalid)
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

// CheckErasure returns ErrInvalid or ErrTooLarge for an Erase that no store accepts.
func CheckErasure(scope, key, reason string) error {
	if len(reason) > MaxReasonBytes {
		return tooLarge("reason", len(reason), MaxReasonBytes)
	}
	return CheckIdentity(scope, key)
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
