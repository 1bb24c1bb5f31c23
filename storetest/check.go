package storetest

import (
	"iter"
	"slices"
	"time"

	"github.com/idemkv/idemkv/idem"
)

func (f *fixture) inState(want idem.State, key string) {
	f.t.Helper()
	rec, err := f.store.Get(f.ctx, scope, key)
	if want == idem.StateFree {
		f.ErrorIs(err, idem.ErrNotFound, "Get of %q", key)
		return
	}
	f.NoError(err, "Get of %q", key)
	f.Equal(want.String(), rec.State.String(), "state of %q", key)
}

// stale checks that a token can change nothing.
func (f *fixture) stale(claim idem.Claim) {
	f.t.Helper()
	before, beforeErr := f.store.Get(f.ctx, claim.Record.Scope, claim.Record.Key)
	for _, kind := range allKinds {
		rec, err := f.store.Update(f.ctx, claim.Token, updateOf(kind, "a late owner"))
		f.ErrorIs(err, idem.ErrStale, kind)
		f.NotErrorIs(err, idem.ErrSettled, kind)
		f.Empty(rec.Result.Body, "a stale token sees a result")
	}
	after, afterErr := f.store.Get(f.ctx, claim.Record.Scope, claim.Record.Key)
	f.Equal(beforeErr == nil, afterErr == nil)
	f.same(before, after)
}

// same compares records without regard to time zones, or to nil against empty.
func (f *fixture) same(want, got idem.Record, msgAndArgs ...any) {
	f.t.Helper()
	f.Equal(canonical(want), canonical(got), msgAndArgs...)
}

func (f *fixture) sameResult(want, got idem.Result) {
	f.t.Helper()
	f.same(idem.Record{Result: want}, idem.Record{Result: got})
}

func (f *fixture) sameTime(want, got time.Time) {
	f.t.Helper()
	f.Equal(want.UTC(), got.UTC())
}

func canonical(rec idem.Record) idem.Record {
	for _, t := range []*time.Time{&rec.CreatedAt, &rec.UpdatedAt, &rec.LeaseUntil, &rec.ExpiresAt} {
		*t = t.UTC()
	}
	rec.Result.Body, rec.Checkpoint = append([]byte(nil), rec.Result.Body...), append([]byte(nil), rec.Checkpoint...)
	rec.RequestIDs = append([]string(nil), rec.RequestIDs...)
	return rec
}

func (f *fixture) collect(records iter.Seq2[idem.Record, error]) (all []idem.Record) {
	f.t.Helper()
	for rec, err := range records {
		f.NoError(err)
		all = append(all, rec)
	}
	return all
}

func (f *fixture) yields(records iter.Seq2[idem.Record, error], keys ...string) {
	f.t.Helper()
	var got []string
	for _, rec := range f.collect(records) {
		got = append(got, rec.Key)
	}
	f.Equal(slices.Sorted(slices.Values(keys)), slices.Sorted(slices.Values(got)))
}
