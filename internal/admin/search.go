package admin

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/idemkv/idemkv"
)

// Find implements Service.
func (l Local) Find(ctx context.Context, q Query, each func(Record) error) (Summary, error) {
	query := idemkv.Query{
		Scope: string(q.Scope), Reference: string(q.Reference), RequestID: string(q.RequestID),
		State: idemkv.State(q.State), Since: q.Since, Until: q.Until,
	}
	if q.Key != "" {
		return l.list(ctx, l.findKey(ctx, string(q.Key), query), q, each)
	}
	if q.Limit > 0 {
		query.Limit = max(q.Limit, q.Limit+1) // one more tells whether there are more
	}
	return l.list(ctx, l.Store.Find(ctx, query), q, each)
}

// A keyIndex is a store that can look a key up without its scope.
type keyIndex interface {
	ScopesOf(ctx context.Context, key string) ([]string, error)
}

// findKey yields at least those matches of q that have the key. It gets them one
// by one if it can tell their scopes, and otherwise leaves the search to the store.
func (l Local) findKey(ctx context.Context, key string, q idemkv.Query) iter.Seq2[idemkv.Record, error] {
	index, isIndexed := l.Store.(keyIndex)
	if q.Scope == "" && !isIndexed {
		return l.Store.Find(ctx, q)
	}
	return func(yield func(idemkv.Record, error) bool) {
		scopes, err := []string{q.Scope}, q.Check()
		if err == nil && q.Scope == "" {
			scopes, err = index.ScopesOf(ctx, key)
		}
		if err != nil {
			yield(idemkv.Record{}, err)
			return
		}
		for _, scope := range scopes {
			if idemkv.CheckIdentity(scope, key) != nil {
				continue // no record has such a name
			}
			rec, err := l.Store.Get(ctx, scope, key)
			// Get has applied the store's clock, and the zero time changes nothing more.
			_, matches := q.Select(&idemkv.Stored{Record: rec}, time.Time{})
			if (matches || err != nil && !errors.Is(err, idemkv.ErrNotFound)) && !yield(rec, err) {
				return
			}
		}
	}
}

// Unresolved implements Service.
func (l Local) Unresolved(ctx context.Context, q Backlog, each func(Record) error) (Summary, error) {
	return l.list(ctx, l.Store.Indeterminate(ctx), Query{Backlog: q}, each)
}

// list applies the parts of q that a store may not have applied.
func (l Local) list(ctx context.Context, records iter.Seq2[idemkv.Record, error], q Query, each func(Record) error) (summary Summary, err error) {
	if q.Limit < 0 {
		return summary, invalid("limit is negative")
	}
	for rec, err := range records {
		if err != nil {
			return summary, err
		}
		if q.Scope != "" && string(q.Scope) != rec.Scope || q.Key != "" && string(q.Key) != rec.Key {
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
