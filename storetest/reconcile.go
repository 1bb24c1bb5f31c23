package storetest

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
)

const quiet = idem.DefaultQuietPeriod

func finding(kind idem.UpdateKind) idem.Investigator {
	return func(_ context.Context, rec idem.Record) (idem.Update, error) { return updateOf(kind, rec.Key), nil }
}

// pass reconciles all records, and ignores the errors of investigations.
func (f *fixture) pass(investigate idem.Investigator, options ...idem.ReconcileOption) idem.Reconciliation {
	report, err := idem.Reconcile(f.ctx, as[idem.Finder](f), nil, investigate, options...)
	if !errors.Is(err, errEffect) {
		f.NoError(err)
	}
	return report
}

// undecided are the ways in which an investigation can end without a finding.
var undecided = []idem.Investigator{
	finding(idem.Abandon),
	func(context.Context, idem.Record) (idem.Update, error) { return idem.Update{}, nil },
	func(context.Context, idem.Record) (idem.Update, error) {
		return idem.Update{Kind: idem.Void}, errEffect
	},
}

var reconcileTests = []test{
	{"Reconcile waits for the quiet period", func(f *fixture) {
		f.acquire("lapsed")
		f.advance(lease)
		f.put("abandoned", idem.Abandon)
		f.advance(quiet - tick)
		f.beforeAndAfterReopen(func() { f.Equal(idem.Reconciliation{Skipped: 2}, f.pass(finding(idem.Void))) })
		f.advance(tick)
		f.Equal(idem.Reconciliation{Skipped: 2}, f.pass(finding(idem.Void), idem.QuietPeriod(quiet+tick)))
		f.Equal(idem.Reconciliation{Voided: 2}, f.pass(finding(idem.Void)))
	}},

	{"Resolve takes any finding but Void within the quiet period", func(f *fixture) {
		for key, kind := range map[string]idem.UpdateKind{"complete": idem.Complete, "fail": idem.Fail} {
			f.put(key, idem.Abandon)
			state, err := idem.Resolve(f.ctx, f.store, f.get(key), finding(kind))
			f.NoError(err)
			f.Equal(stateAfter[kind], state)
		}
		f.put("void", idem.Abandon)
		seen := f.get("void")
		_, err := idem.Resolve(f.ctx, f.store, seen, finding(idem.Complete), idem.OnlyWhenQuiet())
		f.ErrorIs(err, idem.ErrTooSoon)
		f.advance(quiet - tick)
		_, err = idem.Resolve(f.ctx, f.store, seen, func(context.Context, idem.Record) (idem.Update, error) {
			f.advance(tick) // the provider was asked before this
			return idem.Update{Kind: idem.Void}, nil
		})
		f.ErrorIs(err, idem.ErrTooSoon)
		state, err := idem.Resolve(f.ctx, f.store, seen, finding(idem.Void))
		f.NoError(err)
		f.Equal(idem.StateFree, state)
	}},

	{"a pass that decides nothing changes nothing", func(f *fixture) {
		late := f.acquire("lapsed")
		f.put("abandoned", idem.Abandon)
		f.advance(lease + quiet)
		listed := []idem.Record{f.get("abandoned"), f.get("lapsed")}
		for _, investigate := range undecided {
			f.advance(time.Minute)
			f.Equal(idem.Reconciliation{Left: 2}, f.pass(investigate))
			f.beforeAndAfterReopen(func() {
				f.same(listed[0], f.get("abandoned"))
				f.same(listed[1], f.get("lapsed"))
			})
		}
		_, err := idem.Resolve(f.ctx, f.store, listed[0], finding(idem.Void))
		f.NoError(err, "an operator's list is still good")
		f.report(late, idem.Complete)
	}},

	{"passes that decide nothing postpone no expiry", func(f *fixture) {
		f.reopenWith(Config{IndeterminateRetention: 3 * time.Hour})
		f.put("k", idem.Abandon)
		for _, investigate := range undecided {
			f.advance(time.Hour - tick)
			f.Equal(idem.Reconciliation{Left: 1}, f.pass(investigate))
			f.advance(tick)
		}
		f.beforeAndAfterReopen(func() { f.inState(idem.StateFree, "k") })
	}},

	{"an investigation that may have acted, or has found an effect, is a new attempt", func(f *fixture) {
		f.reopenWith(Config{MaxResultBytes: 4})
		for key, investigate := range map[string]idem.Investigator{
			"checkpoint": func(context.Context, idem.Record) (idem.Update, error) {
				return idem.Update{Checkpoint: []byte("sent again")}, errEffect
			},
			"durable checkpoint": func(ctx context.Context, rec idem.Record) (idem.Update, error) {
				return idem.Update{}, idem.RunningAttempt(ctx, rec.Scope, rec.Key).Checkpoint(ctx, []byte("sent"))
			},
			"checkpoint by token": func(ctx context.Context, rec idem.Record) (idem.Update, error) {
				tok := idem.RunningAttempt(ctx, rec.Scope, rec.Key).Token()
				_, err := f.store.Update(ctx, tok, idem.Update{Kind: idem.Renew, Checkpoint: []byte("sent")})
				return idem.Update{}, err
			},
			"panic":     func(context.Context, idem.Record) (idem.Update, error) { panic("boom") },
			"too large": finding(idem.Complete),
		} {
			f.put(key, idem.Abandon)
			f.advance(quiet)
			seen := f.get(key)
			func() {
				defer func() { _ = recover() }()
				_, _ = idem.Resolve(f.ctx, f.store, seen, investigate)
			}()
			_, err := idem.Resolve(f.ctx, f.store, seen, finding(idem.Void))
			f.ErrorIs(err, idem.ErrStale, key)
			_, err = idem.Resolve(f.ctx, f.store, f.get(key), finding(idem.Void))
			f.ErrorIs(err, idem.ErrTooSoon, key)
		}
		f.Equal("sent again", string(f.get("checkpoint").Checkpoint))
	}},

	{"Resolve waits for an investigation under way", func(f *fixture) {
		operable := as[idem.Operable](f)
		f.put("k", idem.Abandon)
		f.advance(quiet)
		seen, resolved := f.get("k"), make(chan error, 1)
		f.pass(func(context.Context, idem.Record) (idem.Update, error) {
			go func() {
				_, err := idem.Resolve(f.ctx, f.store, seen, finding(idem.Complete))
				resolved <- err
			}()
			f.eventually("the operator waits", func() bool {
				stats, err := operable.Stats(f.ctx)
				return err == nil && stats.Waiters == 1
			})
			return idem.Update{}, nil
		})
		f.NoError(<-resolved)
	}},

	{"short passes drain a backlog past the records that time out", func(f *fixture) {
		const records, stuck = 40, 4
		for _, key := range numbered("k", records) {
			f.put(key, idem.Abandon)
		}
		f.advance(quiet)
		// Whichever records the store lists first are those that use up a whole pass.
		hangs := map[string]bool{}
		for rec, err := range as[idem.Finder](f).Indeterminate(f.ctx) {
			f.NoError(err)
			hangs[rec.Key] = len(hangs) < stuck
		}
		// A pass gets to the last record with a chance of one in five.
		for passes, left := 0, records; left > stuck; passes++ {
			f.Less(passes, 200)
			ctx, timeOut := context.WithCancel(f.ctx)
			report, _ := idem.Reconcile(ctx, as[idem.Finder](f), nil, func(ctx context.Context, rec idem.Record) (idem.Update, error) {
				if hangs[rec.Key] {
					timeOut()
				}
				return idem.Update{Kind: idem.Void}, ctx.Err()
			})
			timeOut()
			left -= report.Voided
		}
	}},

	{"Concurrency investigates several records at once", func(f *fixture) {
		const n = 8
		for _, key := range numbered("k", n) {
			f.put(key, idem.Abandon)
		}
		f.advance(quiet)
		var arrived atomic.Int64
		all := make(chan struct{})
		f.Equal(idem.Reconciliation{Voided: n}, f.pass(func(ctx context.Context, _ idem.Record) (idem.Update, error) {
			if arrived.Add(1) == n {
				close(all)
			}
			select {
			case <-all:
			case <-ctx.Done():
			}
			return idem.Update{Kind: idem.Void}, ctx.Err()
		}, idem.Concurrency(n)))
	}},

	{"a record keeps who resolved it, and why until it is erased", func(f *fixture) {
		f.put("operator", idem.Abandon)
		f.put("job", idem.Abandon)
		f.advance(quiet)
		_, err := idem.Resolve(f.ctx, f.store, f.get("operator"), func(context.Context, idem.Record) (idem.Update, error) {
			return idem.Update{Kind: idem.Complete, NoResult: true, Actor: "Zoë", Reason: "ticket 1: \"paid\""}, nil
		})
		f.NoError(err)
		_, err = idem.Resolve(f.ctx, f.store, f.get("job"), finding(idem.Fail))
		f.NoError(err)
		f.put("owner", idem.Complete)
		f.beforeAndAfterReopen(func() {
			f.Equal(idem.Resolution{Actor: "Zoë", Reason: `ticket 1: "paid"`}, f.get("operator").Resolution)
			f.Equal(idem.DefaultActor, f.get("job").Resolution.Actor)
			f.Zero(f.get("owner").Resolution)
		})
		_, err = as[idem.Operable](f).Erase(f.ctx, scope, "operator", "asked")
		f.NoError(err)
		f.beforeAndAfterReopen(func() { f.Equal(idem.Resolution{Actor: "Zoë"}, f.get("operator").Resolution) })
	}},

	{"a record keeps who decided on a step, and nobody who decided nothing", func(f *fixture) {
		s := f.interruptCharge()
		s.find(idem.Update{Actor: "idle", Reason: "no answer"})
		f.Zero(f.get("k").Resolution)
		s.find(idem.Update{Kind: idem.Complete, Step: "charge", Result: idem.Result{Type: idem.JSONType, Body: []byte(`"ch;"`)}, Actor: "on-call", Reason: "paid"})
		want := idem.Resolution{Actor: "on-call", Reason: `paid [step "charge": complete]`}
		f.Equal(want, f.get("k").Resolution)
		_, err := idem.Resolve(f.ctx, f.store, f.get("k"), func(context.Context, idem.Record) (idem.Update, error) {
			return idem.Update{Kind: idem.Abandon, Actor: "idle", Reason: "no answer"}, nil
		})
		f.NoError(err)
		_, err = s.run("")
		f.NoError(err)
		f.beforeAndAfterReopen(func() { f.Equal(want, f.get("k").Resolution) })
	}},

	{"Resolve takes over first and investigates second", func(f *fixture) {
		owner := f.arrange()["lapsed"]
		seen := f.get("lapsed")
		state, err := idem.Resolve(f.ctx, f.store, seen, func(_ context.Context, rec idem.Record) (idem.Update, error) {
			f.stale(owner)
			f.Equal("checkpoint of lapsed", string(rec.Checkpoint))
			return updateOf(idem.Complete, "the provider"), nil
		})
		f.NoError(err)
		f.Equal(idem.StateCompleted, state)

		_, err = idem.Resolve(f.ctx, f.store, seen, func(context.Context, idem.Record) (idem.Update, error) {
			return idem.Update{Kind: idem.Void}, nil
		})
		f.ErrorIs(err, idem.ErrStale)
		f.sameResult(resultOf("the provider"), f.refused(idem.ErrCompleted, "lapsed").Result)
	}},

	{"Reconcile completes, fails, voids, leaves and skips", func(f *fixture) {
		answers := map[string]idem.UpdateKind{"complete": idem.Complete, "fail": idem.Fail, "void": idem.Void, "leave": idem.Abandon}
		for _, key := range []string{"complete", "fail", "void", "leave", "error", "skip"} {
			f.acquire(key)
		}
		f.advance(lease + quiet)
		f.acquire("in-flight")
		f.reopen()
		report, err := idem.Reconcile(f.ctx, as[idem.Finder](f), func(rec idem.Record) bool { return rec.Key != "skip" },
			func(_ context.Context, rec idem.Record) (idem.Update, error) {
				if kind, ok := answers[rec.Key]; ok {
					return updateOf(kind, rec.Key), nil
				}
				return idem.Update{}, errEffect
			})
		f.ErrorIs(err, errEffect)
		f.Equal(idem.Reconciliation{Completed: 1, Failed: 1, Voided: 1, Left: 2, Skipped: 1}, report)
		for key, kind := range answers {
			f.inState(stateAfter[kind], key)
		}
		f.yields(as[idem.Finder](f).Indeterminate(f.ctx), "leave", "error", "skip")
	}},

	{"several reconcilers investigate each record once", func(f *fixture) {
		finder, keys := as[idem.Finder](f), numbered("k", 60)
		for _, key := range keys {
			f.put(key, idem.Abandon)
		}
		f.advance(quiet)
		var investigations atomic.Int64
		errs := make([]error, 4)
		together(len(errs), func(i int) {
			_, errs[i] = idem.Reconcile(f.ctx, finder, nil, func(context.Context, idem.Record) (idem.Update, error) {
				investigations.Add(1)
				return idem.Update{Kind: idem.Void}, nil
			}, idem.Concurrency(i+1))
		})
		f.Equal(make([]error, len(errs)), errs)
		f.EqualValues(len(keys), investigations.Load())
		f.yields(finder.Find(f.ctx, idem.Query{}))
	}},
}
