package driver_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/storetest"
)

// A fault is what becomes of one call to a server.
type fault int

const (
	none        fault = iota
	refused           // it is known not to have arrived
	lostRequest       // it did not arrive, and the caller cannot tell
	lostAnswer        // it took effect, and the caller cannot tell
	delayed           // the caller gave up, and a swap takes effect after the next one
)

var errLost = fmt.Errorf("%w: the connection was lost", idem.ErrUnavailable)

func (f fault) err() error {
	switch f {
	case none:
		return nil
	case refused:
		return &driver.Failure{Err: errLost, NotWritten: true}
	}
	return errLost
}

// A server holds the rows that several remotes share.
type server struct {
	mu      sync.Mutex
	rows    map[driver.ID]*driver.Row
	late    []*driver.Swap
	since   time.Time
	faultOf func(isSwap bool) fault // called under mu; may be nil
}

func newServer() *server { return &server{rows: map[driver.ID]*driver.Row{}} }

func (s *server) inject(faultOf func(isSwap bool) fault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.faultOf = faultOf
}

func (s *server) faultLocked(isSwap bool) fault {
	if s.faultOf == nil {
		return none
	}
	return s.faultOf(isSwap)
}

// A remote is one process's driver.Remote. It has every row confirmed before a replay.
type remote struct {
	*server
	now       func() time.Time
	retention time.Duration
}

func (s *server) connect(opts driver.Options) *remote {
	_, _ = opts.Resolve() // driver.New reports the error
	r := &remote{server: s, now: opts.Now, retention: opts.Retention}
	if r.now == nil {
		r.now = time.Now
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.since.IsZero() {
		s.since = r.now()
	}
	return r
}

func open(t *testing.T, backend driver.Backend, opts driver.Options) *driver.Store {
	t.Helper()
	store, err := driver.New(backend, opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func (r *remote) Limits() driver.Limits {
	return driver.Limits{Writers: 2, Group: 8, Timeout: time.Minute}
}

func (r *remote) Load(_ context.Context, rows []*driver.Row) error    { return r.read(rows, true) }
func (r *remote) Confirm(_ context.Context, rows []*driver.Row) error { return r.read(rows, false) }

func (r *remote) read(rows []*driver.Row, unconfirmed bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if f := r.faultLocked(false); f != none {
		return f.err()
	}
	for _, row := range rows {
		if stored := r.rows[row.ID()]; stored != nil {
			*row = *stored.Clone()
		}
		row.Now, row.Unconfirmed = r.now(), unconfirmed
	}
	return nil
}

func (r *remote) Swap(_ context.Context, swaps []*driver.Swap) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	f, late := r.faultLocked(true), r.late
	r.late = nil
	for _, w := range swaps {
		switch f {
		case none, lostAnswer:
			r.writeLocked(w)
			w.Applied = w.Applied && f == none
		case delayed:
			sent := *w
			sent.Old, sent.New = w.Old.Clone(), *w.New.Clone()
			r.late = append(r.late, &sent)
		}
	}
	r.writeLocked(late...)
	return f.err()
}

func (r *remote) writeLocked(swaps ...*driver.Swap) {
	for _, w := range swaps {
		id, now, revision := w.New.ID(), r.now(), int64(0)
		if stored := r.rows[id]; stored != nil {
			revision = stored.Revision
		}
		if !w.Fits(revision, now) {
			continue
		}
		if w.Stamp(now); w.New.State == idem.StateFree {
			delete(r.rows, id)
		} else {
			r.rows[id] = w.New.Clone()
		}
	}
}

func (r *remote) Quiesce(context.Context, driver.ID) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if f := r.faultLocked(false); f != none {
		return f.err()
	}
	r.writeLocked(r.late...)
	r.late = nil
	return nil
}

func (r *remote) Search(context.Context, idem.Query) iter.Seq2[*driver.Row, error] {
	r.mu.Lock()
	defer r.mu.Unlock()
	rows, now := slices.Collect(maps.Values(r.rows)), r.now()
	return func(yield func(*driver.Row, error) bool) {
		for _, row := range rows {
			own := row.Clone()
			if own.Now = now; !yield(own, nil) {
				return
			}
		}
	}
}

func (r *remote) Horizon(context.Context) (idem.Horizon, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if retained := r.now().Add(-r.retention); retained.After(r.since) {
		r.since = retained
	}
	return idem.Horizon{Since: r.since}, nil
}

func (r *remote) Gauges(_ context.Context, stats *idem.Stats) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	stats.Records = int64(len(r.rows))
	for _, row := range r.rows {
		stats.CountOpen(&row.Stored, r.now())
	}
	return nil
}

func (r *remote) Close() error {
	_, err := r.Horizon(context.Background())
	return err
}

func request(key string) idem.Request {
	return idem.Request{Scope: "shop", Key: key, Fingerprint: idem.FingerprintOf([]byte(key))}
}

