package storetest

import (
	"context"
	"sync/atomic"

	"github.com/idemkv/idemkv"
)

var reconcileTests = []test{
	{"Resolve takes over first and investigates second", func(f *fixture) {
		owner := f.arrange()["lapsed"]
		seen := f.get("lapsed")
		state, err := idemkv.Resolve(f.ctx, f.store, seen, func(_ context.Context, rec idemkv.Record) (idemkv.Update, error) {
			f.stale(owner)
			f.Equal("checkpoint of lapsed", string(rec.Checkpoint))
			return updateOf(idemkv.Complete, "the provider"), nil
		})
		f.NoError(err)
		f.Equal(idemkv.StateCompleted, state)

		_, err = idemkv.Resolve(f.ctx, f.store, seen, func(context.Context, idemkv.Record) (idemkv.Update, error) {
			return idemkv.Update{Kind: idemkv.Void}, nil
		})
		f.ErrorIs(err, idemkv.ErrStale)
		f.sameResult(resultOf("the provider"), f.refused(idemkv.ErrCompleted, "lapsed").Result)
	}},

	{"Reconcile completes, fails, voids, leaves and skips", func(f *fixture) {
		answers := map[string]idemkv.UpdateKind{"complete": idemkv.Complete, "fail": idemkv.Fail, "void": idemkv.Void, "leave": idemkv.Abandon}
		for _, key := range []string{"complete", "fail", "void", "leave", "error", "skip"} {
			f.acquire(key)
		}
		f.advance(lease)
		f.acquire("in-flight")
		f.reopen()
		report, err := idemkv.Reconcile(f.ctx, as[idemkv.Finder](f), func(rec idemkv.Record) bool { return rec.Key != "skip" },
			func(_ context.Context, rec idemkv.Record) (idemkv.Update, error) {
				if kind, ok := answers[rec.Key]; ok {
					return updateOf(kind, rec.Key), nil
				}
				return idemkv.Update{}, errEffect
			})
		f.ErrorIs(err, errEffect)
		f.Equal(idemkv.Reconciliation{Completed: 1, Failed: 1, Voided: 1, Left: 2, Skipped: 1}, report)
		for key, kind := range answers {
			f.inState(stateAfter[kind], key)
		}
		f.yields(as[idemkv.Finder](f).Indeterminate(f.ctx), "leave", "error", "skip")
	}},

	{"several reconcilers investigate each record once", func(f *fixture) {
		finder, keys := as[idemkv.Finder](f), numbered("k", 60)
		for _, key := range keys {
			f.put(key, idemkv.Abandon)
		}
		var investigations atomic.Int64
		errs := make([]error, 4)
		together(len(errs), func(i int) {
			_, errs[i] = idemkv.Reconcile(f.ctx, finder, nil, func(context.Context, idemkv.Record) (idemkv.Update, error) {
				investigations.Add(1)
				return idemkv.Update{Kind: idemkv.Void}, nil
			})
		})
		f.Equal(make([]error, len(errs)), errs)
		f.EqualValues(len(keys), investigations.Load())
		f.yields(finder.Find(f.ctx, idemkv.Query{}))
	}},
}
