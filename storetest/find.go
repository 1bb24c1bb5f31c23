package storetest

import (
	"context"
	"iter"
	"time"

	"github.com/idemkv/idemkv/idem"
)

func (f *fixture) find(q idem.Query) iter.Seq2[idem.Record, error] {
	return as[idem.Finder](f).Find(f.ctx, q)
}

// endsWith checks that an iterator yields one error and nothing else.
func (f *fixture) endsWith(want error, records iter.Seq2[idem.Record, error]) {
	f.t.Helper()
	var errs []error
	for _, err := range records {
		errs = append(errs, err)
	}
	f.Len(errs, 1)
	f.ErrorIs(errs[0], want)
}

var findTests = []test{
	{"by reference, within a scope or across scopes", func(f *fixture) {
		f.arrange()
		f.put("elsewhere", idem.Complete, inScope("merchant-2"), withReference("order"))
		f.put("longer", idem.Complete, withReference("order-2"), withID("order"))
		f.put("released", idem.Release, withReference("order"))
		f.update(f.acquire("moved", withReference("order")), idem.Update{Kind: idem.Complete, Reference: "later"})
		f.beforeAndAfterReopen(func() {
			f.yields(f.find(idem.Query{Reference: "order"}), "in-flight", "completed", "failed", "abandoned", "lapsed", "elsewhere")
			f.yields(f.find(idem.Query{Reference: "order", Scope: "merchant-2"}), "elsewhere")
			f.yields(f.find(idem.Query{Reference: "order", RequestID: "id of failed"}), "failed")
			f.yields(f.find(idem.Query{Reference: "later"}), "moved")
			f.yields(f.find(idem.Query{Reference: "ord"}))
		})
	}},

	{"by key, within a scope or across scopes", func(f *fixture) {
		f.arrange()
		f.put("completed", idem.Fail, inScope("merchant-2"))
		f.beforeAndAfterReopen(func() {
			f.yields(f.find(idem.Query{Key: "completed"}), "completed", "completed")
			f.yields(f.find(idem.Query{Key: "lapsed"}), "lapsed")
			f.yields(f.find(idem.Query{Key: "completed", Scope: "merchant-2"}), "completed")
			f.yields(f.find(idem.Query{Key: "completed", Scope: "merchant-2", State: idem.StateCompleted}))
			f.yields(f.find(idem.Query{Key: "lapsed", Scope: "merchant-2"}))
			f.yields(f.find(idem.Query{Key: "complete"}))
		})
	}},

	{"by the request ID of any attempt", func(f *fixture) {
		f.put("k", idem.Abandon, withID("a"))
		f.put("k", idem.Abandon, withID("b"), takeOver)
		last := f.acquire("k", withID("c"), takeOver)
		f.refused(idem.ErrInFlight, "k", withID("no attempt"))
		check := func() {
			for _, id := range []string{"a", "b", "c"} {
				f.yields(f.find(idem.Query{RequestID: id}), "k")
			}
			f.yields(f.find(idem.Query{RequestID: "no attempt"}))
		}
		check()
		f.report(last, idem.Complete)
		f.beforeAndAfterReopen(check)
	}},

	{"by state, with results only on request", func(f *fixture) {
		f.arrange()
		f.beforeAndAfterReopen(func() {
			f.yields(f.find(idem.Query{State: idem.StateInFlight}), "in-flight")
			f.yields(f.find(idem.Query{State: idem.StateCompleted}), "completed")
			f.yields(f.find(idem.Query{State: idem.StateFailed}), "failed")
			f.yields(f.find(idem.Query{State: idem.StateIndeterminate}), "abandoned", "lapsed")
			f.yields(f.find(idem.Query{State: idem.StateQuarantined}))
			f.yields(as[idem.Finder](f).Indeterminate(f.ctx), "abandoned", "lapsed")
		})
		for _, records := range []iter.Seq2[idem.Record, error]{f.find(idem.Query{WithResults: true}), as[idem.Finder](f).Indeterminate(f.ctx)} {
			for _, rec := range f.collect(records) {
				f.same(f.get(rec.Key), rec)
			}
		}
		bare := f.collect(f.find(idem.Query{}))
		f.Len(bare, len(situations))
		for _, rec := range bare {
			want := f.get(rec.Key)
			want.Result.Body, want.Checkpoint = nil, nil
			f.same(want, rec)
		}
	}},

	{"by the time of the first claim", func(f *fixture) {
		var claims []idem.Claim
		for _, key := range numbered("k", 4) {
			claims = append(claims, f.acquire(key))
			f.advance(tick)
		}
		f.report(claims[0], idem.Complete)
		f.report(claims[2], idem.Complete)
		f.yields(f.find(idem.Query{Since: epoch.Add(tick)}), "k1", "k2", "k3")
		f.yields(f.find(idem.Query{Until: epoch.Add(2 * tick)}), "k0", "k1")
		f.yields(f.find(idem.Query{Since: epoch.Add(time.Nanosecond), Until: epoch.Add(2*tick + time.Nanosecond)}), "k1", "k2")
	}},

	{"an expired record is not found, nor is it taken for its key's next", func(f *fixture) {
		f.put("k", idem.Complete, withReference("old"))
		f.advance(retention - tick)
		f.yields(f.find(idem.Query{Reference: "old"}), "k")
		f.advance(tick)
		f.yields(f.find(idem.Query{}))
		f.put("k", idem.Complete, withReference("new"))
		f.yields(f.find(idem.Query{Reference: "old"}))
		f.yields(f.find(idem.Query{}), "k")
	}},

	{"many records, each once, up to the limit", func(f *fixture) {
		as[idem.Finder](f)
		keys := numbered("k", 1200)
		f.putAll(keys, withReference("bulk"))
		for _, q := range []idem.Query{{}, {Reference: "bulk", WithResults: true}} {
			f.yields(f.find(q), keys...)
			for _, q.Limit = range []int{1, 1100, 1200, 5000} {
				f.Len(f.collect(f.find(q)), min(q.Limit, len(keys)))
			}
			for _, err := range f.find(q) {
				f.NoError(err)
				break // the runtime panics if the iterator goes on
			}
		}
	}},

	{"the loop can change the records, and still sees each once", func(f *fixture) {
		keys, claims := numbered("k", 100), make(map[string]idem.Claim)
		for _, key := range keys {
			claims[key] = f.acquire(key, withReference("order"))
		}
		var seen []string
		for rec, err := range f.find(idem.Query{Reference: "order"}) {
			f.NoError(err)
			if seen = append(seen, rec.Key); len(seen) == 1 {
				for _, claim := range claims {
					f.report(claim, idem.Complete)
				}
			}
		}
		f.ElementsMatch(keys, seen)
	}},

	{"a bad query, a cancellation and Close are errors", func(f *fixture) {
		f.arrange()
		for _, q := range []idem.Query{{Limit: -1}, {State: idem.StateQuarantined + 1}, {Since: epoch, Until: epoch.Add(-tick)}} {
			f.endsWith(idem.ErrInvalid, f.find(q))
		}
		f.endsWith(context.Canceled, as[idem.Finder](f).Find(f.cancelled(), idem.Query{}))
		f.NoError(f.store.Close())
		f.endsWith(idem.ErrClosed, f.find(idem.Query{}))
		f.endsWith(idem.ErrClosed, as[idem.Finder](f).Indeterminate(f.ctx))
	}},
}
