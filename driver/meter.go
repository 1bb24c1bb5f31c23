package driver

import (
	"cmp"
	"errors"
	"math/bits"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ranking"
)

// A Meter keeps the counters of Stats and calls the observer. It is for
// implementers of Store, which report each call to it once, holding no lock.
type Meter struct {
	claims, takeOvers, replays, conflicts, inFlight, indeterminate atomic.Uint64
	stale, unavailable, expired, writes                            atomic.Uint64
	updates                                                        [idem.Void + 1]atomic.Uint64
	timeInFlight, syncLatency                                      atomicHistogram

	// These are read far more often than written, so they stay away from the counters' cache lines.
	observer                                         func(idem.Event)
	clock                                            ranking.Clock
	byConflicts, byReplays, byUnknown, byStoredBytes ranking.Recent
}

// NewMeter returns a Meter for an observer, which may be nil.
func NewMeter(observer func(idem.Event)) *Meter {
	return &Meter{observer: observer, clock: ranking.NewClock()}
}

// Claimed reports the answer to a claim.
func (m *Meter) Claimed(req *idem.Request, rec *idem.Record, err error) {
	kind := idem.EventRefused
	switch idem.AnswerOfClaim(err) {
	case idem.AnswerAcquired:
		kind = idem.EventClaimed
		m.claims.Add(1)
		if rec.Attempt > 1 {
			m.takeOvers.Add(1)
		}
	case idem.AnswerReplayed:
		kind = idem.EventReplayed
		m.byReplays.Add(&m.clock, req.Scope, 1, m.replays.Add(1))
	case idem.AnswerInFlight:
		m.inFlight.Add(1)
	case idem.AnswerConflict:
		m.byConflicts.Add(&m.clock, req.Scope, 1, m.conflicts.Add(1))
	case idem.AnswerIndeterminate:
		m.indeterminate.Add(1)
	case idem.AnswerUnavailable:
		m.unavailable.Add(1)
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
	kind, settles := idem.EventRefused, u.Kind == idem.Complete || u.Kind == idem.Fail
	var timeInFlight time.Duration
	switch {
	case err == nil && !changed:
		return
	case err == nil:
		kind = idem.EventUpdated
		serial := m.updates[u.Kind].Add(1)<<8 | uint64(u.Kind)
		if settles {
			timeInFlight = max(rec.UpdatedAt.Sub(rec.CreatedAt), 0)
			m.timeInFlight.observe(timeInFlight)
			m.byStoredBytes.Add(&m.clock, tok.Scope(), ranking.Size(rec), serial)
		} else if rec.State == idem.StateIndeterminate && !u.Undecided() {
			m.byUnknown.Add(&m.clock, tok.Scope(), 1, serial)
		}
	case settles && errors.Is(err, idem.ErrStale):
		m.stale.Add(1)
	case errors.Is(err, idem.ErrUnavailable):
		m.unavailable.Add(1)
	}
	if m.observer != nil {
		ev := eventOf(kind, rec, u.Reason)
		ev.Update, ev.Scope, ev.Key, ev.RequestID, ev.Err = u.Kind, tok.Scope(), tok.Key(), cmp.Or(u.RequestID, ev.RequestID), err
		ev.TimeInFlight = timeInFlight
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

// Stats returns the counters, histograms and rankings. The store adds its gauges.
func (m *Meter) Stats() idem.Stats {
	now := m.clock.Elapsed()
	return idem.Stats{
		Claims: m.claims.Load(), TakeOvers: m.takeOvers.Load(), Replays: m.replays.Load(), Conflicts: m.conflicts.Load(),
		InFlightRefusals: m.inFlight.Load(), IndeterminateRefusals: m.indeterminate.Load(),
		Renewals: m.updates[idem.Renew].Load(), Completions: m.updates[idem.Complete].Load(), Failures: m.updates[idem.Fail].Load(),
		Releases: m.updates[idem.Release].Load(), Abandons: m.updates[idem.Abandon].Load(), Voids: m.updates[idem.Void].Load(),
		StaleCompletions: m.stale.Load(), Unavailable: m.unavailable.Load(), Expired: m.expired.Load(), Writes: m.writes.Load(),
		TimeInFlight: m.timeInFlight.load(), SyncLatency: m.syncLatency.load(),
		TopScopes: idem.TopScopes{
			Since: m.clock.Since(now), Conflicts: m.byConflicts.Rank(now), Replays: m.byReplays.Rank(now),
			UnknownOutcomes: m.byUnknown.Rank(now), StoredBytes: m.byStoredBytes.Rank(now),
		},
	}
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

func (h *atomicHistogram) load() idem.Histogram {
	loaded := idem.Histogram{Sum: time.Duration(h.sum.Load())}
	for i := range h.counts {
		loaded.Counts[i] = h.counts[i].Load()
	}
	return loaded
}
