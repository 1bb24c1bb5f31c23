package idem

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"slices"
	"time"
)

// This file is for implementers of Store: what Copy needs of one.

// An Exporter is a store that Copy can read.
type Exporter interface {
	// Mark returns the present point in the store's history. With track, the caller means to export
	// the changes after it, so the store prepares to find those without reading the other records.
	Mark(ctx context.Context, track bool) (Mark, error)
	// Export yields live records as they are stored, in wall time, and ends after an error. It can
	// yield a record twice, or one that it need not. It leaves out those that are quarantined.
	Export(ctx context.Context, span Span) iter.Seq2[Page, error]
}

// A Portable store is one that Copy can both read and write.
type Portable interface {
	Exporter
	// Import returns for each record how the store's own stood to it, by Stored.Match. Unless
	// compareOnly is set, it durably writes those that it lacked, each atomically with that look.
	Import(ctx context.Context, records []Stored, compareOnly bool) ([]Match, error)
	// Bookmark returns the last text that SetBookmark got for a source's Mark.Store, or "".
	Bookmark(ctx context.Context, source string) (string, error)
	// SetBookmark durably keeps a short text, which can hold a key of the source. It also moves Horizon.Since to the
	// present, since the store cannot know what the source had forgotten.
	SetBookmark(ctx context.Context, source, text string) error
}

// ErrForeignSpan is the error of an Export whose Span has a point of another store.
var ErrForeignSpan = fmt.Errorf("%w: the span is not of this store", ErrInvalid)

// A Mark is a point in the history of a store.
type Mark struct {
	// Store tells this store from every other, including one that is made anew in its place.
	Store string `json:"store"`
	// Point is for Span, and means something to this store alone. It is never empty.
	Point string `json:"point"`
	// Now is the store's wall time.
	Now time.Time `json:"now"`
	// Shared is set if other processes can write to the store while this one has it open.
	Shared bool `json:"shared,omitzero"`
	// Records and Quarantined are those of Stats.
	Records     int64 `json:"records"`
	Quarantined int64 `json:"quarantined"`
}

// A Span selects what Export yields.
type Span struct {
	// Open selects all records that are in flight or indeterminate, and the other fields do not count.
	Open bool `json:"open,omitzero"`
	// Otherwise it has each settled record whose last write, an erasure included, came after the
	// Mark.Point From. An empty From is the beginning.
	From string `json:"from,omitzero"`
	// To, unless it is empty, leaves out every record that an Export which began right after
	// that Mark.Point might have missed.
	To string `json:"to,omitzero"`
	// Resume continues an Export with the same From after the page that had this Page.Resume.
	Resume string `json:"resume,omitzero"`
}

// A Page is a part of an export. Its records are the receiver's to keep.
type Page struct {
	Records []Stored
	// Resume is for Span.Resume. It is empty if the export cannot be continued from here.
	Resume string
}

// A Match is how a store's record stands to one that is being copied to it.
type Match uint8

// The matches.
const (
	// MatchLacking means that the store has no record of the key, or an earlier state of this one.
	MatchLacking Match = iota + 1
	// MatchSame means that the store has this very record.
	MatchSame
	// MatchNewer means that the store has a later state of it.
	MatchNewer
	// MatchConflict means that neither record leads to the other: the key was used in both stores.
	MatchConflict
	// MatchExpired means that the copied record has expired on its way.
	MatchExpired
)

// timeTolerance covers databases that round times to microseconds.
const timeTolerance = 5 * time.Microsecond

func compareTimes(a, b time.Time) int {
	if a.Sub(b).Abs() <= timeTolerance {
		return 0
	}
	return a.Compare(b)
}

// Match compares s, which comes from another store, with what this store holds for its key at now.
// When it cannot prove that one of them came from the other, it answers MatchConflict.
func (s *Stored) Match(held *Stored, now time.Time) Match {
	switch {
	case !s.Live(now.Add(timeTolerance)):
		return MatchExpired
	case !held.Live(now):
		return MatchLacking
	case held.Quarantined:
		return MatchConflict
	case s.Fence == held.Fence:
		return s.matchAttempt(held)
	case compareTimes(s.CreatedAt, held.CreatedAt) == 0 && s.Operation == held.Operation && s.Fingerprint == held.Fingerprint:
		return s.matchTakeOver(held, now)
	// The clocks differ a little, so a key can be free and used again in one store while it is kept in the other.
	case !held.Live(s.CreatedAt):
		return MatchLacking
	case !s.Live(held.CreatedAt):
		return MatchNewer
	}
	return MatchConflict
}

// matchAttempt compares two states of one attempt, which is open, then settled, and then perhaps erased.
func (s *Stored) matchAttempt(held *Stored) Match {
	var order int
	switch settled := s.State.Settled(); {
	case settled != held.State.Settled() && settled:
		order = 1
	case settled != held.State.Settled():
		order = -1
	case !settled && s.Restored != held.Restored: // the unmarked one would let a retry resume
		return MatchConflict
	case !settled:
		order = compareTimes(s.UpdatedAt, held.UpdatedAt)
	case s.State != held.State:
		return MatchConflict
	case s.isErased() && !held.isErased():
		order = 1
	case held.isErased() && !s.isErased():
		order = -1
	}
	switch {
	case order > 0 && s.hasStepsOf(held):
		return MatchLacking
	case order < 0 && held.hasStepsOf(s):
		return MatchNewer
	case order != 0 || !s.hasContentOf(held):
		return MatchConflict
	case !held.ExpiresAt.IsZero() && (s.ExpiresAt.IsZero() || s.ExpiresAt.Sub(held.ExpiresAt) > maxClockSkew):
		return MatchLacking // the source has been off for long, and keeps the key for longer
	}
	return MatchSame
}

