package driver

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

const (
	// pollEvery is how often a process with waiters asks a Remote what other processes
	// have done. Its own owners wake them at once.
	pollEvery = 20 * time.Millisecond
	// pollGroup is the most keys that one Load of a poll asks for.
	pollGroup = 1024
)

// watches holds the keys that claims are waiting for.
type watches struct {
	mu      sync.Mutex
	byKey   map[ID]*watch
	polling bool
}

// A watch is shared by the waiters for one key.
type watch struct {
	revision int64
	waiters  int
	changed  chan struct{}
}

// awaitChange blocks until the key may no longer be in flight as seen shows it, or for at
// most limit. It reports whether the claim should look again, which it should if it waited.
func (s *Store) awaitChange(ctx context.Context, seen *Row, limit time.Duration) bool {
	if limit <= 0 {
		return false
	}
	defer idem.StartPhase(ctx, idem.PhaseWait).Stop()
	w, isFirst := s.watches.join(seen)
	defer s.watches.leave(seen.ID(), w)
	if isFirst && s.remote != nil {
		s.spawn(s.poll)
	}
	if seen.StateAt(seen.Now) == idem.StateInFlight {
		limit = min(limit, max(seen.LeaseUntil.Sub(seen.Now), time.Millisecond))
	} else { // the key is busy, and no row shows for how long
		limit = min(limit, pollEvery)
	}
	if s.remote == nil { // the owner may have reported just before the join, and no poll would notice
		if cur, err := s.load(ctx, seen.ID()); err != nil || cur.Revision != seen.Revision {
			return true
		}
	}
	select {
	case <-w.changed:
	case <-time.After(limit):
	case <-s.life.Done():
	case <-ctx.Done():
	}
	return true
}

func (s *Store) poll() {
	for ctxwait.Sleep(s.life, pollEvery) {
		rows := s.watches.watched()
		if len(rows) == 0 {
			return
		}
		for group := range slices.Chunk(rows, pollGroup) {
			// After an error each waiter looks for itself, and reports what it finds.
			err := s.backend.Load(s.life, group)
			for _, row := range group {
				if err != nil || row.StateAt(row.Now) != idem.StateInFlight || !s.watches.has(row) {
					s.watches.wake(row.ID())
				}
			}
		}
	}
}

// join also reports whether a poll must be started.
func (ws *watches) join(seen *Row) (w *watch, isFirst bool) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	isFirst, ws.polling = !ws.polling, true
	if w = ws.byKey[seen.ID()]; w == nil {
		w = &watch{revision: seen.Revision, changed: make(chan struct{})}
		ws.byKey[seen.ID()] = w
	}
	w.waiters++
	return w, isFirst
}

func (ws *watches) leave(id ID, w *watch) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w.waiters--; w.waiters == 0 && ws.byKey[id] == w {
		delete(ws.byKey, id)
	}
}

// has reports whether the row's key is watched at that very revision.
func (ws *watches) has(row *Row) bool {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	w := ws.byKey[row.ID()]
	return w != nil && w.revision == row.Revision
}

func (ws *watches) wake(id ID) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.byKey[id]; w != nil {
		delete(ws.byKey, id)
		close(w.changed)
	}
}

// watched returns a row to load for each key. If there is none, the poll must end.
func (ws *watches) watched() (rows []*Row) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for id := range ws.byKey {
		rows = append(rows, RowFor(id))
	}
	ws.polling = len(rows) > 0
	return rows
}
