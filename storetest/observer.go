package storetest

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/idemkv/idemkv/idem"
)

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
