package storetest

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv"
)

const quiet = idemkv.DefaultQuietPeriod

func finding(kind idemkv.UpdateKind) idemkv.Investigator {
	return func(_ context.Context, rec idemkv.Record) (idemkv.Update, error) { return updateOf(kind, rec.Key), nil }
}

// pass reconciles all records, and ignores the errors of investigations.
func (f *fixture) pass(investigate idemkv.Investigator, options ...idemkv.ReconcileOption) idemkv.Reconciliation {
	report, err := idemkv.Reconcile(f.ctx, as[idemkv.Finder](f), nil, investigate, options...)
	if !errors.Is(err, errEffect) {
		f.NoError(err)
	}
	return report
}

// undecided are the ways in which an investigation can end without a finding.
var undecided = []idemkv.Investigator{
	finding(idemkv.Abandon),
	func(context.Context, idemkv.Record) (idemkv.Update, error) { return idemkv.Update{}, nil },
	func(context.Context, idemkv.Record) (idemkv.Update, error) {
		return idemkv.Update{Kind: idemkv.Void}, errEffect
	},
}

var reconcileTests = []test{
	{"Reconcile waits for the quiet period", func(f *fixture) {
		f.acquire("lapsed")
		f.advance(lease)
		f.put("abandoned", idemkv.Abandon)
		f.advance(quiet - tick)
		f.beforeAndAfterReopen(func() { f.Equal(idemkv.Reconciliation{Skipped: 2}, f.pass(finding(idemkv.Void))) })
		f.advance(tick)
		f.Equal(idemkv.Reconciliation{Skipped: 2}, f.pass(finding(idemkv.Void), idemkv.QuietPeriod(quiet+tick)))
		f.Equal(idemkv.Reconciliation{Voided: 2}, f.pass(finding(idemkv.Void)))
	}},

	{"Resolve takes any finding but Void within the quiet period", func(f *fixture) {
		for key, kind := range map[string]idemkv.UpdateKind{"complete": idemkv.Complete, "fail": idemkv.Fail} {
			f.put(key, idemkv.Abandon)
			state, err := idemkv.Resolve(f.ctx, f.store, f.get(key), finding(kind))
			f.NoError(err)
			f.Equal(stateAfter[kind], state)
		}
		f.put("void", idemkv.Abandon)
		seen := f.get("void")
		_, err := idemkv.Resolve(f.ctx, f.store, seen, finding(idemkv.Complete), idemkv.OnlyWhenQuiet())
		f.ErrorIs(err, idemkv.ErrTooSoon)
		f.advance(quiet - tick)
		_, err = idemkv.Resolve(f.ctx, f.store, seen, func(context.Context, idemkv.Record) (idemkv.Update, error) {
			f.advance(tick) // the provider was asked before this
			return idemkv.Update{Kind: idemkv.Void}, nil
		})
		f.ErrorIs(err, idemkv.ErrTooSoon)
		state, err := idemkv.Resolve(f.ctx, f.store, seen, finding(idemkv.Void))
		f.NoError(err)
		f.Equal(idemkv.StateFree, state)
	}},

	{"a pass that decides nothing changes nothing", func(f *fixture) {
		late := f.acquire("lapsed")
		f.put("abandoned", idemkv.Abandon)
		f.advance(lease + quiet)
		listed := []idemkv.Record{f.get("abandoned"), f.get("lapsed")}
		for _, investigate := range undecided {
			f.advance(time.Minute)
			f.Equal(idemkv.Reconciliation{Left: 2}, f.pass(investigate))
			f.beforeAndAfterReopen(func() {
				f.same(listed[0], f.get("abandoned"))
				f.same(listed[1], f.get("lapsed"))
			})
		}
		_, err := idemkv.Resolve(f.ctx, f.store, listed[0], finding(idemkv.Void))
		f.NoError(err, "an operator's list is still good")
		f.report(late, idemkv.Complete)
	}},

	{"passes that decide nothing postpone no expiry", func(f *fixture) {
		f.reopenWith(Config{IndeterminateRetention: 3 * time.Hour})
		f.put("k", idemkv.Abandon)
		for _, investigate := range undecided {
			f.advance(time.Hour - tick)
			f.Equal(idemkv.Reconciliation{Left: 1}, f.pass(investigate))
			f.advance(tick)
		}
		f.beforeAndAfterReopen(func() { f.inState(idemkv.StateFree, "k") })
	}},

	{"an investigation that may have acted, or has found an effect, is a new attempt", func(f *fixture) {
		f.reopenWith(Config{MaxResultBytes: 4})
		for key, investigate := range map[string]idemkv.Investigator{
			"checkpoint": func(context.Context, idemkv.Record) (idemkv.Update, error) {
				return idemkv.Update{Checkpoint: []byte("sent again")}, errEffect
			},
			"panic":     func(context.Context, idemkv.Record) (idemkv.Update, error) { panic("boom") },
			"too large": finding(idemkv.Complete),
		} {
			f.put(key, idemkv.Abandon)
			f.advance(quiet)
			seen := f.get(key)
			func() {
				defer func() { _ = recover() }()
				_, _ = idemkv.Resolve(f.ctx, f.store, seen, investigate)
			}()
			_, err := idemkv.Resolve(f.ctx, f.store, seen, finding(idemkv.Void))
			f.ErrorIs(err, idemkv.ErrStale, key)
			_, err = idemkv.Resolve(f.ctx, f.store, f.get(key), finding(idemkv.Void))
			f.ErrorIs(err, idemkv.ErrTooSoon, key)
		}
		f.Equal("sent again", string(f.get("checkpoint").Checkpoint))
	}},

	{"Resolve waits for an investigation under way", func(f *fixture) {
		operable := as[idemkv.Operable](f)
		f.put("k", idemkv.Abandon)
		f.advance(quiet)
		seen, resolved := f.get("k"), make(chan error, 1)
		f.pass(func(context.Context, idemkv.Record) (idemkv.Update, error) {
			go func() {
				_, err := idemkv.Resolve(f.ctx, f.store, seen, finding(idemkv.Complete))
				resolved <- err
			}()
			f.eventually("the operator waits", func() bool {
				stats, err := operable.Stats(f.ctx)
				return err == nil && stats.Waiters == 1
			})
			return idemkv.Update{}, nil
		})
		f.NoError(<-resolved)
	}},

	{"short passes drain a backlog past the records that time out", func(f *fixture) {
		const records, stuck = 40, 4
		for _, key := range numbered("k", records) {
			f.put(key, idemkv.Abandon)
		}
		f.advance(quiet)
		// Whichever records the store lists first are those that use up a whole pass.
		hangs := map[string]bool{}
		for rec, err := range as[idemkv.Finder](f).Indeterminate(f.ctx) {
			f.NoError(err)
			hangs[rec.Key] = len(hangs) < stuck
		}
		// A pass gets to the last record with a chance of one in five.
		for passes, left := 0, records; left > stuck; passes++ {
			f.Less(passes, 200)
			ctx, timeOut := context.WithCancel(f.ctx)
			report, _ := idemkv.Reconcile(ctx, as[idemkv.Finder](f), nil, func(ctx context.Context, rec idemkv.Record) (idemkv.Update, error) {
				if hangs[rec.Key] {
					timeOut()
				}
				return idemkv.Update{Kind: idemkv.Void}, ctx.Err()
			})
			timeOut()
			left -= report.Voided
		}
	}},

	{"Concurrency investigates several records at once", func(f *fixture) {
		const n = 8
		for _, key := range numbered("k", n) {
			f.put(key, idemkv.Abandon)
		}
		f.advance(quiet)
		var arrived atomic.Int64
		all := make(chan struct{})
		f.Equal(idemkv.Reconciliation{Voided: n}, f.pass(func(ctx context.Context, _ idemkv.Record) (idemkv.Update, error) {
			if arrived.Add(1) == n {
				close(all)
			}
			select {
			case <-all:
			case <-ctx.Done():
			}
			return idemkv.Update{Kind: idemkv.Void}, ctx.Err()
		}, idemkv.Concurrency(n)))
	}},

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
		f.advance(lease + quiet)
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
		f.advance(quiet)
		var investigations atomic.Int64
		errs := make([]error, 4)
		together(len(errs), func(i int) {
			_, errs[i] = idemkv.Reconcile(f.ctx, finder, nil, func(context.Context, idemkv.Record) (idemkv.Update, error) {
				investigations.Add(1)
				return idemkv.Update{Kind: idemkv.Void}, nil
			}, idemkv.Concurrency(i+1))
		})
		f.Equal(make([]error, len(errs)), errs)
		f.EqualValues(len(keys), investigations.Load())
		f.yields(finder.Find(f.ctx, idemkv.Query{}))
	}},
}
