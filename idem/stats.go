package idem

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"
)

// Stats is a store's state at one moment. Counters count this process's calls
// since it opened the store. Gauges cover the whole store.
type Stats struct {
	// Counters of the answers to claims.
	Claims                uint64 `json:"claims"`    // acquired, take-overs included
	TakeOvers             uint64 `json:"takeOvers"` // acquired from an indeterminate record
	Replays               uint64 `json:"replays"`
	Conflicts             uint64 `json:"conflicts"`
	InFlightRefusals      uint64 `json:"inFlightRefusals"`
	IndeterminateRefusals uint64 `json:"indeterminateRefusals"`

	// Counters of the updates that changed a record.
	Renewals    uint64 `json:"renewals"`
	Completions uint64 `json:"completions"`
	Failures    uint64 `json:"failures"`
	Releases    uint64 `json:"releases"`
	Abandons    uint64 `json:"abandons"`
	Voids       uint64 `json:"voids"`
	// StaleCompletions counts Complete and Fail refused with ErrStale. Each may be
	// an effect that happened after someone else had taken its record over.
	StaleCompletions uint64 `json:"staleCompletions"`

	// Unavailable counts the claims and updates that got ErrUnavailable.
	Unavailable uint64 `json:"unavailable"`
	// Expired counts the expired records that compaction or a sweep has removed.
	Expired uint64 `json:"expired"`
	// Writes counts the entries that syncs have made durable, compaction's copies included.
	Writes uint64 `json:"writes"`
	// Recoveries counts how often an Engine has gone back to work after a failed write.
	Recoveries uint64 `json:"recoveries"`

	// TimeInFlight runs from a record's first claim to its Complete or Fail.
	TimeInFlight Histogram `json:"timeInFlight"`
	// SyncLatency has one observation for each group commit.
	SyncLatency Histogram `json:"syncLatency"`

	// TopScopes names the scopes behind this process's recent calls. It is left out of
	// JSON, whose strings cannot hold every scope. The admin API has a form that can.
	TopScopes TopScopes `json:"-"`

	// Gauges.
	Records       int64 `json:"records"` // expired ones included, until they are removed
	InFlight      int64 `json:"inFlight"`
	Indeterminate int64 `json:"indeterminate"`
	Quarantined   int64 `json:"quarantined"`
	// OldestIndeterminate is the time since the first claim of the oldest such record.
	OldestIndeterminate time.Duration `json:"oldestIndeterminateNanos"`
	Waiters             int64         `json:"waiters"`
	DiskBytes           int64         `json:"diskBytes"`
	// IndexBytes is the size of the store's index. An Engine's is in memory, and includes the open records.
	IndexBytes int64 `json:"indexBytes"`

	// LiveBytes is the size of the current entries in an Engine's log.
	LiveBytes int64 `json:"liveBytes"`
	// RewrittenBytes counts what Pebble's own compactions wrote. It should stay at zero.
	RewrittenBytes int64 `json:"rewrittenBytes"`
}

// TopScopes ranks scopes by this process's calls in the last one to two hours, so that
// a client which has just begun to misbehave stands out however old the process is.
// Do not turn scopes into metric labels: there is no limit to their number.
type TopScopes struct {
	// Since is when the counts begin, by the process's clock. It is zero if the store ranks nothing.
	Since time.Time
	// Conflicts counts the claims that got ErrConflict.
	Conflicts Ranking
	// Replays counts the claims that got ErrCompleted or ErrFailed.
	Replays Ranking
	// UnknownOutcomes counts the updates that left a record indeterminate, except where an
	// investigation decided nothing. A lease that runs out is no call, and is not counted.
	UnknownOutcomes Ranking
	// StoredBytes adds up the scope, key, result body, checkpoint and steps of each record that was
	// completed or failed. Expiry and erasure subtract nothing.
	StoredBytes Ranking
}

