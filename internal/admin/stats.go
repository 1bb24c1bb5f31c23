package admin

import (
	"context"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ranking"
)

// Stats is idem.Stats with its scopes in a form that JSON can hold. A ranking
// that is nil was not made, which is not the same as an empty one.
type Stats struct {
	idem.Stats
	// IndeterminateByScope ranks the records that are indeterminate now, in the whole store.
	IndeterminateByScope *Ranking `json:"indeterminateByScope,omitzero"`
	// Recent is Stats.TopScopes.
	Recent *TopScopes `json:"topScopes,omitzero"`
	// BytesByScope is for the result of RankStoredBytes. The admin API leaves it out.
	BytesByScope *Ranking `json:"bytesByScope,omitzero"`
}

// TopScopes is an idem.TopScopes.
type TopScopes struct {
	Since           time.Time `json:"since"`
	Conflicts       *Ranking  `json:"conflicts"`
	Replays         *Ranking  `json:"replays"`
	UnknownOutcomes *Ranking  `json:"unknownOutcomes"`
	StoredBytes     *Ranking  `json:"storedBytes"`
}

// A Ranking is an idem.Ranking.
type Ranking struct {
	Top          []ScopeCount `json:"top"`
	OthersAtMost uint64       `json:"othersAtMost"`
	Total        uint64       `json:"total"`
	Sampled      bool         `json:"sampled,omitzero"`
}

// A ScopeCount is an idem.ScopeCount.
type ScopeCount struct {
	Scope   Name   `json:"scope"`
	AtLeast uint64 `json:"atLeast"`
	AtMost  uint64 `json:"atMost"`
}

func rankingOf(r idem.Ranking) *Ranking {
	converted := &Ranking{OthersAtMost: r.OthersAtMost, Total: r.Total, Sampled: r.Sampled}
	for _, c := range r.Scopes() {
		converted.Top = append(converted.Top, ScopeCount{Name(c.Scope), c.AtLeast, c.AtMost})
	}
	return converted
}

// maxRanked limits the indeterminate records that Stats reads, so that it stays quick during an outage.
const maxRanked = 100_000

// Stats implements Service.
func (l Local) Stats(ctx context.Context) (stats Stats, err error) {
	if stats.Stats, err = l.Store.Stats(ctx); err != nil {
		return stats, err
	}
	if top := &stats.TopScopes; !top.Since.IsZero() {
		stats.Recent = &TopScopes{top.Since, rankingOf(top.Conflicts), rankingOf(top.Replays), rankingOf(top.UnknownOutcomes), rankingOf(top.StoredBytes)}
	}
	stats.IndeterminateByScope, err = l.rankIndeterminate(ctx, uint64(stats.Indeterminate), maxRanked)
	return stats, err
}

// rankIndeterminate reads at most limit of the store's total indeterminate records.
func (l Local) rankIndeterminate(ctx context.Context, total uint64, limit int) (*Ranking, error) {
	var table ranking.Table
	for rec, err := range l.Store.Find(ctx, idem.Query{State: idem.StateIndeterminate, Limit: limit}) {
		if err != nil {
			return nil, err
		}
		table.Add(rec.Scope, 1)
	}
	r := rankingOf(ranking.Rank(&table))
	if r.Total == uint64(limit) && total > r.Total {
		unread := total - r.Total // these can be any scope's
		r.Total, r.OthersAtMost = total, r.OthersAtMost+unread
		for i := range r.Top {
			r.Top[i].AtMost += unread
		}
	}
	return r, nil
}

// RankStoredBytes reads every record, and tells progress how many more it has read.
// Unlike a search, an export takes no memory for those that it has yielded.
func RankStoredBytes(ctx context.Context, store idem.Exporter, progress func(records int)) (*Ranking, error) {
	var table ranking.Table
	for _, span := range []idem.Span{{Open: true}, {}} {
		for page, err := range store.Export(ctx, span) {
			if err != nil {
				return nil, err
			}
			for i := range page.Records {
				table.Add(page.Records[i].Scope, ranking.Size(&page.Records[i].Record))
			}
			progress(len(page.Records))
		}
	}
	return rankingOf(ranking.Rank(&table)), nil
}
