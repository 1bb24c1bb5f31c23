package storetest

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/idemkv/idemkv"
)

// saw checks that the observer has had one event since the last check.
func (f *fixture) saw(want idemkv.Event) {
	f.t.Helper()
	events := f.takeEvents()
	f.Len(events, 1)
	f.True(errors.Is(events[0].Err, want.Err), "the event's error is %v, not %v", events[0].Err, want.Err)
	want.Scope, want.Key, want.Err = scope, "k", events[0].Err
	f.Equal(want, events[0])
}

var observerTests = []test{
	{"it sees each transition, replay and refusal once", func(f *fixture) {
		event := func(kind idemkv.EventKind, id string, state idemkv.State, attempt int, err error) idemkv.Event {
			ev := idemkv.Event{Kind: kind, Operation: request("k").Operation, RequestID: id, Reference: "order", State: state, Attempt: attempt, Err: err}
			if err != nil {
				ev.OriginalRequestID = "a"
			}
			return ev
		}
		first := f.acquire("k", withID("a"), withReference("order"))
		f.saw(event(idemkv.EventClaimed, "a", idemkv.StateInFlight, 1, nil))
		f.refused(idemkv.ErrInFlight, "k", withID("b"), waiting(shortLease))
		f.saw(event(idemkv.EventRefused, "b", idemkv.StateInFlight, 1, idemkv.ErrInFlight))
		f.refused(idemkv.ErrConflict, "k", withID("c"), otherPayload)
		f.saw(event(idemkv.EventRefused, "c", idemkv.StateInFlight, 1, idemkv.ErrConflict))

		f.report(first, idemkv.Abandon)
		abandoned := event(idemkv.EventUpdated, "a", idemkv.StateIndeterminate, 1, nil)
		abandoned.Update = idemkv.Abandon
		f.saw(abandoned)
		second := f.acquire("k", withID("d"), takeOver)
		f.saw(event(idemkv.EventClaimed, "d", idemkv.StateInFlight, 2, nil))
		_, _ = f.store.Update(f.ctx, first.Token, idemkv.Update{Kind: idemkv.Complete, RequestID: "a"})
		f.saw(idemkv.Event{Kind: idemkv.EventRefused, Update: idemkv.Complete, RequestID: "a", Err: idemkv.ErrStale})

		f.update(second, idemkv.Update{Kind: idemkv.Complete, Reason: "found in the ledger"})
		completed := event(idemkv.EventUpdated, "d", idemkv.StateCompleted, 2, nil)
		completed.Update, completed.Reason = idemkv.Complete, "found in the ledger"
		f.saw(completed)
		f.report(second, idemkv.Complete) // a repetition and a Get are no events
		f.get("k")
		f.refused(idemkv.ErrCompleted, "k", withID("e"))
		f.saw(event(idemkv.EventReplayed, "e", idemkv.StateCompleted, 2, idemkv.ErrCompleted))
	}},

	{"it can read the store, and finds the transition there", func(f *fixture) {
		f.NoError(f.store.Close())
		var agreed atomic.Int64
		store, err := f.open(Config{Now: f.now, Observer: func(ev idemkv.Event) {
			if rec, err := f.store.Get(context.Background(), ev.Scope, ev.Key); err == nil && rec.State == ev.State {
				agreed.Add(1)
			}
		}})
		f.NoError(err)
		f.store = store
		f.put("k", idemkv.Complete)
		f.EqualValues(2, agreed.Load())
	}},
}
