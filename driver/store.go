package driver

import (
	"cmp"
	"context"
	"crypto/rand"
	"iter"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

// A Store is an idem.Batcher and idem.Operable on a Backend. It is safe for concurrent use.
type Store struct {
	Shorthands

	backend Backend
	remote  Remote // nil if the backend is not one
	limits  Limits
	opts    Options
	rules   idem.Rules
	meter   *Meter

	loads, confirms *batcher[*Row]
	swaps           *batcher[*Swap]
	failure         atomic.Pointer[error] // of a call since the last write; see Ready

	owned        ownedRows
	waiting      WaitingRoom
	watches      watches
	undoing      sync.Map     // ID to a channel that is closed when a cancelled claim is undone
	lastWasRetry atomic.Bool  // see acquire
	writing      atomic.Int64 // claims, undos, updates and transactions under way, which Shutdown waits for
	draining     atomic.Bool
	importing    atomic.Bool // records were imported since the last bookmark

	life    context.Context // ends when Close begins
	endLife context.CancelFunc
	closing sync.RWMutex // orders additions to the queues and to working before their end
	working sync.WaitGroup
	closed  func() error
}

var (
	_ idem.Batcher  = (*Store)(nil)
	_ idem.Operable = (*Store)(nil)
)

// New returns a store that owns backend from then on; after an error, the caller closes it.
// Options.Now is for the backend to follow.
func New(backend Backend, opts Options) (*Store, error) {
	rules, err := opts.Resolve()
	if portable, ok := backend.(Portable); ok && err == nil && !opts.Tool {
		err = idem.CheckWhole(context.Background(), portable)
	}
	if err != nil {
		return nil, err
	}
	s := &Store{backend: backend, opts: opts, rules: rules, meter: NewMeter(opts.Observer)}
	s.Shorthands, s.waiting.Capacity, s.closed = ShorthandsOf(s), opts.MaxWaiters, sync.OnceValue(s.close)
	s.watches.byKey = map[ID]*watch{}
	s.life, s.endLife = context.WithCancel(context.Background())
	if s.remote, _ = backend.(Remote); s.remote != nil {
		s.limits = s.remote.Limits()
	}
	s.limits.Writers, s.limits.Group, s.limits.Timeout = max(s.limits.Writers, 1), max(s.limits.Group, 1), cmp.Or(s.limits.Timeout, time.Second)
	if s.remote != nil {
		s.confirms = newBatcher(s, 1, s.remote.Confirm)
	}
	s.loads, s.swaps = newBatcher(s, s.limits.Writers, backend.Load), newBatcher(s, s.limits.Writers, s.sendSwaps)
	if sweeper, ok := backend.(Sweeper); ok && !opts.Tool {
		s.working.Go(func() { s.keepSweeping(sweeper) })
	}
	return s, nil
}

// sendSwaps runs whether or not the swaps' callers still wait.
func (s *Store) sendSwaps(ctx context.Context, swaps []*Swap) error {
	start, applied := time.Now(), 0
	err := s.backend.Swap(ctx, swaps)
	for _, w := range swaps {
		if w.Applied {
			if applied++; w.New.State != idem.StateInFlight {
				s.watches.wake(w.New.ID())
			}
		}
	}
	if applied > 0 {
		s.meter.Synced(applied, time.Since(start))
		s.failure.Store(nil)
	}
	return err
}

func (s *Store) load(ctx context.Context, id ID) (*Row, error) { return loadWith(ctx, s.loads, id) }

// loadConfirmed is load, but returns a settled record only if a failover cannot take it back.
func (s *Store) loadConfirmed(ctx context.Context, id ID) (*Row, error) {
	cur, err := s.load(ctx, id)
	if err == nil && cur.Unconfirmed && cur.State.Settled() && cur.Live(cur.Now) {
		return loadWith(ctx, s.confirms, id)
	}
	return cur, err
}

func loadWith(ctx context.Context, b *batcher[*Row], id ID) (*Row, error) {
	row := RowFor(id)
	if err := b.do(ctx, row, 0); err != nil {
		return nil, err
	}
	return row, row.Err
}

// save sends a swap and waits for its outcome.
func (s *Store) save(w *Swap) error {
	if err := s.swaps.do(context.Background(), w, w.size()); !w.Applied {
		return err
	}
	return nil
}

// size counts the parts of a swap that can be large.
func (w *Swap) size() int { return len(w.New.Result.Body) + len(w.New.Checkpoint) + len(w.New.Steps) }

// Get implements idem.Store. Unlike a replay, it can show a result that a failover would take back.
func (s *Store) Get(ctx context.Context, scope, key string) (idem.Record, error) {
	if err := cmp.Or(idem.CheckIdentity(scope, key), s.awaitUndo(ctx, ID{scope, key})); err != nil {
		return idem.Record{}, err
	}
	cur, err := s.load(ctx, ID{scope, key})
	if err != nil || !cur.Live(cur.Now) {
		return idem.Record{}, cmp.Or(err, idem.ErrNotFound)
	}
	return cur.View(cur.Now), nil
}

// Indeterminate implements idem.Finder.
func (s *Store) Indeterminate(ctx context.Context) iter.Seq2[idem.Record, error] {
	return s.Find(ctx, idem.Query{State: idem.StateIndeterminate, WithResults: true})
}

// Find implements idem.Finder.
func (s *Store) Find(ctx context.Context, q idem.Query) iter.Seq2[idem.Record, error] {
	return func(yield func(idem.Record, error) bool) {
		if err := s.find(ctx, q, yield); err != nil {
			yield(idem.Record{}, err)
		}
	}
}

func (s *Store) find(ctx context.Context, q idem.Query, yield func(idem.Record, error) bool) error {
	if err := cmp.Or(q.Check(), s.usable(ctx)); err != nil {
		return err
	}
	if q.State == idem.StateQuarantined { // only an engine has these, and a backend might read every row to find none
		return nil
	}
	untilClose, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	yielded := 0
	for row, err := range s.backend.Search(untilClose, q) {
		if err == nil {
			err = row.Err
		}
		if err = cmp.Or(s.usable(ctx), err); err != nil {
			return err
		}
		if rec, ok := q.Select(&row.Stored, row.Now); ok {
			if yielded++; !yield(rec, nil) || yielded == q.Limit {
				break
			}
		}
	}
	return nil
}

// Horizon implements idem.Operable.
func (s *Store) Horizon(ctx context.Context) (idem.Horizon, error) {
	if err := s.usable(ctx); err != nil {
		return idem.Horizon{}, err
	}
	return s.backend.Horizon(ctx)
}

// Stats implements idem.Operable, and returns the counters even beside an error.
func (s *Store) Stats(ctx context.Context) (idem.Stats, error) {
	stats := s.meter.Stats()
	stats.Waiters = s.waiting.Waiters()
	err := s.usable(ctx)
	if err == nil {
		err = s.backend.Gauges(ctx, &stats)
	}
	return stats, err
}

// Health is Ready, since a backend has no trouble that spares most keys. An engine's
// Health reports more than its Ready.
func (s *Store) Health() error { return s.Ready() }

// Ready returns nil if the store takes new keys, and otherwise why not. It is for a
// readiness probe, and does no I/O: it reports any call to the server that has failed
// since the last write. The store then keeps trying one, so Ready recovers without traffic.
func (s *Store) Ready() error {
	err := s.admits()
	if failure := s.failure.Load(); err == nil && failure != nil {
		return *failure
	}
	return err
}

// probeEvery is the pause between the writes that look for the end of a failure.
const probeEvery = 500 * time.Millisecond

// noteFailure runs on a batcher's worker, which Close is still waiting for.
func (s *Store) noteFailure(err error) {
	if s.failure.Swap(&err) == nil {
		s.working.Go(func() {
			for ctxwait.Sleep(s.life, probeEvery) && s.failure.Load() != nil {
				_ = s.save(s.probe()) // which sets or clears the failure
			}
		})
	}
}

// probe returns a claim that expires as it is written, so that no call ever sees it.
// A read would not do: it works on a full disk, and without the standby.
func (s *Store) probe() *Swap {
	old, req := RowFor(ID{"idemkv", "health " + rand.Text()}), idem.Request{Fingerprint: idem.KeyOnly}
	old.Now, req.Scope, req.Key = unknownNow, old.Scope, old.Key
	next, _ := s.rules.Claim(nil, &req, idem.NewFence(), old.Now)
	next.LeaseUntil, next.ExpiresAt = old.Now, old.Now
	w := swapOf(old, &next)
	w.Restamp, w.Fresh = true, true
	return w
}

// Shutdown refuses new claims with idem.ErrClosed, waits until this process's attempts
// are settled or past their lease, and closes the store. Replays go on until then. If
// ctx ends first, Shutdown closes the store and returns ctx's error.
func (s *Store) Shutdown(ctx context.Context) error {
	s.draining.Store(true)
	return Drain(ctx, func() bool { return s.life.Err() == nil && s.hasOwners(ctx) }, s.Close)
}

// hasOwners asks the backend, because a token can be settled elsewhere.
func (s *Store) hasOwners(ctx context.Context) bool {
	for tok, ok := s.owned.anyLeased(); ok; tok, ok = s.owned.anyLeased() {
		cur, err := s.load(ctx, ID{tok.Scope(), tok.Key()})
		inFlight := err != nil || cur.Token() == tok && cur.StateAt(cur.Now) == idem.StateInFlight
		if inFlight || s.owned.take(tok).willReport { // asked after the load, during which it can be set
			return true
		}
		s.owned.forget(tok)
	}
	// A claim enters owned before it stops counting as a write, so owned is asked again.
	writing := s.writing.Load() > 0
	_, leased := s.owned.anyLeased()
	return writing || leased
}

// Close stops the store and closes its backend. Writes that are already queued finish;
// other calls get idem.ErrClosed. Attempts in flight keep their tokens. Close can be
// repeated and can race with any call.
func (s *Store) Close() error { return s.closed() }

func (s *Store) close() error {
	s.endLife()
	s.closing.Lock()
	if s.remote != nil {
		close(s.loads.queue)
		close(s.confirms.queue)
		close(s.swaps.queue)
	}
	s.closing.Unlock()
	s.working.Wait()
	return s.backend.Close()
}

// usable returns nil if a call with ctx should go ahead.
func (s *Store) usable(ctx context.Context) error {
	if s.life.Err() != nil {
		return idem.ErrClosed
	}
	return ctx.Err()
}

// admits returns nil if a claim may be written.
func (s *Store) admits() error {
	err := s.usable(context.Background())
	if err == nil && s.draining.Load() {
		return ErrShuttingDown
	}
	return err
}

// spawn runs work on a goroutine that Close waits for, unless Close has begun.
func (s *Store) spawn(work func()) bool {
	s.closing.RLock()
	defer s.closing.RUnlock()
	if s.life.Err() != nil {
		return false
	}
	s.working.Go(work)
	return true
}
