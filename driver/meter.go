package driver

import (
	"cmp"
	"errors"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// A Meter keeps the counters of Stats and calls the observer. It is for
// implementers of Store, which report each call to it once, holding no lock.
type Meter struct {
	observer func(idem.Event)
	// Calls spread over several tallies, so that they do not all write one cache line.
	tallies         [64]tally
	expired, writes atomic.Uint64
	syncLatency     atomicHistogram
}

type tally struct {
	claims, takeOvers, replays, conflicts, inFlight, indeterminate atomic.Uint64
	stale, unavailable                                             atomic.Uint64
	updates                                                        [idem.Void + 1]atomic.Uint64
	timeInFlight                                                   atomicHistogram
}

// NewMeter returns a Meter for an observer, which may be nil.
func NewMeter(observer func(idem.Event)) *Meter { return &Meter{observer: observer} }

// A sync.Pool hands each processor the same number again and again.
var (
	lastTally    atomic.Uint32
	tallyNumbers = sync.Pool{New: func() any { return new(lastTally.Add(1)) }}
)

func (m *Meter) tally() *tally {
	n := tallyNumbers.Get().(*uint32)
	defer tallyNumbers.Put(n)
	return &m.tallies[*n%uint32(len(m.tallies))]
}

// Claimed reports the answer to a claim.
func (m *Meter) Claimed(req *idem.Request, rec *idem.Record, err error) {
	t, kind := m.tally(), idem.EventRefused
	switch {
	case err == nil:
		kind = idem.EventClaimed
		t.claims.Add(1)
		if rec.Attempt > 1 {
			t.takeOvers.Add(1)
		}
	case errors.Is(err, idem.ErrCompleted), errors.Is(err, idem.ErrFailed):
		kind = idem.EventReplayed
		t.replays.Add(1)
	case errors.Is(err, idem.ErrInFlight):
		t.inFlight.Add(1)
	case errors.Is(err, idem.ErrConflict):
		t.conflicts.Add(1)
	case errors.Is(err, idem.ErrIndeterminate):
		t.indeterminate.Add(1)
	case errors.Is(err, idem.ErrUnavailable):
		t.unavailable.Add(1)
	}
	if m.observer != nil {
		ev := idem.Event{
			Kind: kind, Scope: req.Scope, Key: req.Key, Operation: req.Operation, RequestID: req.RequestID,
			Reference: cmp.Or(rec.Reference, req.Reference), State: rec.State, Attempt: rec.Attempt, Err: err,
		}
		if err != nil {
			ev.OriginalRequestID = rec.OriginalRequestID()
		}
		m.observer(ev)
	}
}

// Updated reports the answer to an update, and whether the rules saw a change.
func (m *Meter) Updated(tok idem.Token, u *idem.Update, rec *idem.Record, changed bool, err error) {
	t, kind, settles := m.tally(), idem.EventRefused, u.Kind == idem.Complete || u.Kind == idem.Fail
	switch {
	case err == nil && !changed:
		return
	case err == nil:
		kind = idem.EventUpdated
		t.updates[u.Kind].Add(1)
		if settles {
			t.timeInFlight.observe(rec.UpdatedAt.Sub(rec.CreatedAt))
		}
	case settles && errors.Is(err, idem.ErrStale):
		t.stale.Add(1)
	case errors.Is(err, idem.ErrUnavailable):
		t.unavailable.Add(1)
	}
	if m.observer != nil {
		ev := eventOf(kind, rec, u.Reason)
		ev.Update, ev.Scope, ev.Key, ev.RequestID, ev.Err = u.Kind, tok.Scope(), tok.Key(), cmp.Or(u.RequestID, ev.RequestID), err
		m.observer(ev)
	}
}

// Erased reports a successful Erase.
func (m *Meter) Erased(rec *idem.Record, reason string) {
	if m.observer != nil {
		m.observer(eventOf(idem.EventErased, rec, reason))
	}
}

func eventOf(kind idem.EventKind, rec *idem.Record, reason string) idem.Event {
	return idem.Event{
		Kind: kind, Scope: rec.Scope, Key: rec.Key, Operation: rec.Operation, RequestID: rec.RequestID(),
		Reference: rec.Reference, State: rec.State, Attempt: rec.Attempt, Reason: reason,
	}
}

// Expired reports records that were removed after their retention.
func (m *Meter) Expired(records int) { m.expired.Add(uint64(records)) }

// Synced reports a commit that made that many writes durable.
func (m *Meter) Synced(writes int, took time.Duration) {
	m.writes.Add(uint64(writes))
	m.syncLatency.observe(took)
}

// Stats returns the counters and histograms. The store adds its gauges.
func (m *Meter) Stats() idem.Stats {
	s := idem.Stats{Expired: m.expired.Load(), Writes: m.writes.Load()}
	m.syncLatency.addTo(&s.SyncLatency)
	for i := range m.tallies {
		t := &m.tallies[i]
		s.Claims += t.claims.Load()
		s.TakeOvers += t.takeOvers.Load()
		s.Replays += t.replays.Load()
		s.Conflicts += t.conflicts.Load()
		s.InFlightRefusals += t.inFlight.Load()
		s.IndeterminateRefusals += t.indeterminate.Load()
		s.Renewals += t.updates[idem.Renew].Load()
		s.Completions += t.updates[idem.Complete].Load()
		s.Failures += t.updates[idem.Fail].Load()
		s.Releases += t.updates[idem.Release].Load()
		s.Abandons += t.updates[idem.Abandon].Load()
		s.Voids += t.updates[idem.Void].Load()
		s.StaleCompletions += t.stale.Load()
		s.Unavailable += t.unavailable.Load()
		t.timeInFlight.addTo(&s.TimeInFlight)
	}
	return s
}

type atomicHistogram struct {
	sum    atomic.Int64
	counts [len(idem.Histogram{}.Counts)]atomic.Uint64
}

func (h *atomicHistogram) observe(d time.Duration) {
	bucket := bits.Len64(uint64(max(d-1, 0) / time.Microsecond))
	h.counts[min(bucket, len(h.counts)-1)].Add(1)
	h.sum.Add(int64(max(d, 0)))
}

func (h *atomicHistogram) addTo(sum *idem.Histogram) {
	sum.Sum += time.Duration(h.sum.Load())
	for i := range h.counts {
		sum.Counts[i] += h.counts[i].Load()
	}
}
