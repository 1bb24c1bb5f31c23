package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/idemkv/idemkv/idem"
)

// Local is the Service of a store in this process.
type Local struct {
	Store idem.Operable
	// Rules are the store's limits, after Rules.Resolve.
	Rules idem.Rules
	// Actor is the operator's name. The observer gets it before each reason.
	Actor string
	// QuietPeriod is idemadmin.Options.QuietPeriod.
	QuietPeriod time.Duration
}

// Get implements Service.
func (l Local) Get(ctx context.Context, id Identity) (Record, error) {
	rec, err := l.get(ctx, id)
	if err != nil {
		return Record{}, err
	}
	return recordOf(&rec), nil
}

// get takes a quarantined record for an answer. It is an error only to those who wanted its result.
func (l Local) get(ctx context.Context, id Identity) (idem.Record, error) {
	rec, err := l.Store.Get(ctx, string(id.Scope), string(id.Key))
	if errors.Is(err, idem.ErrQuarantined) && rec.State == idem.StateQuarantined {
		return rec, nil
	}
	return rec, l.withHorizon(ctx, err)
}

// withHorizon adds to "not found" how far back the store sees, so that nobody reads it as "never happened".
func (l Local) withHorizon(ctx context.Context, err error) error {
	if !errors.Is(err, idem.ErrNotFound) {
		return err
	}
	horizon, horizonErr := l.horizon(ctx)
	if horizonErr != nil {
		return horizonErr
	}
	problem := ProblemOf(err)
	problem.Horizon = &horizon
	return problem
}

func (l Local) horizon(ctx context.Context) (idem.Horizon, error) {
	horizon, err := l.Store.Horizon(ctx)
	horizon.Since = horizon.Since.UTC()
	return horizon, err
}

// Resolve implements Service.
func (l Local) Resolve(ctx context.Context, r Resolution) (Resolved, error) {
	u, err := l.updateFor(&r)
	if err != nil {
		return Resolved{}, err
	}
	rec, err := l.get(ctx, r.Identity)
	if err != nil {
		return Resolved{}, err
	}
	return l.settle(ctx, l.Store, &r, u, rec)
}

// updateFor returns r's update, with the actor and the reason.
func (l Local) updateFor(r *Resolution) (idem.Update, error) {
	u, err := r.update()
	if err != nil {
		return u, err
	}
	u.Actor, u.Reason, err = l.attribute(r.Reason)
	return u, err
}

// settle stores r's update u in store, from which rec was read. It checks all that it can
// before the take-over, which fences out the last owner and renames the attempt.
func (l Local) settle(ctx context.Context, store idem.Store, r *Resolution, u idem.Update, rec idem.Record) (Resolved, error) {
	asStored := idem.Update{Kind: u.Kind, Result: u.Result, NoResult: u.NoResult}
	if err := l.Rules.CheckUpdate((&idem.Stored{Record: rec}).Token(), &asStored); err != nil {
		return Resolved{}, err
	}
	// If the next attempt is in flight, it may be a reconciler's. One that decides nothing
	// puts the named attempt back, so go on: the take-over waits for it to end.
	isNamed := (rec.State == idem.StateIndeterminate || rec.State == idem.StateQuarantined) && r.attempt() == rec.AttemptID()
	mayComeBack := rec.State == idem.StateInFlight && strings.HasPrefix(r.attempt(), strconv.Itoa(rec.Attempt-1)+"-")
	if !isNamed && !mayComeBack {
		return Resolved{}, stale(rec.State)
	}
	if err := checkQuarantined(&rec, u.Kind, r.AllowRerun); err != nil {
		return Resolved{}, err
	}
	if err := r.checkStep(&u, &rec); err != nil {
		return Resolved{}, err
	}
	if u.Step = string(r.Step); r.Result != nil && !r.Result.AsGiven && u.Step == "" {
		if err := checkFit(u.Result.Type, &rec); err != nil {
			return Resolved{}, err
		}
	}
	finding := func(context.Context, idem.Record) (idem.Update, error) { return u, nil }
	state, err := idem.Resolve(ctx, namedAttempt{store, r.attempt()}, rec, finding,
		idem.QuietPeriod(cmp.Or(l.QuietPeriod, idem.DefaultQuietPeriod)))
	switch {
	case errors.Is(err, idem.ErrTooSoon):
		err = fmt.Errorf("%w. Nothing was changed. After that, ask the provider again, and void only if it still has no trace of the request", err)
	case errors.Is(err, idem.ErrInFlight), errors.Is(err, idem.ErrStale) && !errors.Is(err, idem.ErrNotStored):
		err = stale(state)
	}
	return Resolved{state}, err
}

// stale refuses a resolution whose record has moved on. It does not name the latest
// attempt, because an operator might then resolve that one without investigating it.
func stale(state idem.State) error {
	if state.Settled() { // ErrStale's own text would suggest that the attempt was mistyped
		problem := ProblemOf(idem.ErrStale)
		problem.Detail = fmt.Sprintf("idemkv: the record is already %s, which is final; nothing was changed", state)
		return problem
	}
	return fmt.Errorf("%w: the record is %s, and only its latest attempt can be resolved, while that is indeterminate or quarantined; "+
		"check that you copied the whole attempt, or else investigate again", idem.ErrStale, state)
}

// A namedAttempt is a store whose take-overs succeed only for the attempt that the
// operator investigated. The store checks that atomically.
type namedAttempt struct {
	idem.Store
	id string
}

func (n namedAttempt) Claim(ctx context.Context, req idem.Request) (idem.Claim, error) {
	req.IfAttempt = n.id
	return n.Store.Claim(ctx, req)
}

