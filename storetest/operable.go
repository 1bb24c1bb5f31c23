package storetest

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
)

func (f *fixture) stats() idem.Stats {
	f.t.Helper()
	stats, err := as[idem.Operable](f).Stats(f.ctx)
	f.NoError(err)
	return stats
}

func (f *fixture) erase(key string) (idem.Record, error) {
	return as[idem.Operable](f).Erase(f.ctx, scope, key, "asked for by the customer")
}

func (f *fixture) horizon() time.Time {
	f.t.Helper()
	horizon, err := as[idem.Operable](f).Horizon(f.ctx)
	f.NoError(err)
	return horizon.Since
}

var operableTests = []test{
	{"an erased record goes on deduplicating until it expires", func(f *fixture) {
		claims := f.arrange()
		for _, s := range situations {
			want := f.get(s.key)
			rec, err := f.erase(s.key)
			if !s.state.Settled() {
				f.ErrorIs(err, s.refusal)
				f.same(want, f.get(s.key))
				continue
			}
			f.NoError(err)
			want.Result, want.Checkpoint, want.NoResult = idem.Result{}, nil, true
			f.same(want, rec)
			f.report(claims[s.key], s.kind) // a repetition does not bring the result back
			f.beforeAndAfterReopen(func() {
				f.same(want, f.refused(s.refusal, s.key))
				f.refused(idem.ErrNoResult, s.key)
				f.refused(idem.ErrConflict, s.key, otherPayload)
			})
			_, err = f.erase(s.key)
			f.NoError(err)
		}
		f.turnsAt(epoch.Add(retention), "completed", idem.StateCompleted, idem.StateFree)
		_, err := f.erase("completed")
		f.ErrorIs(err, idem.ErrNotFound)
		_, err = f.erase("")
		f.ErrorIs(err, idem.ErrInvalid)
	}},

	{"Erase with a reason over the limit changes nothing", func(f *fixture) {
		f.put("k", idem.Complete)
		want := f.get("k")
		f.takeEvents()
		_, err := as[idem.Operable](f).Erase(f.ctx, scope, "k", noise(idem.MaxReasonBytes+1))
		f.ErrorIs(err, idem.ErrTooLarge)
		f.Empty(f.takeEvents())
		f.beforeAndAfterReopen(func() { f.same(want, f.get("k")) })
		_, err = as[idem.Operable](f).Erase(f.ctx, scope, "k", noise(idem.MaxReasonBytes))
		f.NoError(err)
	}},

	{"Erase reaches the observer", func(f *fixture) {
		f.put("k", idem.Complete)
		f.takeEvents()
		_, err := f.erase("k")
		f.NoError(err)
		f.saw(idem.Event{
			Kind: idem.EventErased, Operation: request("k").Operation, State: idem.StateCompleted, Attempt: 1, Reason: "asked for by the customer",
		})
	}},

	{"the horizon is the store's creation or its retention", func(f *fixture) {
		f.advance(time.Hour)
		f.sameTime(epoch, f.horizon())
		f.advance(retention)
		f.beforeAndAfterReopen(func() { f.sameTime(epoch.Add(time.Hour), f.horizon()) })
	}},

	{"a longer retention does not bring back what has expired", func(f *fixture) {
		f.advance(time.Hour)
		f.put("k", idem.Complete)
		f.advance(2 * retention)
		f.reopenWith(Config{Retention: 10 * retention})
		f.inState(idem.StateFree, "k")
		f.True(f.horizon().After(epoch.Add(time.Hour)), "the horizon covers a key that is forgotten")
		f.advance(20 * retention)
		f.sameTime(f.now().Add(-10*retention), f.horizon())
	}},

	{"counters count this process, and gauges the store", func(f *fixture) {
		claims := f.arrange()
		for _, s := range situations {
			f.refused(s.refusal, s.key)
		}
		f.refused(idem.ErrConflict, "failed", otherPayload)
		f.put("released", idem.Release)
		f.put("abandoned", idem.Void, takeOver)
		f.stale(claims["abandoned"])
		f.advance(time.Second)
		f.report(claims["in-flight"], idem.Renew)

		gauges := idem.Stats{Records: 4, InFlight: 1, Indeterminate: 1, OldestIndeterminate: 2 * time.Second}
		want := gauges
		want.Claims, want.TakeOvers, want.Replays, want.Conflicts, want.InFlightRefusals, want.IndeterminateRefusals = 7, 1, 2, 1, 1, 2
		want.Renewals, want.Completions, want.Failures, want.Releases, want.Abandons, want.Voids, want.StaleCompletions = 3, 1, 1, 1, 1, 1, 2
		stats := f.stats()
		f.Equal(want, portable(stats))
		f.EqualValues(2, stats.TimeInFlight.Count())
		f.Positive(stats.SyncLatency.Count())
		f.GreaterOrEqual(stats.Writes, uint64(15))
		f.reopen()
		f.Equal(gauges, portable(f.stats()))
	}},

	{"scopes are ranked by conflicts, replays, unknown outcomes and stored bytes", func(f *fixture) {
		const other = "\xff\x00other"
		inOther := func(req *idem.Request) { req.Scope = other }
		f.update(f.acquire("a"), idem.Update{Kind: idem.Complete, Result: idem.Result{Body: make([]byte, 100)}})
		f.update(f.acquire("b", inOther), idem.Update{Kind: idem.Fail, Result: idem.Result{Body: make([]byte, 1000)}})
		for range 2 {
			f.refused(idem.ErrCompleted, "a")
			f.refused(idem.ErrConflict, "b", inOther, otherPayload)
		}
		f.refused(idem.ErrFailed, "b", inOther)
		f.report(f.acquire("released"), idem.Release)
		unknown := f.report(f.acquire("unknown", inOther), idem.Abandon)
		f.advance(time.Hour)
		_, err := idem.Resolve(f.ctx, f.store, unknown, func(context.Context, idem.Record) (idem.Update, error) {
			return idem.Update{Kind: idem.Abandon}, nil
		})
		f.NoError(err)

		exactly := func(scope string, n int) idem.ScopeCount {
			return idem.ScopeCount{Scope: scope, AtLeast: uint64(n), AtMost: uint64(n)}
		}
		top := f.stats().TopScopes
		f.NotZero(top.Since)
		f.Equal([]idem.ScopeCount{exactly(other, 2)}, top.Conflicts.Scopes())
		f.Equal([]idem.ScopeCount{exactly(scope, 2), exactly(other, 1)}, top.Replays.Scopes())
		f.EqualValues(3, top.Replays.Total)
		f.Equal([]idem.ScopeCount{exactly(other, 1)}, top.UnknownOutcomes.Scopes())
		f.Equal([]idem.ScopeCount{exactly(other, len(other)+1+1000), exactly(scope, len(scope)+1+100)}, top.StoredBytes.Scopes())
	}},

	{"a closed store refuses these calls too", func(f *fixture) {
		store := as[idem.Operable](f)
		f.NoError(f.store.Close())
		_, eraseErr := f.erase("k")
		_, horizonErr := store.Horizon(f.ctx)
		_, statsErr := store.Stats(f.ctx)
		for _, err := range []error{eraseErr, horizonErr, statsErr} {
			f.ErrorIs(err, idem.ErrClosed)
		}
	}},
}