// A Ranking lists the scopes with the largest counts. It is made in fixed memory, so each
// count is a range. With at most 256 scopes an hour, the counts are exact. With more, a range is no
// wider than Total/128, and a scope whose count is above that is always tracked.
type Ranking struct {
	// Top has the largest AtLeast first, and ends in zero values if there are too few scopes.
	// It is an array so that Stats can be compared with ==.
	Top [10]ScopeCount
	// OthersAtMost is the most that any one scope outside Top can have.
	OthersAtMost uint64
	// Total is the sum over all scopes.
	Total uint64
	// Sampled is set if more than about a thousand calls came in one second, so that only a sample
	// was counted. Total is then an estimate, and the ranges are wider to allow for
	// that: each bound is wrong less than once in a million.
	Sampled bool
}

// Scopes returns the part of Top that is in use.
func (r Ranking) Scopes() []ScopeCount {
	if unused := slices.Index(r.Top[:], ScopeCount{}); unused >= 0 {
		return r.Top[:unused]
	}
	return r.Top[:]
}

// A ScopeCount is a scope, and the bounds of its true count.
type ScopeCount struct {
	Scope           string
	AtLeast, AtMost uint64
}

// Undecided reports whether u ends an investigation that found nothing out. Its
// record was indeterminate before, so this is no new unknown outcome.
func (u *Update) Undecided() bool { return u.restores != nil }

// ClaimsByAnswer is an iterator over the counters of the answers to claims.
func (s *Stats) ClaimsByAnswer(yield func(Answer, uint64) bool) {
	_ = yield(AnswerAcquired, s.Claims) && yield(AnswerReplayed, s.Replays) && yield(AnswerConflict, s.Conflicts) &&
		yield(AnswerInFlight, s.InFlightRefusals) && yield(AnswerIndeterminate, s.IndeterminateRefusals)
}

// UpdatesByKind is an iterator over the counters of the updates that changed a record.
func (s *Stats) UpdatesByKind(yield func(UpdateKind, uint64) bool) {
	_ = yield(Renew, s.Renewals) && yield(Complete, s.Completions) && yield(Fail, s.Failures) &&
		yield(Release, s.Releases) && yield(Abandon, s.Abandons) && yield(Void, s.Voids)
}

// An Answer is how a call to a store ended, as one of a few values that are fit for a metric's label.
type Answer uint8

// The answers. Most stand for the error of the same name.
const (
	AnswerOK       Answer = iota + 1 // no error, from a call other than a claim
	AnswerAcquired                   // no error, from a claim
	AnswerReplayed                   // ErrCompleted or ErrFailed
	AnswerInFlight
	AnswerConflict
	AnswerIndeterminate
	AnswerUnavailable
	AnswerStale
	AnswerNotFound
	AnswerInvalid // also ErrTooLarge
	AnswerClosed
	AnswerCanceled // context.Canceled
	AnswerTimeout  // context.DeadlineExceeded
	AnswerOther    // an error that the contract does not know; this is the last value
)

// String returns the answer's name in snake case.
func (a Answer) String() string {
	return nameOf(int(a), "", "ok", "acquired", "replayed", "in_flight", "conflict", "indeterminate", "unavailable",
		"stale", "not_found", "invalid", "closed", "canceled", "timeout", "other")
}

// AnswerOfClaim is AnswerOf for the error of a claim.
func AnswerOfClaim(err error) Answer {
	if err == nil {
		return AnswerAcquired
	}
	return AnswerOf(err)
}

// AnswerOf classifies the error of a call to a store.
func AnswerOf(err error) Answer {
	switch {
	case err == nil:
		return AnswerOK
	case errors.Is(err, ErrCompleted), errors.Is(err, ErrFailed):
		return AnswerReplayed
	case errors.Is(err, ErrInFlight):
		return AnswerInFlight
	case errors.Is(err, ErrConflict):
		return AnswerConflict
	case errors.Is(err, ErrIndeterminate):
		return AnswerIndeterminate
	case errors.Is(err, ErrUnavailable): // before those that can be its cause
		return AnswerUnavailable
	case errors.Is(err, ErrStale):
		return AnswerStale
	case errors.Is(err, ErrNotFound):
		return AnswerNotFound
	case errors.Is(err, ErrInvalid), errors.Is(err, ErrTooLarge):
		return AnswerInvalid
	case errors.Is(err, ErrClosed):
		return AnswerClosed
	case errors.Is(err, context.Canceled):
		return AnswerCanceled
	case errors.Is(err, context.DeadlineExceeded):
		return AnswerTimeout
	}
	return AnswerOther
}

