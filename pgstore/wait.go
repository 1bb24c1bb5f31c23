package pgstore

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
)

// pollEvery is how often a process with waiters asks, in one statement for all of
// them, what other replicas have done. LISTEN would not pass through PgBouncer,
// and NOTIFY makes commits take turns.
const pollEvery = 20 * time.Millisecond

// watches holds the keys that claims are waiting for.
type watches struct {
	waiters atomic.Int64
	mu      sync.Mutex
	byKey   map[identity]*watch
	polling bool
}

// A watch is shared by the waiters for one key.
type watch struct {
	revision int64
	waiters  int
	changed  chan struct{}
}

// A waiter is the state of one claim that may wait.
type waiter struct {
	start time.Time
	timer *time.Timer
}

// wait blocks until the key may no longer be in flight at that revision, and
// reports whether the claim should look again. Once limit has passed it should not.
func (w *waiter) wait(ctx context.Context, s *Store, id identity, revision int64, limit time.Duration) bool {
	left := limit - time.Since(w.start)
	if left <= 0 {
		return false
	}
	if w.timer == nil {
		if s.watches.waiters.Add(1) > int64(s.opts.MaxWaiters) {
			s.watches.waiters.Add(-1)
			return false
		}
		w.timer = time.NewTimer(left)
	}
	w.timer.Reset(left)
	watch, isFirst := s.watches.join(id, revision)
	defer s.watches.leave(id, watch)
	if isFirst {
		s.spawn(s.poll)
	}
	select {
	case <-watch.changed:
	case <-w.timer.C:
	case <-s.life.Done():
	case <-ctx.Done():
	}
	return true
}

func (w *waiter) stop(s *Store) {
	if w.timer != nil {
		w.timer.Stop()
		s.watches.waiters.Add(-1)
	}
}

// join also reports whether the caller must start the poll.
func (ws *watches) join(id identity, revision int64) (w *watch, isFirst bool) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if isFirst = !ws.polling; isFirst {
		ws.polling, ws.byKey = true, make(map[identity]*watch)
	}
	if w = ws.byKey[id]; w == nil {
		w = &watch{revision: revision, changed: make(chan struct{})}
		ws.byKey[id] = w
	}
	w.waiters++
	return w, isFirst
}

func (ws *watches) leave(id identity, w *watch) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w.waiters--; w.waiters == 0 && ws.byKey[id] == w {
		delete(ws.byKey, id)
	}
}

func (ws *watches) wake(id identity) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w := ws.byKey[id]; w != nil {
		delete(ws.byKey, id)
		close(w.changed)
	}
}

// watched returns the keys with their revisions. If there are none, the poll must end.
func (ws *watches) watched() (ids []identity, revisions []int64) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ids = slices.Collect(maps.Keys(ws.byKey))
	for _, id := range ids {
		revisions = append(revisions, ws.byKey[id].revision)
	}
	ws.polling = len(ids) > 0
	return ids, revisions
}

const changedSQL = `SELECT n FROM unnest($2::bytea[], $3::bytea[], $4::bigint[]) WITH ORDINALITY w(scope, key, revision, n)
	WHERE NOT EXISTS (SELECT FROM {records}
		WHERE key = w.key AND scope = w.scope AND revision = w.revision AND lease_until > {now} OFFSET 0)`

func (s *Store) poll() {
	sql := s.names.Replace(changedSQL)
	for s.sleep(pollEvery) {
		ids, revisions := s.watches.watched()
		if len(ids) == 0 {
			return
		}
		scopes, keys := identityArrays(ids)
		err := s.query(s.life, step{sql, []any{s.clock(), scopes, keys, revisions}, func(rows pgx.Rows) error {
			var n int
			_, err := pgx.ForEachRow(rows, []any{&n}, func() error {
				s.watches.wake(ids[n-1])
				return nil
			})
			return err
		}})
		if err != nil { // each waiter looks for itself, and reports what it finds
			for _, id := range ids {
				s.watches.wake(id)
			}
		}
	}
}

// sleep reports whether the store is still open after d.
func (s *Store) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-s.life.Done():
		return false
	}
}
