package idemkv

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/ctxwait"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
	"github.com/idemkv/idemkv/internal/storedir"
	"github.com/idemkv/idemkv/internal/storetime"
)

// An Engine is an embedded store. It is safe for concurrent use, and protects
// one process: replicas do not share it.
type Engine struct {
	driver.Shorthands // Complete, Fail, Release and Abandon

	opts    Options
	rules   Rules
	clock   storetime.Clock
	meter   *Meter
	dir     *storedir.Dir
	desc    storedir.Descriptor // as it was at Open
	keyring *crypt.Keyring      // nil unless the store is encrypted
	caches  *logdb.Caches
	shards  []shard
	opened  time.Time

	// Lock order: compacting, then reservations of keys (see operation), then a shard's
	// quarantining, then one of savedMu, spawning, a stripe's mutex and the clock's mutex.
	// A log's own locks come last: a stripe asks the log about packed entries under its mutex.
	compacting chan struct{} // held for a compaction; a channel, so that a context can end the wait

	savedMu   sync.Mutex
	saved     storedir.Descriptor // as it is on disk
	released  bool                // the directory is unlocked, so nothing may be written to it
	restoring bool                // the descriptor must not be written yet, since it would complete the store

	outage     atomic.Pointer[error] // set while the store heals
	untidy     atomic.Bool           // the last call of tidy failed, so maintain repeats it
	recoveries atomic.Uint64

	undoing    atomic.Int64    // cancelled claims that wait for the disk
	phase      atomic.Uint32   // phaseOpen, phaseDraining or phaseClosed
	life       context.Context // ends when Close begins
	endLife    context.CancelFunc
	background sync.WaitGroup
	spawning   sync.RWMutex // keeps spawn from adding to background once Close waits for it
	closeOnce  sync.Once
	closeErr   error

	_       [64]byte // keeps the counters below off the cache line of the read-only fields
	held    occupancy
	waiting driver.WaitingRoom
	stripes [index.Stripes]stripe
}

var (
	_ Batcher  = (*Engine)(nil)
	_ Operable = (*Engine)(nil)
	_ Portable = (*Engine)(nil)
)

// Open opens the store in dir, and creates it if dir is empty or missing.
func Open(dir string, opts Options) (*Engine, error) {
	e, retry, err := tryOpen(dir, opts)
	if retry {
		e, _, err = tryOpen(dir, opts)
	}
	if errors.Is(err, ErrDamaged) {
		err = fmt.Errorf("%w; see `idemkv repair`", err)
	} else if disk.IsFull(err) {
		err = fmt.Errorf("%w; opening can take %d MiB for each shard", err, maxReserve>>20)
	}
	if err != nil {
		return nil, openError(dir, err)
	}
	if !opts.ReadOnly {
		e.spawn(e.maintain)
	}
	if !opts.ReadOnly && !opts.tuning.manualCompaction {
		e.spawn(e.maintainIndex)
	}
	return e, nil
}

// Claim implements Store.
func (e *Engine) Claim(ctx context.Context, req Request) (claim Claim, err error) {
	if err = e.rules.CheckRequest(&req); err == nil {
		err = e.claim(ctx, &req, &claim)
	}
	e.meter.Claimed(&req, &claim.Record, err)
	e.clock.Show(&claim.Record)
	return claim, err
}

func (e *Engine) claim(ctx context.Context, req *Request, claim *Claim) error {
	var waiter driver.Waiter
	defer waiter.Leave()
	for {
		var op operation
		busy, err := e.beginClaim(ctx, &op, req, claim)
		switch {
		case busy != nil:
			err = ctxwait.For(ctx, busy)
		case err == nil:
			syncing := idem.StartPhase(ctx, idem.PhaseSync)
			err = e.finishClaim(ctx, &op, claim)
			syncing.Stop()
			return err
		case req.Wait > 0 && errors.Is(err, ErrInFlight):
			if left := waiter.Stay(&e.waiting, req.Wait); left > 0 {
				e.awaitChange(ctx, &op, min(left, claim.Record.LeaseUntil.Sub(e.clock.Now())))
				*claim, err = Claim{}, nil
			}
		}
		if err != nil {
			return err
		}
	}
}

// awaitChange blocks until the in-flight entry that op found is replaced, or for at most limit.
func (e *Engine) awaitChange(ctx context.Context, op *operation, limit time.Duration) {
	if replaced := op.stripe.Watch(op.old.Position); replaced != nil {
		defer idem.StartPhase(ctx, idem.PhaseWait).Stop()
		select {
		case <-replaced:
		case <-time.After(max(limit, time.Millisecond)):
		case <-e.life.Done():
		case <-ctx.Done():
		}
	}
}

