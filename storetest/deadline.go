package storetest

import (
	"time"

	"github.com/idemkv/idemkv/idem"
)

// turnsAt checks a key's state just before, at and just after a deadline, which
// must lie ahead. If the key stays a record, claims must agree with Get.
func (f *fixture) turnsAt(deadline time.Time, key string, before, after idem.State) {
	f.t.Helper()
	f.advance(deadline.Sub(f.now()) - tick)
	for _, want := range []idem.State{before, after, after} {
		f.beforeAndAfterReopen(func() {
			f.inState(want, key)
			for _, s := range situations {
				if s.state == want {
					f.refused(s.refusal, key)
				}
			}
		})
		f.advance(tick)
	}
}

var deadlineTests = []test{
	{"a lease comes from the request, the store or the default", func(f *fixture) {
		f.acquire("default", retainedFor(time.Second))
		f.reopenWith(Config{Lease: time.Minute, Retention: time.Second})
		f.acquire("store")
		f.acquire("request", withLease(time.Hour))
		f.turnsAt(epoch.Add(30*time.Second), "default", idem.StateInFlight, idem.StateIndeterminate)
		f.turnsAt(epoch.Add(time.Minute), "store", idem.StateInFlight, idem.StateIndeterminate)
		f.turnsAt(epoch.Add(time.Hour), "request", idem.StateInFlight, idem.StateIndeterminate)
	}},

	{"Renew starts the attempt's lease again", func(f *fixture) {
		claim := f.acquire("k", withLease(time.Minute))
		f.advance(40 * time.Second)
		f.sameTime(epoch.Add(100*time.Second), f.report(claim, idem.Renew).LeaseUntil)
		f.turnsAt(epoch.Add(100*time.Second), "k", idem.StateInFlight, idem.StateIndeterminate)
	}},

	{"a take-over is possible from the end of the lease on", func(f *fixture) {
		f.acquire("k")
		f.advance(lease - tick)
		f.refused(idem.ErrInFlight, "k", takeOver)
		f.advance(tick)
		f.Equal(2, f.acquire("k", takeOver).Record.Attempt)
	}},

	{"retention comes from the request, the store or the default, and runs from settling", func(f *fixture) {
		byDefault := f.acquire("default")
		f.reopenWith(Config{Retention: time.Hour, Lease: 2 * forever})
		byStore, byRequest := f.acquire("store"), f.acquire("request", retainedFor(time.Minute))
		f.advance(10 * time.Minute)
		settled := f.now()
		f.report(byDefault, idem.Complete)
		f.report(byStore, idem.Fail)
		f.report(byRequest, idem.Complete)
		f.turnsAt(settled.Add(time.Minute), "request", idem.StateCompleted, idem.StateFree)
		f.turnsAt(settled.Add(time.Hour), "store", idem.StateFailed, idem.StateFree)
		f.turnsAt(settled.Add(24*time.Hour), "default", idem.StateCompleted, idem.StateFree)
	}},

	{"replays do not extend retention", func(f *fixture) {
		f.put("k", idem.Complete)
		f.advance(retention - tick)
		f.refused(idem.ErrCompleted, "k", retainedFor(10*retention))
		f.advance(tick)
		f.Equal(1, f.acquire("k").Record.Attempt)
	}},

	{"open records do not expire", func(f *fixture) {
		claims := f.arrange()
		f.advance(1000 * retention)
		f.compactIfPossible()
		f.beforeAndAfterReopen(func() {
			for _, key := range []string{"in-flight", "abandoned", "lapsed"} {
				f.Zero(f.refused(idem.ErrIndeterminate, key).ExpiresAt)
			}
		})
		f.report(claims["in-flight"], idem.Complete)
	}},

	{"IndeterminateRetention runs from the end of the lease", func(f *fixture) {
		f.reopenWith(Config{IndeterminateRetention: time.Hour})
		f.acquire("lapsed")
		f.put("abandoned", idem.Abandon)
		f.turnsAt(epoch.Add(time.Hour), "abandoned", idem.StateIndeterminate, idem.StateFree)
		f.turnsAt(epoch.Add(lease+time.Hour), "lapsed", idem.StateIndeterminate, idem.StateFree)
		f.Equal(1, f.acquire("lapsed", otherPayload).Record.Attempt)
	}},

	{"an owner loses a record when it expires", func(f *fixture) {
		f.reopenWith(Config{IndeterminateRetention: time.Hour})
		early, late := f.acquire("early"), f.acquire("late")
		f.advance(lease + time.Hour - tick)
		f.report(early, idem.Complete)
		f.advance(tick)
		f.stale(late)
		f.inState(idem.StateCompleted, "early")
	}},
}

func (f *fixture) compactIfPossible() {
	f.t.Helper()
	if compacter, ok := f.store.(Compacter); ok {
		f.NoError(compacter.Compact(f.ctx))
	}
}

var compactTests = []test{
	{"keys that nobody reads again are reclaimed, and no others", func(f *fixture) {
		compacter := as[Compacter](f)
		f.putAll(numbered("k", 1200), retainedFor(time.Second))
		f.arrange()
		f.NoError(compacter.Compact(f.ctx))
		if _, ok := f.store.(idem.Operable); ok {
			f.EqualValues(1200, f.stats().Expired)
			f.EqualValues(len(situations), f.stats().Records)
		}
		f.beforeAndAfterReopen(func() {
			for _, s := range situations {
				f.Equal("checkpoint of "+s.key, string(f.refused(s.refusal, s.key).Checkpoint))
			}
			f.inState(idem.StateFree, "k0")
		})
	}},

	{"a key claimed again during a sweep keeps its new record", func(f *fixture) {
		compacter, keys := as[Compacter](f), numbered("k", 1200)
		f.putAll(keys, otherPayload)
		f.advance(retention)
		stop, swept := make(chan struct{}), make(chan error, 1)
		go func() {
			for {
				err := compacter.Compact(f.ctx)
				select {
				case <-stop:
				case <-time.After(5 * time.Millisecond):
					if err == nil {
						continue
					}
				}
				swept <- err
				return
			}
		}()
		f.putAll(keys)
		close(stop)
		f.NoError(<-swept)
		f.reopen()
		for _, key := range keys {
			f.sameTime(f.now(), f.refused(idem.ErrCompleted, key).CreatedAt)
		}
	}},
}
