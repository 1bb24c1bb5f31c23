package pgstore

import (
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idemkv/idemkv/idem"
)

type action uint8

const (
	insert action = iota // of a first attempt, in flight
	replace
	amend // replace, for the columns that can change within one attempt
	remove
	actions
)

// A write replaces one revision of a key's row with what a rule made of it.
//
// The rule ran before the statement, at an assumed time. To save a round trip
// for the clock, the statement writes deadlines relative to its own time, and
// stamp then moves next to the same. Only expiry could have changed the rule's
// answer in between, so the statement checks that too.
type write struct {
	next   row
	lock   int64 // the key's advisory lock
	action action
	from   int64 // the revision to replace or remove
	// whileLive makes the write miss if the record has expired since it was read.
	whileLive bool
	// restamp takes UpdatedAt from the database, and fresh CreatedAt too.
	restamp, fresh bool
	// backdated is set if the rule gave the record earlier times back. They are written as they are.
	backdated bool
	// clock is Store.clock at the time of sending.
	clock   pgtype.Timestamptz
	applied bool
}

// writeOf returns the write that turns cur into next, with the times that next has.
func (s *Store) writeOf(cur *row, next *idem.Stored) *write {
	w := &write{
		next: row{Stored: *next, revision: rand.Int64()}, lock: s.lockOf(identityOf(&next.Record)),
		action: replace, from: cur.revision, whileLive: cur.Live(cur.seenAt), backdated: next.Attempt < cur.Attempt && next.CreatedAt.Equal(cur.CreatedAt),
	}
	switch {
	case !cur.exists():
		w.action = insert
	case next.State == idem.StateFree:
		w.action = remove
	case next.Fence == cur.Fence:
		w.action = amend
	}
	return w
}

func (w *write) restamps() bool { return w.restamp && (w.fresh || !w.backdated) }

// after returns the time from UpdatedAt to a deadline, rounded up, or NULL without one.
func (w *write) after(deadline time.Time) pgtype.Interval {
	if deadline.IsZero() {
		return pgtype.Interval{}
	}
	return pgtype.Interval{Microseconds: (deadline.Sub(w.next.UpdatedAt) + time.Microsecond - 1).Microseconds(), Valid: true}
}

// stamp gives next the times that a statement which ran at now has written.
func (w *write) stamp(now time.Time) {
	w.applied, w.next.seenAt = true, now
	if !w.restamps() {
		return
	}
	for _, deadline := range []*time.Time{&w.next.LeaseUntil, &w.next.ExpiresAt} {
		if span := w.after(*deadline); span.Valid {
			*deadline = now.Add(time.Duration(span.Microseconds) * time.Microsecond)
		}
	}
	w.next.UpdatedAt = now
	if w.fresh {
		w.next.CreatedAt = now
	}
}