// matchTakeOver compares two attempts that go back to the same first claim.
func (s *Stored) matchTakeOver(held *Stored, now time.Time) Match {
	restored := s.Restored && !s.State.Settled()
	switch {
	case restored && s.hasContentOf(held):
		return MatchSame // each restore of one backup makes up new fences
	case restored && !held.Restored && !held.State.Settled() && s.Attempt == held.Attempt:
		return MatchConflict // the attempt may have gone on after both, of which held would not warn
	case held.Restored && !held.State.Settled() && !s.Restored && !s.State.Settled():
		return MatchConflict // likewise, and s would let a retry resume
	case s.leadsTo(held):
		return MatchNewer
	case held.leadsTo(s) && held.StateAt(now) == StateIndeterminate:
		return MatchLacking
	}
	return MatchConflict
}

// leadsTo reports whether later, which has another fence, is sure to have come from s.
func (s *Stored) leadsTo(later *Stored) bool {
	// Each store numbers its own take-overs, so only request IDs show that both have had the same ones.
	ids := len(s.RequestIDs)
	sharesAttempt := (s.Attempt == 1 || ids == s.Attempt) && slices.Equal(s.RequestIDs, later.RequestIDs[:min(ids, len(later.RequestIDs))])
	if s.State.Settled() || !sharesAttempt || !later.hasProgressOf(s) {
		return false
	}
	if s.Restored { // which has changed the attempt's fence and times, but not its number
		return later.Attempt >= s.Attempt
	}
	return later.Attempt > s.Attempt && compareTimes(s.UpdatedAt, later.UpdatedAt) <= 0
}

// hasProgressOf reports whether s shows all that an earlier attempt has noted. If it does not,
// that attempt may have gone on in one store after it was taken over in the other.
func (s *Stored) hasProgressOf(earlier *Stored) bool {
	if earlier.Reference != "" && earlier.Reference != s.Reference || !s.hasStepsOf(earlier) {
		return false
	}
	after, _ := s.Steps.decode()
	vanished := slices.ContainsFunc(earlier.Steps.Unknown(), func(name string) bool { return after.find(name) == nil })
	return s.isErased() || (len(earlier.Checkpoint) == 0 || bytes.Equal(earlier.Checkpoint, s.Checkpoint)) &&
		(!vanished || s.Resolution != earlier.Resolution) // a finding can void a step
}

// hasStepsOf reports whether s knows how each step of an earlier state has ended.
func (s *Stored) hasStepsOf(earlier *Stored) bool {
	if earlier.Steps == "" || s.isErased() {
		return true
	}
	before, err := earlier.Steps.All()
	after, _ := s.Steps.decode()
	return err == nil && !slices.ContainsFunc(before, func(step StepRecord) bool {
		now := after.find(step.Name)
		return step.State.Settled() && (now == nil || now.State != step.State)
	})
}

// hasContentOf compares all but the fences and the times.
func (s *Stored) hasContentOf(other *Stored) bool {
	return s.State == other.State && s.Attempt == other.Attempt && s.Lease == other.Lease && s.Retention == other.Retention &&
		s.Operation == other.Operation && s.Fingerprint == other.Fingerprint && s.Reference == other.Reference &&
		slices.Equal(s.RequestIDs, other.RequestIDs) && bytes.Equal(s.PackCheckpoint(), other.PackCheckpoint()) &&
		s.NoResult == other.NoResult && s.Result.Type == other.Result.Type && bytes.Equal(s.Result.Body, other.Result.Body)
}

// CheckImport returns ErrInvalid or ErrTooLarge unless Export could have yielded s.
func (s *Stored) CheckImport() error {
	if s.State == StateFree || s.State > StateIndeterminate || s.Quarantined || s.Scope == QuarantineScope {
		return fmt.Errorf("%w: a record that is free or quarantined cannot be imported", ErrInvalid)
	}
	return CheckIdentity(s.Scope, s.Key)
}

// A Pager gathers the records of an export into pages.
type Pager struct {
	records []Stored
	bytes   int
}

// Pages are large enough to fill a database's groups, and small enough to hold a few in memory.
const (
	pageRecords = 1024
	pageBytes   = 4 << 20
)

// Add takes a record, and reports whether the page is full.
func (p *Pager) Add(s *Stored) (full bool) {
	p.records = append(p.records, *s)
	p.bytes += len(s.Result.Body) + len(s.Checkpoint) + len(s.Steps)
	return len(p.records) >= pageRecords || p.bytes >= pageBytes
}

// Take returns the page, and begins the next.
func (p *Pager) Take(resume string) Page {
	page := Page{p.records, resume}
	*p = Pager{records: make([]Stored, 0, len(page.Records))}
	return page
}