// portable leaves out the figures that depend on how a store keeps its data.
func portable(s idem.Stats) idem.Stats {
	s.TimeInFlight, s.SyncLatency = idem.Histogram{}, idem.Histogram{}
	s.TopScopes = idem.TopScopes{} // these have a test of their own
	s.Writes, s.DiskBytes, s.IndexBytes, s.LiveBytes, s.RewrittenBytes = 0, 0, 0, 0, 0
	return s
}

// saw checks that the observer has had one event since the last check.
func (f *fixture) saw(want idem.Event) {
	f.t.Helper()
	events := f.takeEvents()
	f.Len(events, 1)
	f.True(errors.Is(events[0].Err, want.Err), "the event's error is %v, not %v", events[0].Err, want.Err)
	want.Scope, want.Key, want.Err = scope, "k", events[0].Err
	f.Equal(want, events[0])
}

var observerTests = []test{
	{"it sees each transition, replay and refusal once", func(f *fixture) {
		event := func(kind idem.EventKind, id string, state idem.State, attempt int, err error) idem.Event {
			ev := idem.Event{Kind: kind, Operation: request("k").Operation, RequestID: id, Reference: "order", State: state, Attempt: attempt, Err: err}
			if err != nil {
				ev.OriginalRequestID = "a"
			}
			return ev
		}
		first := f.acquire("k", withID("a"), withReference("order"))
		f.saw(event(idem.EventClaimed, "a", idem.StateInFlight, 1, nil))
		f.refused(idem.ErrInFlight, "k", withID("b"), waiting(shortLease))
		f.saw(event(idem.EventRefused, "b", idem.StateInFlight, 1, idem.ErrInFlight))
		f.refused(idem.ErrConflict, "k", withID("c"), otherPayload)
		f.saw(event(idem.EventRefused, "c", idem.StateInFlight, 1, idem.ErrConflict))

		f.report(first, idem.Abandon)
		abandoned := event(idem.EventUpdated, "a", idem.StateIndeterminate, 1, nil)
		abandoned.Update = idem.Abandon
		f.saw(abandoned)
		second := f.acquire("k", withID("d"), takeOver)
		f.saw(event(idem.EventClaimed, "d", idem.StateInFlight, 2, nil))
		_, _ = f.store.Update(f.ctx, first.Token, idem.Update{Kind: idem.Complete, RequestID: "a"})
		f.saw(idem.Event{Kind: idem.EventRefused, Update: idem.Complete, RequestID: "a", Err: idem.ErrStale})

		f.update(second, idem.Update{Kind: idem.Complete, Reason: "found in the ledger"})
		completed := event(idem.EventUpdated, "d", idem.StateCompleted, 2, nil)
		completed.Update, completed.Reason = idem.Complete, "found in the ledger"
		f.saw(completed)
		f.report(second, idem.Complete) // a repetition and a Get are no events
		f.get("k")
		f.refused(idem.ErrCompleted, "k", withID("e"))
		f.saw(event(idem.EventReplayed, "e", idem.StateCompleted, 2, idem.ErrCompleted))
	}},

	{"a settling event has the time since the first claim", func(f *fixture) {
		for _, kind := range []idem.UpdateKind{idem.Complete, idem.Fail} {
			first := f.acquire(kind.String())
			f.advance(time.Second)
			f.report(first, idem.Abandon)
			second := f.acquire(kind.String(), takeOver)
			f.advance(2 * time.Second)
			for _, ev := range f.takeEvents() {
				f.Zero(ev.TimeInFlight)
				f.NotContains(ev.LogValue().String(), "time_in_flight")
			}
			f.report(second, kind)
			events := f.takeEvents()
			f.Len(events, 1)
			f.Equal(3*time.Second, events[0].TimeInFlight)
			f.Contains(events[0].LogValue().String(), "time_in_flight=3s")
		}
		if _, ok := f.store.(idem.Operable); ok {
			f.Equal(6*time.Second, f.stats().TimeInFlight.Sum)
		}
	}},

	{"it can read the store, and finds the transition there", func(f *fixture) {
		f.NoError(f.store.Close())
		var agreed atomic.Int64
		store, err := f.open(Config{Now: f.now, Observer: func(ev idem.Event) {
			if rec, err := f.store.Get(context.Background(), ev.Scope, ev.Key); err == nil && rec.State == ev.State {
				agreed.Add(1)
			}
		}})
		f.NoError(err)
		f.store = store
		f.put("k", idem.Complete)
		f.EqualValues(2, agreed.Load())
	}},
}