// Erase implements Service.
func (l Local) Erase(ctx context.Context, e Erasure) (Record, error) {
	actor, reason, err := l.attribute(e.Reason)
	if err != nil {
		return Record{}, err
	}
	rec, err := l.Store.Erase(ctx, string(e.Scope), string(e.Key), actor+actorSeparator+reason)
	if errors.Is(err, idem.ErrInFlight) || errors.Is(err, idem.ErrIndeterminate) || errors.Is(err, idem.ErrQuarantined) {
		return Record{}, fmt.Errorf("%w; only a completed or failed record can be erased", err)
	} else if err != nil {
		return Record{}, l.withHorizon(ctx, err)
	}
	return recordOf(&rec), nil
}

// actorSeparator stands between the actor and the reason in the observer's events.
const actorSeparator = ": "

// attribute returns the actor and the reason as they are stored and logged. Together they must fit one event.
func (l Local) attribute(given string) (actor, reason string, err error) {
	actor = Printable(l.Actor)
	reason, err = cleanReason(given, idem.MaxReasonBytes-len(actor)-len(actorSeparator))
	return actor, reason, err
}

// cleanReason makes a reason one line, so that it cannot forge a log entry.
func cleanReason(reason string, limit int) (string, error) {
	reason = strings.Join(strings.Fields(reason), " ")
	switch {
	case reason == "":
		return "", invalid("a reason is required")
	case !utf8.ValidString(reason) || strings.ContainsFunc(reason, unicode.IsControl):
		return "", invalid("the reason has control characters, or is not UTF-8")
	case len(reason) > limit:
		return "", fmt.Errorf("%w: the reason has %d bytes, and the limit is %d", idem.ErrTooLarge, len(reason), limit)
	}
	return reason, nil
}

// Backup implements Service.
func (l Local) Backup(ctx context.Context, w io.Writer) error {
	store, ok := l.Store.(interface {
		Backup(context.Context, io.Writer) (time.Time, error)
	})
	if !ok {
		return fmt.Errorf("idemkv: %w: this store has no backup of its own; use its database's", errors.ErrUnsupported)
	}
	_, err := store.Backup(ctx, w)
	return err
}

// Compact implements Service.
func (l Local) Compact(ctx context.Context) error {
	store, ok := l.Store.(interface{ Compact(context.Context) error })
	if !ok {
		return fmt.Errorf("idemkv: %w: this store has no compaction of its own; use its database's", errors.ErrUnsupported)
	}
	return store.Compact(ctx)
}

// Find implements Service.
func (l Local) Find(ctx context.Context, q Query, each func(Record) error) (Summary, error) {
	if err := q.check(); err != nil {
		return Summary{}, err
	}
	query := idem.Query{
		Scope: string(q.Scope), Key: string(q.Key), Reference: string(q.Reference), RequestID: string(q.RequestID),
		State: idem.State(q.State), Since: q.Since, Until: q.Until,
		WithResults: q.Key != "" || q.Reference != "" || q.RequestID != "", // for Record.HTTPStatus
	}
	if q.Limit > 0 && q.Operation == "" { // a store cannot filter by operation, so it would stop too early
		query.Limit = max(q.Limit, q.Limit+1) // one more tells whether there are more
	}
	summary, err := l.list(ctx, l.Store.Find(ctx, query), q.Backlog, each)
	summary.FilteredOut = 0 // it would miss those that the store left out
	return summary, err
}

// Unresolved implements Service.
func (l Local) Unresolved(ctx context.Context, q Backlog, each func(Record) error) (Summary, error) {
	if err := q.check(); err != nil {
		return Summary{}, err
	}
	// Attempts in flight come first, so that one whose lease ends meanwhile is not missed by both searches.
	var inFlight int
	var leasesUntil time.Time
	for rec, err := range l.Store.Find(ctx, idem.Query{Scope: string(q.Scope), State: idem.StateInFlight}) {
		if err != nil {
			return Summary{}, err
		}
		inFlight++
		if rec.LeaseUntil.After(leasesUntil) {
			leasesUntil = rec.LeaseUntil.UTC()
		}
	}
	records := concat(l.Store.Indeterminate(ctx), l.Store.Find(ctx, idem.Query{State: idem.StateQuarantined}))
	summary, err := l.list(ctx, records, q, each)
	summary.InFlight, summary.LeasesUntil = inFlight, leasesUntil
	return summary, err
}

func concat(searches ...iter.Seq2[idem.Record, error]) iter.Seq2[idem.Record, error] {
	return func(yield func(idem.Record, error) bool) {
		for _, search := range searches {
			for rec, err := range search {
				if !yield(rec, err) {
					return
				}
			}
		}
	}
}

func (q *Backlog) check() error {
	switch {
	case q.Limit < 0:
		return invalid("limit is negative")
	case !q.Until.IsZero() && !q.Until.After(q.Since):
		return invalid("until must be later than since, because it is not included; for one day, until is the next day")
	}
	return nil
}

// list applies the parts of q that a store may not have applied.
func (l Local) list(ctx context.Context, records iter.Seq2[idem.Record, error], q Backlog, each func(Record) error) (summary Summary, err error) {
	period := idem.Query{Since: q.Since, Until: q.Until}
	for rec, err := range records {
		if err != nil {
			return summary, err
		}
		if q.Scope != "" && string(q.Scope) != rec.Scope {
			summary.OtherScopes++
			continue
		}
		if q.Operation != "" && string(q.Operation) != rec.Operation || !period.Matches(&rec) {
			summary.FilteredOut++
			continue
		}
		if summary.More = q.Limit > 0 && summary.Count == q.Limit; summary.More {
			break
		}
		if err := each(recordOf(&rec)); err != nil {
			return summary, err
		}
		summary.Count++
	}
	// Asked last, because records went on expiring during the search.
	summary.Horizon, err = l.horizon(ctx)
	return summary, err
}