// CountOpen adds a record to the gauges of those in flight, indeterminate or quarantined, if it is one.
func (s *Stats) CountOpen(stored *Stored, now time.Time) {
	switch state := stored.StateAt(now); {
	case state == StateInFlight:
		s.InFlight++
	case state == StateIndeterminate && stored.Live(now):
		s.Indeterminate++
		s.OldestIndeterminate = max(s.OldestIndeterminate, now.Sub(stored.CreatedAt))
	case state == StateQuarantined && stored.Live(now):
		s.Quarantined++
	}
}

// A Histogram counts durations in buckets that double in width.
type Histogram struct {
	// Counts[i] is the number of observations above Bound(i-1), up to Bound(i).
	// The last bucket has no upper bound.
	Counts [32]uint64    `json:"counts"`
	Sum    time.Duration `json:"sumNanos"`
}

// Bound returns the upper bound of bucket i: 2 to the power of i microseconds.
func (Histogram) Bound(i int) time.Duration { return time.Microsecond << i }

// Count returns the number of observations.
func (h Histogram) Count() (n uint64) {
	for _, count := range h.Counts {
		n += count
	}
	return n
}

// Quantile returns the upper bound of the bucket that holds quantile q, or zero
// without observations.
func (h Histogram) Quantile(q float64) time.Duration {
	var seen uint64
	rank := q * float64(h.Count())
	for i, count := range h.Counts {
		if seen += count; count > 0 && float64(seen) >= rank {
			return h.Bound(i)
		}
	}
	return 0
}

// EventKind says what an Event reports.
type EventKind uint8

// The kinds of event.
const (
	// EventClaimed is a claim that acquired a key; with Attempt above 1, a take-over.
	EventClaimed EventKind = iota + 1
	// EventReplayed is a claim that got ErrCompleted or ErrFailed.
	EventReplayed
	// EventUpdated is an update that changed a record.
	EventUpdated
	// EventErased is a successful Erase.
	EventErased
	// EventRefused is a claim or an update that got any other error.
	EventRefused
)

// String returns the kind's name in lower case.
func (k EventKind) String() string {
	return nameOf(int(k), "", "claimed", "replayed", "updated", "erased", "refused")
}

// An Event is one transition, replay or refusal, as an observer sees it.
type Event struct {
	Kind EventKind
	// Update is the kind of the update, or zero if the call was not one.
	Update     UpdateKind
	Scope, Key string
	Operation  string
	// RequestID is the call's, or else that of the attempt that an update changed.
	RequestID string
	// OriginalRequestID is the record's first request ID, if the call was a claim that
	// was replayed or refused. No record holds such a claim's own RequestID, so this
	// event is what leads from it to the record.
	OriginalRequestID string
	Reference         string
	// State and Attempt are the record's after the call, if it returned one.
	State   State
	Attempt int
	Reason  string
	// TimeInFlight runs from the record's first claim to this event, by the store's clock, if this is
	// an EventUpdated for Complete or Fail. Stats.TimeInFlight counts the same durations.
	TimeInFlight time.Duration
	// Err is the call's error.
	Err error
}

// LogValue implements slog.LogValuer. It leaves out the key.
func (ev Event) LogValue() slog.Value {
	attrs := []slog.Attr{slog.String("kind", ev.Kind.String()), slog.String("scope", ev.Scope)}
	add := func(name, value string) {
		if value != "" {
			attrs = append(attrs, slog.String(name, value))
		}
	}
	if ev.Update != 0 {
		add("update", ev.Update.String())
	}
	add("operation", ev.Operation)
	add("request_id", ev.RequestID)
	add("original_request_id", ev.OriginalRequestID)
	add("reference", ev.Reference)
	add("reason", ev.Reason)
	if ev.Attempt > 0 {
		attrs = append(attrs, slog.String("state", ev.State.String()), slog.Int("attempt", ev.Attempt))
	}
	if ev.Kind == EventUpdated && ev.Update.leadsTo().Settled() {
		attrs = append(attrs, slog.Duration("time_in_flight", ev.TimeInFlight))
	}
	if ev.Err != nil {
		add("error", ev.Err.Error())
	}
	return slog.GroupValue(attrs...)
}
