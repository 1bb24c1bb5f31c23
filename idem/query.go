package idem

import (
	"fmt"
	"slices"
	"time"
)

// A Query selects the records that match all of its non-zero fields. With a
// Reference, a RequestID, or both Scope and Key, it is a lookup. Without, it is a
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
	// WithResults includes results and checkpoints.
	WithResults bool
}

// Check returns ErrInvalid for a query that cannot be meant.
func (q *Query) Check() error {
	switch {
	case q.Limit < 0:
		return fmt.Errorf("%w: Limit is negative", ErrInvalid)
	case q.State > StateIndeterminate:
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
		rec.Result.Body, rec.Checkpoint = nil, nil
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

// A Horizon bounds what a store remembers. A key that it does not know was not
// used since Since, unless that was in a gap, or the attempt was released or
// voided, or the request or IndeterminateRetention set a shorter retention.
type Horizon struct {
	Since time.Time `json:"since"`
	Gaps  []Gap     `json:"gaps,omitempty"`
}

// A Gap is the time between a backup and its restore. Keys first used in it are
// forgotten, and would run again.
type Gap struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
}