// beginClaim refuses a claim or queues its write. If someone else holds the key, it
// returns a channel to wait on before trying again.
func (e *Engine) beginClaim(ctx context.Context, op *operation, req *Request, claim *Claim) (busy <-chan struct{}, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	op.route = e.routeOf(e.hashOf(req.Scope, req.Key))
	// Refusals take no reservation, so that retries of one key do not queue up. A key that has
	// a record is therefore loaded twice: to see if it refuses the claim, and then under the reservation.
	now := e.clock.Now()
	if recent := e.recent(op, req.Scope, req.Key); recent != nil {
		if err := recent.Refuse(req, now, &claim.Record); err != nil {
			claim.Record.Unshare()
			return nil, err
		}
	}
	w := newWorkspace()
	defer w.release()
	cur, busy, err := e.load(op, req.Scope, req.Key, index.ReserveIfAbsent, &w.Stored)
	if !op.reserved && busy == nil && err == nil {
		if err := cur.Refuse(req, now, &claim.Record); err != nil {
			return nil, err
		}
		cur, busy, err = e.load(op, req.Scope, req.Key, index.Reserve, &w.Stored)
	}
	if busy != nil || err != nil {
		return busy, err
	}

	now = e.now()
	if err := cur.Refuse(req, now, &claim.Record); err != nil {
		return nil, op.abort(err)
	}
	if op.takeOver = cur.Live(now); req.Scope == QuarantineScope && !op.takeOver {
		return nil, op.abort(fmt.Errorf("%w: the Scope %s is the store's own", ErrInvalid, QuarantineScope))
	}
	if err := e.admit(op); err != nil {
		return nil, e.giveUp(op, err)
	}
	e.rules.Acquire(&w.Stored, req, NewFence(), now)
	if err := e.write(op, w, now); err != nil {
		return nil, err
	}
	w.GrantTo(claim)
	return nil, nil
}

// finishClaim waits for a queued claim. If ctx ends first, nobody will run the
// effect, so the claim is undone before anyone else can see it.
func (e *Engine) finishClaim(ctx context.Context, op *operation, claim *Claim) error {
	err := op.ticket.Await(ctx)
	if err == nil {
		err = e.commit(op)
	} else {
		e.undoLater(*op)
	}
	if err != nil {
		*claim = Claim{}
	}
	return err
}

// Update implements Store. While the store cannot write, an update other than Renew keeps
// trying for the store's Lease, but at most 30 seconds. Close ends that.
func (e *Engine) Update(ctx context.Context, tok Token, u Update) (rec Record, err error) {
	var op operation
	if err = e.rules.CheckUpdate(tok, &u); err == nil {
		e.persevere(func() bool {
			op = operation{}
			err = e.change(ctx, &op, &rec, func() (<-chan struct{}, error) { return e.beginUpdate(&op, tok, &u, &rec) })
			return worthRetrying(&u, err)
		})
	}
	e.meter.Updated(tok, &u, &rec, op.queued, err)
	e.clock.Show(&rec)
	return rec, err
}

// beginUpdate is beginClaim for an update. One that changes nothing queues no write.
func (e *Engine) beginUpdate(op *operation, tok Token, u *Update, rec *Record) (busy <-chan struct{}, err error) {
	w := newWorkspace()
	defer w.release()
	op.route = e.routeOf(e.hashOf(tok.Scope(), tok.Key()))
	_, busy, err = e.load(op, tok.Scope(), tok.Key(), index.Reserve, &w.Stored)
	if busy != nil || err != nil {
		return busy, err
	}
	now := e.now()
	changed, err := e.rules.Apply(&w.Stored, tok, u, now)
	if changed {
		if err := e.admitUpdate(op, u, &w.Stored); err != nil {
			return nil, e.giveUp(op, err)
		}
	}
	return nil, e.save(op, w, changed, err, now, rec)
}

// Get implements Store. A quarantined record comes with ErrQuarantined.
func (e *Engine) Get(ctx context.Context, scope, key string) (Record, error) {
	if err := CheckIdentity(scope, key); err != nil {
		return Record{}, err
	}
	var stored Stored
	now := e.now()
	cur, err := e.read(ctx, scope, key, &stored)
	if err != nil {
		return Record{}, err
	}
	if !cur.Live(now) {
		return Record{}, ErrNotFound
	}
	rec := cur.View(now)
	if rec.State == StateQuarantined {
		err = cur.Refuse(&Request{Fingerprint: KeyOnly}, now, &rec)
	}
	e.clock.Show(&rec)
	return rec, err
}

// Erase implements Operable. The old bytes leave the disk when compaction reaches
// them; Compact does that now.
func (e *Engine) Erase(ctx context.Context, scope, key, reason string) (rec Record, err error) {
	if err := errors.Join(idem.CheckErasure(scope, key, reason), ctx.Err()); err != nil {
		return rec, err
	}
	op := operation{route: e.routeOf(e.hashOf(scope, key))}
	err = e.change(ctx, &op, &rec, func() (<-chan struct{}, error) {
		var w workspace
		cur, busy, err := e.load(&op, scope, key, index.Reserve, &w.Stored)
		if busy != nil || err != nil {
			return busy, err
		}
		now := e.clock.Now()
		var changed bool
		w.Stored, changed, err = e.rules.Erase(cur, now)
		return nil, e.save(&op, &w, changed, err, now, &rec)
	})
	if err == nil {
		e.meter.Erased(&rec, reason)
	}
	e.clock.Show(&rec)
	return rec, err
}
