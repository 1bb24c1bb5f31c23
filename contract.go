package idemkv

import (
	"context"
	"time"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// This file repeats the names of the contract, so that a service with an embedded
// store imports one package. They are documented in full where they are declared.

// The types of the contract.
type (
	// Store is what frontends are written against. See [idem.Store].
	Store = idem.Store
	// Batcher is a Store that takes many claims or updates in one call. See [idem.Batcher].
	Batcher = idem.Batcher
	// Finder is a Store that can be searched. See [idem.Finder].
	Finder = idem.Finder
	// Operable is a Store with what support and monitoring need. See [idem.Operable].
	Operable = idem.Operable
	// Exporter is a store that Copy can read. See [idem.Exporter].
	Exporter = idem.Exporter
	// Portable is a store that Copy can read and write. See [idem.Portable].
	Portable = idem.Portable
	// CopyOptions configures Copy. See [idem.CopyOptions].
	CopyOptions = idem.CopyOptions
	// CopyProgress tells how far Copy has come. See [idem.CopyProgress].
	CopyProgress = idem.CopyProgress
	// CopyReport counts what Copy did. See [idem.CopyReport].
	CopyReport = idem.CopyReport
	// Request asks for a claim on a key. See [idem.Request].
	Request = idem.Request
	// Fingerprint stands for a request's payload. See [idem.Fingerprint].
	Fingerprint = idem.Fingerprint
	// Claim is the answer to a Request. See [idem.Claim].
	Claim = idem.Claim
	// Token proves ownership of an attempt. See [idem.Token].
	Token = idem.Token
	// Attempt is one run of the function given to Do. See [idem.Attempt].
	Attempt = idem.Attempt
	// Update is the owner's report on its attempt. See [idem.Update].
	Update = idem.Update
	// UpdateKind says what an Update reports. See [idem.UpdateKind].
	UpdateKind = idem.UpdateKind
	// Result is what a retry gets in place of a second run. See [idem.Result].
	Result = idem.Result
	// StepOption changes how Step works. See [idem.StepOption].
	StepOption = idem.StepOption
	// StepLog is what a record knows of its steps. See [idem.StepLog].
	StepLog = idem.StepLog
	// StepRecord is one step of a StepLog. See [idem.StepRecord].
	StepRecord = idem.StepRecord
	// Reason is a cause of failure that DoValue replays. See [idem.Reason].
	Reason = idem.Reason
	// Record is what a store knows of one key. See [idem.Record].
	Record = idem.Record
	// Resolution tells who resolved a record, and why. See [idem.Resolution].
	Resolution = idem.Resolution
	// State is where a record stands. See [idem.State].
	State = idem.State
	// ClaimAnswer is one answer of ClaimBatch. See [idem.ClaimAnswer].
	ClaimAnswer = idem.ClaimAnswer
	// TokenUpdate is one item of UpdateBatch. See [idem.TokenUpdate].
	TokenUpdate = idem.TokenUpdate
	// UpdateAnswer is one answer of UpdateBatch. See [idem.UpdateAnswer].
	UpdateAnswer = idem.UpdateAnswer
	// Query selects records for Find. See [idem.Query].
	Query = idem.Query
	// Horizon bounds what a store remembers. See [idem.Horizon].
	Horizon = idem.Horizon
	// Gap is the period that a restore or a repair has lost. See [idem.Gap].
	Gap = idem.Gap
	// Investigator finds out what became of an indeterminate record. See [idem.Investigator].
	Investigator = idem.Investigator
	// ReconcileOption changes how Reconcile or Resolve works. See [idem.ReconcileOption].
	ReconcileOption = idem.ReconcileOption
	// Reconciliation counts what Reconcile did. See [idem.Reconciliation].
	Reconciliation = idem.Reconciliation
	// Stats is a store's counters and gauges. See [idem.Stats].
	Stats = idem.Stats
	// TopScopes ranks scopes by their recent calls. See [idem.TopScopes].
	TopScopes = idem.TopScopes
	// Ranking lists the scopes with the largest counts. See [idem.Ranking].
	Ranking = idem.Ranking
	// ScopeCount is one scope in a Ranking. See [idem.ScopeCount].
	ScopeCount = idem.ScopeCount
	// Histogram counts durations. See [idem.Histogram].
	Histogram = idem.Histogram
	// Event is a transition, replay or refusal, as an observer sees it. See [idem.Event].
	Event = idem.Event
	// EventKind says what an Event reports. See [idem.EventKind].
	EventKind = idem.EventKind
	// Rules applies claims and updates to records, for stores. See [idem.Rules].
	Rules = idem.Rules
	// Stored is a Record as a store keeps it. See [idem.Stored].
	Stored = idem.Stored
	// Fence tells one attempt from every other. See [idem.Fence].
	Fence = idem.Fence
	// Meter keeps a store's counters and calls its observer. See [driver.Meter].
	Meter = driver.Meter
)

// The states of a record, and the kinds of update and of event. See [idem.State],
// [idem.UpdateKind] and [idem.EventKind].
const (
	StateFree          = idem.StateFree
	StateInFlight      = idem.StateInFlight
	StateIndeterminate = idem.StateIndeterminate
	StateQuarantined   = idem.StateQuarantined
	StateCompleted     = idem.StateCompleted
	StateFailed        = idem.StateFailed

	Renew    = idem.Renew
	Complete = idem.Complete
	Fail     = idem.Fail
	Release  = idem.Release
	Abandon  = idem.Abandon
	Void     = idem.Void

	EventClaimed  = idem.EventClaimed
	EventReplayed = idem.EventReplayed
	EventUpdated  = idem.EventUpdated
	EventErased   = idem.EventErased
	EventRefused  = idem.EventRefused
)

// The limits on fields, and the defaults. See [idem.MaxScopeBytes] and [idem.DefaultRetention].
const (
	MaxScopeBytes      = idem.MaxScopeBytes
	MaxKeyBytes        = idem.MaxKeyBytes
	MaxOperationBytes  = idem.MaxOperationBytes
	MaxReferenceBytes  = idem.MaxReferenceBytes
	MaxRequestIDBytes  = idem.MaxRequestIDBytes
	MaxRequestIDs      = idem.MaxRequestIDs
	MaxCheckpointBytes = idem.MaxCheckpointBytes
	MaxStepNameBytes   = idem.MaxStepNameBytes
	MaxStepLogBytes    = idem.MaxStepLogBytes
	MaxResultTypeBytes = idem.MaxResultTypeBytes
	MaxReasonBytes     = idem.MaxReasonBytes

	DefaultRetention      = idem.DefaultRetention
	DefaultLease          = idem.DefaultLease
	DefaultQuietPeriod    = idem.DefaultQuietPeriod
	DefaultMaxResultBytes = idem.DefaultMaxResultBytes
	DefaultMaxWaiters     = idem.DefaultMaxWaiters
)

// JSONType is the Result.Type that DoValue stores. See [idem.JSONType].
const JSONType = idem.JSONType

// QuarantineScope is the scope of quarantined records whose own was lost. See [idem.QuarantineScope].
const QuarantineScope = idem.QuarantineScope

// KeyOnly is the fingerprint of a request for which the key alone decides. See [idem.KeyOnly].
var KeyOnly = idem.KeyOnly

// The errors, to match with errors.Is. See [idem.ErrInFlight] and those that follow it.
var (
	ErrInFlight      = idem.ErrInFlight      // Another attempt owns the key.
	ErrCompleted     = idem.ErrCompleted     // The effect happened.
	ErrFailed        = idem.ErrFailed        // The operation was refused for good.
	ErrIndeterminate = idem.ErrIndeterminate // Nobody knows whether the effect happened.
	ErrTooSoon       = idem.ErrTooSoon       // The record's quiet period is not over.
	ErrConflict      = idem.ErrConflict      // The key belongs to another request.
	ErrNotFound      = idem.ErrNotFound      // The key has no record.
	ErrStale         = idem.ErrStale         // The attempt no longer owns the record.
	ErrSettled       = idem.ErrSettled       // The attempt has settled the record already.
	ErrNoResult      = idem.ErrNoResult      // The record is settled, with nothing to replay.
	ErrNotStored     = idem.ErrNotStored     // The function ran, but its outcome was not stored.
	ErrInvalid       = idem.ErrInvalid       // An argument is missing or makes no sense.
	ErrTooLarge      = idem.ErrTooLarge      // A field is over its limit.
	ErrUnavailable   = idem.ErrUnavailable   // The store cannot read or write.
	ErrFull          = idem.ErrFull          // The store has no room for a new key.
	ErrDamaged       = idem.ErrDamaged       // Stored data is damaged or missing.
	ErrQuarantined   = idem.ErrQuarantined   // Damage has made a key's record unreadable.
	ErrClosed        = idem.ErrClosed        // The store is closed or shutting down.
	ErrInUse         = idem.ErrInUse         // The directory is open already.
	ErrNotStore      = idem.ErrNotStore      // There is no store where one must exist.
	ErrNewerFormat   = idem.ErrNewerFormat   // A later release wrote the data.
	ErrPartialCopy   = idem.ErrPartialCopy   // A copy to the store has had no final pass.
	ErrEncryptionKey = idem.ErrEncryptionKey // The encryption key is wrong or missing.
)

// Do runs fn at most once for req's key, and gives retries the first result. See [idem.Do].
func Do(ctx context.Context, s Store, req Request, fn func(context.Context, *Attempt) (Result, error)) (res Result, replayed bool, err error) {
	return idem.Do(ctx, s, req, fn)
}

// DoValue is Do for a Go value, which is stored as JSON. See [idem.DoValue].
func DoValue[T any](ctx context.Context, s Store, req Request, fn func(context.Context, *Attempt) (T, error)) (value T, replayed bool, err error) {
	return idem.DoValue(ctx, s, req, fn)
}

// Step runs one effect of an operation that has several, at most once. See [idem.Step].
func Step[T any](ctx context.Context, a *Attempt, name string, fn func(context.Context) (T, error), opts ...StepOption) (T, error) {
	return idem.Step(ctx, a, name, fn, opts...)
}

// SafeToRepeat lets a step whose outcome is unknown run again. See [idem.SafeToRepeat].
func SafeToRepeat() StepOption { return idem.SafeToRepeat() }

// Concurrent is for steps that come in no fixed order. See [idem.Concurrent].
func Concurrent() StepOption { return idem.Concurrent() }

// AttemptFrom returns the attempt of a handler's request, or nil. See [idem.AttemptFrom].
func AttemptFrom(ctx context.Context) *Attempt { return idem.AttemptFrom(ctx) }

// WithoutKey returns ctx with an attempt that stores nothing. See [idem.WithoutKey].
func WithoutKey(ctx context.Context) context.Context { return idem.WithoutKey(ctx) }

// Run is the second half of Do, for a claim that has been acquired. See [idem.Run].
func Run(ctx context.Context, s Store, claim Claim, fn func(context.Context, *Attempt) (Result, error)) (Result, error) {
	return idem.Run(ctx, s, claim, fn)
}

// Reconcile investigates and settles the indeterminate records. See [idem.Reconcile].
func Reconcile(ctx context.Context, s Finder, want func(Record) bool, investigate Investigator, opts ...ReconcileOption) (Reconciliation, error) {
	return idem.Reconcile(ctx, s, want, investigate, opts...)
}

// Resolve investigates and settles one indeterminate record. See [idem.Resolve].
func Resolve(ctx context.Context, s Store, rec Record, investigate Investigator, opts ...ReconcileOption) (State, error) {
	return idem.Resolve(ctx, s, rec, investigate, opts...)
}

// QuietPeriod sets how long an outcome must be unknown before its key is freed. See [idem.QuietPeriod].
func QuietPeriod(d time.Duration) ReconcileOption { return idem.QuietPeriod(d) }

// OnlyWhenQuiet keeps Resolve from investigating within the quiet period. See [idem.OnlyWhenQuiet].
func OnlyWhenQuiet() ReconcileOption { return idem.OnlyWhenQuiet() }

// Concurrency has Reconcile investigate up to n records at once. See [idem.Concurrency].
func Concurrency(n int) ReconcileOption { return idem.Concurrency(n) }

// Copy gives dst every live record of src, and compares both. See [idem.Copy].
func Copy(ctx context.Context, dst Portable, src Exporter, opts CopyOptions) (CopyReport, error) {
	return idem.Copy(ctx, dst, src, opts)
}

// FingerprintOf returns the SHA-256 of payload. See [idem.FingerprintOf].
func FingerprintOf(payload []byte) Fingerprint { return idem.FingerprintOf(payload) }

// CheckIdentity returns an error unless scope and key can name a record. See [idem.CheckIdentity].
func CheckIdentity(scope, key string) error { return idem.CheckIdentity(scope, key) }

// NewFence returns a fresh Fence. See [idem.NewFence].
func NewFence() Fence { return idem.NewFence() }

// NewMeter returns a Meter for an observer, which may be nil. See [driver.NewMeter].
func NewMeter(observer func(Event)) *Meter { return driver.NewMeter(observer) }

// AwaitBatch does the waiting of a store's ClaimBatch. See [driver.AwaitBatch].
func AwaitBatch(reqs []Request, answers []ClaimAnswer, start time.Time, claim func(Request) ClaimAnswer) {
	driver.AwaitBatch(reqs, answers, start, claim)
}
