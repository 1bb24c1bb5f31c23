package pgstore

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// A Store keeps records in PostgreSQL. It is safe for concurrent use, and any
// number of processes can open the same one.
type Store struct {
	opts  Options
	rules idem.Rules
	meter *driver.Meter
	// callers serves DoTx, and is the pattern for the link, which serves the rest.
	callers *pgxpool.Pool
	link    atomic.Pointer[link]

	names      *strings.Replacer
	statements sync.Map // shape to *statement
	loadWhole  string
	loadOne    string
	lockSeed   uint64

	// Open learns these from the database; see session.go.
	describes  bool   // the link uses the query mode cache_describe in place of the pool's
	overrides  []step // start each transaction on the link
	prefersLZ4 bool

	lanes   lanes
	owned   ownedRows
	watches watches
	undoing sync.Map // identity to a channel that is closed when a cancelled claim is undone

	replicated   atomic.Pointer[watermark]
	lastWasRetry atomic.Bool

	life      context.Context // ends when Close begins
	endLife   context.CancelFunc
	closing   sync.RWMutex // orders additions to the queue and to working before their end
	working   sync.WaitGroup
	closeOnce sync.Once
}

var (
	_ idem.Batcher  = (*Store)(nil)
	_ idem.Operable = (*Store)(nil)
)

// Open opens the store in pool's database, and creates or migrates its tables.
// Any number of replicas can do so at once. Close the store before the pool.
func Open(ctx context.Context, pool *pgxpool.Pool, opts Options) (*Store, error) {
	if pool == nil {
		return nil, fmt.Errorf("%w: the pool is nil", idem.ErrInvalid)
	}
	rules, err := opts.resolve()
	if err != nil {
		return nil, err
	}
	names, err := namesIn(opts.Schema)
	if err != nil {
		return nil, err
	}
	s := &Store{
		opts: opts, rules: rules, meter: driver.NewMeter(opts.Observer), callers: pool, names: names,
		loadWhole: names.Replace(loadSQL(withPayload)), loadOne: names.Replace(loadOneSQL),
		lockSeed: xxh3.HashString(names.Replace("{schema}")),
		lanes:    lanes{queue: make(chan *job, queueLength), answered: make(chan struct{}, 1)},
	}

	if err := s.connect(ctx); err != nil {
		return nil, err
	}
	if err = s.adaptToSession(ctx); err == nil {
		err = s.prepareDatabase(ctx)
	}
	if err == nil {
		err = s.noteRetention(ctx)
	}
	if err != nil {
		s.link.Load().close()
		return nil, err
	}

	s.life, s.endLife = context.WithCancel(context.Background())
	// One connection is the witness, and one is left for the background if there are enough.
	for range max(opts.Connections-2, 1) {
		s.spawn(s.runLane)
	}
	s.spawn(s.monitor)
	if !opts.Tool {
		s.spawn(s.maintain)
	}
	return s, nil
}

// Close stops the store and closes its own connections. Writes that are already
// queued finish; other calls get idem.ErrClosed. Attempts in flight keep their
// tokens. Close can be repeated and can race with any call.
func (s *Store) Close() error {
	s.closeOnce.Do(func() {
		s.endLife()
		s.closing.Lock()
		close(s.lanes.queue)
		s.closing.Unlock()
		s.working.Wait()
		s.link.Load().close()
	})
	return nil
}

// Get implements idem.Store. It only reads, so unlike a replay it can show a
// result that the synchronous standby lacks.
func (s *Store) Get(ctx context.Context, scope, key string) (idem.Record, error) {
	id := identity{scope, key}
	if err := idem.CheckIdentity(scope, key); err != nil {
		return idem.Record{}, err
	}
	if err := s.awaitUndo(ctx, id); err != nil {
		return idem.Record{}, err
	}
	cur, err := s.load(ctx, id)
	if err != nil {
		return idem.Record{}, err
	}
	if !cur.Live(cur.seenAt) {
		return idem.Record{}, idem.ErrNotFound
	}
	return cur.View(cur.seenAt), nil
}

// usable returns nil if a call with ctx should go ahead.
func (s *Store) usable(ctx context.Context) error {
	if s.life.Err() != nil {
		return idem.ErrClosed
	}
	return ctx.Err()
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

// clock returns the argument behind {now}, which is NULL for the database's clock.
func (s *Store) clock() pgtype.Timestamptz {
	if s.opts.Now == nil {
		return pgtype.Timestamptz{}
	}
	return timestamp(s.opts.Now())
}

// lockOf returns a key's advisory lock. Locks only keep writes from waiting, and
// revisions keep them right, so a collision can at worst make a key look busy.
func (s *Store) lockOf(id identity) int64 {
	return int64(xxh3.HashStringSeed(id.key, xxh3.HashStringSeed(id.scope, s.lockSeed)))
}
