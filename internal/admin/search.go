package admin

import (
	"context"
	"iter"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// Find implements Service.
func (l Local) Find(ctx context.Context, q Query, each func(Record) error) (Summary, error) {
	if !q.Until.IsZero() && !q.Until.After(q.Since) {
		return Summary{}, invalid("until must be later than since, because it is not included; for one day, until is the next day")
	}
	query := idem.Query{
		Scope: string(q.Scope), Key: string(q.Key), Reference: string(q.Reference), RequestID: string(q.RequestID),
		State: idem.State(q.State), Since: q.Since, Until: q.Until,
		WithResults: q.Key != "" || q.Reference != "" || q.RequestID != "", // for Record.HTTPStatus
	}
	if q.Limit > 0 {
		query.Limit = max(q.Limit, q.Limit+1) // one more tells whether there are more
	}
	return l.list(ctx, l.Store.Find(ctx, query), q.Backlog, each)
}

// Unresolved implements Service.
func (l Local) Unresolved(ctx context.Context, q Backlog, each func(Record) error) (Summary, error) {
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
	summary, err := l.list(ctx, l.Store.Indeterminate(ctx), q, each)
	summary.InFlight, summary.LeasesUntil = inFlight, leasesUntil
	return summary, err
}

// list applies the parts of q that a store may not have applied.
func (l Local) list(ctx context.Context, records iter.Seq2[idem.Record, error], q Backlog, each func(Record) error) (summary Summary, err error) {
	if q.Limit < 0 {
		return summary, invalid("limit is negative")
	}
	for rec, err := range records {
		if err != nil {
			return summary, err
		}
		if q.Scope != "" && string(q.Scope) != rec.Scope {
			summary.OtherScopes++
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