func TestConformanceOfRemote(t *testing.T) {
	storetest.Run(t, func(*testing.T) storetest.Opener {
		srv := newServer()
		return func(c storetest.Config) (storetest.Store, error) { return driver.New(srv.connect(c), c) }
	})
}

// randomFaults spoils one call in five, and now and then refuses ten in a row.
func randomFaults(seed uint64) func(bool) fault {
	random, outage := rand.New(rand.NewPCG(seed, 0)), 0
	return func(bool) fault {
		switch n := random.IntN(100); {
		case outage > 0:
			outage--
			return refused
		case n == 0:
			outage = 10
		case n <= 20:
			return refused + fault(n%4)
		}
		return none
	}
}

// The lease outlasts the test, so a claim that nobody owns would keep its key from ever
// being paid, and fail the test by its deadline. The seed fixes the faults, not the schedule.
func TestEachEffectRunsOnceThroughFaults(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			srv, opts := newServer(), driver.Options{Lease: time.Hour}
			replicas := []*driver.Store{open(t, srv.connect(opts), opts), open(t, srv.connect(opts), opts)}
			srv.inject(randomFaults(seed))

			var effects [40]atomic.Int64
			var callers sync.WaitGroup
			for i := range 4 * len(effects) {
				callers.Go(func() {
					random, key := rand.New(rand.NewPCG(seed, uint64(i))), i%len(effects)
					res, err := payUntilAnswered(ctx, replicas, random, fmt.Sprint(key), &effects[key])
					assert.NoError(t, err)
					assert.Equal(t, fmt.Sprint(key), string(res.Body))
				})
			}
			callers.Wait()

			srv.inject(nil)
			for key := range effects {
				assert.EqualValues(t, 1, effects[key].Load(), "effects of key %d", key)
				rec, err := replicas[0].Get(ctx, "shop", fmt.Sprint(key))
				require.NoError(t, err)
				assert.Equal(t, idem.StateCompleted, rec.State)
			}
			for _, store := range replicas {
				assert.NoError(t, store.Shutdown(ctx))
			}
		})
	}
}

var errNotNow = errors.New("not now")

// payUntilAnswered retries on any replica. Some tries are cancelled, and some release the key.
func payUntilAnswered(ctx context.Context, replicas []*driver.Store, random *rand.Rand, key string, effects *atomic.Int64) (idem.Result, error) {
	req := request(key)
	req.Wait = 50 * time.Millisecond
	for {
		try, cancel := context.WithCancel(ctx)
		if random.IntN(3) == 0 {
			time.AfterFunc(time.Duration(random.IntN(500))*time.Microsecond, cancel)
		}
		res, _, err := idem.Do(try, replicas[random.IntN(len(replicas))], req, func(_ context.Context, a *idem.Attempt) (idem.Result, error) {
			if random.IntN(3) == 0 {
				return idem.Result{}, a.Release(errNotNow)
			}
			effects.Add(1)
			return idem.Result{Body: []byte(key)}, nil
		})
		cancel()
		passing := []error{errNotNow, context.Canceled, idem.ErrUnavailable, idem.ErrInFlight}
		if ctx.Err() != nil || !slices.ContainsFunc(passing, func(kind error) bool { return errors.Is(err, kind) }) {
			return res, err
		}
	}
}

func TestCloseRacesWithFailingCalls(t *testing.T) {
	for seed := range uint64(50) {
		srv := newServer()
		store := open(t, srv.connect(driver.Options{}), driver.Options{})
		srv.inject(randomFaults(seed))
		var effects [4]atomic.Int64
		var callers sync.WaitGroup
		for i := range 16 {
			callers.Go(func() {
				random, key := rand.New(rand.NewPCG(seed, uint64(i))), i%len(effects)
				_, _ = payUntilAnswered(t.Context(), []*driver.Store{store}, random, fmt.Sprint(key), &effects[key])
				assert.NoError(t, store.Close())
				assert.LessOrEqual(t, effects[key].Load(), int64(1))
			})
		}
		callers.Wait()
		assert.ErrorIs(t, store.Health(), idem.ErrClosed)
	}
}

// A deposed remote has seen no write, and only its Confirm reaches the new primary.
type deposed struct{ *remote }

func (d deposed) Limits() driver.Limits { return driver.Limits{StaleLoads: true} }

func (d deposed) Load(_ context.Context, rows []*driver.Row) error {
	for _, row := range rows {
		row.Now = d.now()
	}
	return nil
}

func TestAStaleLoadDoesNotCostAnOutcome(t *testing.T) {
	s := newServer()
	claim, err := open(t, s.connect(driver.Options{}), driver.Options{}).Claim(t.Context(), idem.Request{Scope: "s", Key: "k", Fingerprint: idem.KeyOnly})
	require.NoError(t, err)
	other := open(t, deposed{s.connect(driver.Options{})}, driver.Options{})
	require.NoError(t, other.Complete(t.Context(), claim.Token, idem.Result{}))
}
