// Package ranking finds the scopes with the largest counts, in fixed memory.
package ranking

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/idemkv/idemkv/idem"
)

// kept is how many scopes survive an eviction. No count is off by more than total/kept.
const kept = 128

// A Table counts by scope. The zero value is empty. It is not safe for concurrent use.
//
// It is the Space-Saving algorithm, with evictions in batches. Once the table holds 2*kept
// scopes, it evicts the smaller half, and remembers only the most that any of them can have
// had. A scope that enters later may be one of those, so that figure becomes its error.
type Table struct {
	entries map[string]*entry
	total   uint64
	evicted uint64 // the most that a scope without an entry can have had
}

type entry struct {
	counted uint64 // since the scope entered the table
	missed  uint64 // the most that it can have had before
}

func (e *entry) atMost() uint64 { return e.counted + e.missed }

// Add counts n for scope.
func (t *Table) Add(scope string, n uint64) {
	e := t.entries[scope]
	if e == nil {
		if t.entries == nil {
			t.entries = make(map[string]*entry)
		} else if len(t.entries) == 2*kept {
			t.evict()
		}
		e = &entry{missed: t.evicted}
		t.entries[strings.Clone(scope)] = e // scope may be a part of a much larger string
	}
	e.counted += n
	t.total += n
}

func (t *Table) evict() {
	counts := make([]uint64, 0, 2*kept)
	for _, e := range t.entries {
		counts = append(counts, e.atMost())
	}
	slices.Sort(counts)
	t.evicted = counts[kept-1]
	maps.DeleteFunc(t.entries, func(_ string, e *entry) bool { return e.atMost() <= t.evicted })
}

func (t *Table) bounds(scope string) (atLeast, atMost uint64) {
	if e := t.entries[scope]; e != nil {
		return e.counted, e.atMost()
	}
	return 0, t.evicted
}

// Rank ranks the sum of some tables.
func Rank(tables ...*Table) (r idem.Ranking) {
	sums := make(map[string]idem.ScopeCount)
	for _, t := range tables {
		r.Total += t.total
		r.OthersAtMost += t.evicted
		for scope := range t.entries {
			sum := idem.ScopeCount{Scope: scope}
			for _, part := range tables {
				atLeast, atMost := part.bounds(scope)
				sum.AtLeast += atLeast
				sum.AtMost += atMost
			}
			sums[scope] = sum
		}
	}
	// By AtMost, a scope that was seen once, just now, would rank above a steady one.
	sorted := slices.SortedFunc(maps.Values(sums), func(a, b idem.ScopeCount) int {
		return cmp.Or(cmp.Compare(b.AtLeast, a.AtLeast), strings.Compare(a.Scope, b.Scope))
	})
	for _, unlisted := range sorted[copy(r.Top[:], sorted):] {
		r.OthersAtMost = max(r.OthersAtMost, unlisted.AtMost)
	}
	return r
}

// Size returns what a record counts for in a ranking of stored bytes. See idem.TopScopes.
func Size(rec *idem.Record) uint64 {
	return uint64(len(rec.Scope) + len(rec.Key) + len(rec.Result.Body) + len(rec.Checkpoint) + len(rec.Steps))
}
