package idemkv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// An operation takes one call through the index and the log:
//
//	load    reserves the key's hash and finds its entry
//	write   queues the next entry in the log
//	commit  waits for the sync, points the index at the entry, and ends the reservation
//
// Between load and commit, everyone else who wants the key waits. So of
// simultaneous claims one wins, and nobody sees an entry that a crash could take back.
//
// A writer reads the clock while it holds the key. A reader reads it before load.
// Otherwise it could find a lease lapsed that was renewed after it had loaded the entry.
//
// A reservation lasts for one sync (but see undo). Its holder never waits for another
// reservation, so there is no deadlock.
type operation struct {
	route
	reserved bool
	old      logdb.Ref // the key's entry, if it has one
	oldEntry []byte    // that entry's bytes, if it is pinned
	takeOver bool

	// What admit and admitUpdate have counted for it, until discharge.
	admitted    bool
	resultBytes int64

	queued bool
	entry  logdb.Entry
	ticket logdb.Ticket
}

// A workspace is where an operation turns a key's record into the next one. It comes from a pool,
// whose memory is likely to be in the CPU cache. A caller's stack is not, after hundreds of others have run.
type workspace struct {
	Stored
	meta logdb.Meta
	head []byte // for encodeEntry

	requestIDs [1]string // backs RequestIDs in describe, so that a record with one ID needs no allocation
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

func newWorkspace() *workspace { return workspaces.Get().(*workspace) }

func (w *workspace) release() {
	w.Stored = Stored{} // the caller may now own its slices
	workspaces.Put(w)
}

// recent returns the key's record if it was read lately and the store is usable. The record is read-only.
func (e *Engine) recent(op *operation, scope, key string) *Stored {
	if s := op.stripe.Recent(op.hash); s != nil && s.Key == key && s.Scope == scope && e.usable() == nil {
		return s
	}
	return nil
}

// usualCandidates is how many candidates of a lookup fit on the stack. A key rarely has more than one.
const usualCandidates = 4

// load decodes the key's record, even an expired one, into *into and returns that. The record shares
// no writable memory with the store. If there is none, load returns nil and sets into.State to StateFree.
// If someone else holds the key, it returns a channel to wait on instead.
//
// It may reserve the key whatever the intent, so the caller must end with abort or commit.
func (e *Engine) load(op *operation, scope, key string, intent index.Intent, into *Stored) (cur *Stored, busy <-chan struct{}, err error) {
	for {
		var space [usualCandidates]index.Candidate
		found, busy := op.stripe.Lookup(op.hash, intent, space[:0])
		if op.reserved = found.Reserved; busy != nil {
			busy, err = e.unlessFailed(busy)
			return nil, busy, err
		}
		cur, err = e.choose(op, &found, scope, key, into)
		if errors.Is(err, errUnsure) {
			intent = index.Reserve
			continue
		}
		if errors.Is(err, logdb.ErrDropped) || errors.Is(err, errLookAgain) {
			_ = op.abort(nil)
			continue // it was moved or quarantined since the lookup
		}
		if err == nil {
			err = e.usable()
		}
		if err != nil {
			return nil, nil, op.abort(unavailable(err))
		}
		if cur == nil {
			into.State = StateFree // confirm may have decoded an outlived entry into it
		}
		return cur, nil, nil
	}
}

// unlessFailed returns busy, or an error if the store is healing, so that nobody waits out an outage.
func (e *Engine) unlessFailed(busy <-chan struct{}) (<-chan struct{}, error) {
	if err := e.failure(); err != nil {
		return nil, err
	}
	return busy, nil
}

var (
	errLookAgain = errors.New("the index has changed")
	errUnsure    = errors.New("only a reservation shows that the key has no entry")
)

// choose returns the key's record: from the stripe's table, or else from the packs, or else a
// stand-in with the key's hash (see quarantine.go).
func (e *Engine) choose(op *operation, found *index.Found, scope, key string, into *Stored) (*Stored, error) {
	op.old, op.oldEntry = logdb.Ref{}, nil
	cur, err := e.confirm(op, found.Candidates, false, scope, key, into)
	if cur != nil || err != nil {
		return cur, err
	}
	if found.MaybePacked {
		packed, err := op.shard.packedCandidates(op.hash, found.Candidates)
		if err == nil {
			cur, err = e.confirm(op, packed, true, scope, key, into)
		}
		if cur != nil || err != nil {
			return cur, err
		}
		if !op.reserved {
			return nil, errUnsure
		}
	}
	return e.adoptNameless(op, found.Candidates, scope, key, into), nil
}

// confirm picks the key's own entry from those that share its hash.
func (e *Engine) confirm(op *operation, candidates []index.Candidate, packed bool, scope, key string, into *Stored) (*Stored, error) {
	for _, c := range candidates {
		entry := c.Pinned
		if entry == nil {
			var err error
			entry, err = op.shard.log.Read(c.Position)
			if op.reserved && errors.Is(err, logdb.ErrDropped) {
				continue // compaction cannot move a reserved key's entry, so this is another key's
			}
			if errors.Is(err, ErrDamaged) {
				err = cmp.Or(e.quarantineEntry(op.route, c.Position, err), errLookAgain)
			}
			if err != nil {
				return nil, err
			}
		}
		if !hasIdentity(entry, scope, key) {
			continue
		}
		if err := decodeEntry(entry, into); err != nil {
			return nil, err
		}
		if packed && !into.Live(timeOf(op.shard.log.Latest())) {
			continue // it is outlived; see packing.go
		}
		op.old, op.oldEntry = logdb.Ref{Position: c.Position, Size: len(entry)}, c.Pinned
		if c.Pinned != nil {
			// The checkpoint is the only part of a pinned entry that a caller could write to.
			into.Checkpoint = slices.Clone(into.Checkpoint)
		} else if !op.reserved && op.stripe.WorthRemembering(op.hash) &&
			op.stripe.Remember(op.hash, c.Position, new(*into), decodedSize(entry, into), func() bool { return packed && op.shard.holdsPackedRecord(c.Position, into) }) {
			into.Unshare()
		}
		return into, nil
	}
	return nil, nil
}

// read is load for a caller that will not write.
func (e *Engine) read(ctx context.Context, scope, key string, into *Stored) (*Stored, error) {
	op := operation{route: e.routeOf(e.hashOf(scope, key))}
	err := ctx.Err()
	if recent := e.recent(&op, scope, key); recent != nil && err == nil {
		*into = *recent
		into.Unshare()
		return into, nil
	}
	for err == nil {
		cur, busy, loadErr := e.load(&op, scope, key, index.Read, into)
		if busy == nil {
			return cur, op.abort(loadErr)
		}
		err = ctxwait.For(ctx, busy)
	}
	return nil, err
}

// abort ends the reservation without a change, and returns err.
func (op *operation) abort(err error) error {
	if op.reserved {
		op.reserved = false
		op.stripe.Release(op.hash)
	}
	return err
}

// save queues next if Rules.Apply or Rules.Erase changed it, and otherwise returns their refusal.
func (e *Engine) save(op *operation, next *workspace, changed bool, refusal error, now time.Time, rec *Record) error {
	if !changed {
		*rec = next.Record
		return op.abort(refusal)
	}
	if err := e.write(op, next, now); err != nil {
		return err
	}
	if *rec = next.Record; rec.Quarantined {
		rec.State = next.StateAt(now)
	}
	return nil
}

// write queues next in the place of the key's present record.
func (e *Engine) write(op *operation, next *workspace, now time.Time) error {
	next.meta = e.metaOf(&next.Stored, op.hash, next.meta.Labels[:0])
	return e.enqueue(op, encodeEntry(&next.Stored, &next.head), &next.meta, now.UnixNano())
}

// enqueue is write for an entry that is already encoded. If meta is nil, the log has to decode the entry.
func (e *Engine) enqueue(op *operation, entry logdb.Entry, meta *logdb.Meta, now int64) (err error) {
	if op.ticket, err = op.shard.log.Append(entry, meta, op.old, now); err != nil {
		return e.giveUp(op, err)
	}
	op.queued, op.entry = true, entry
	return nil
}

// giveUp is abort for an operation whose write was refused or has failed.
func (e *Engine) giveUp(op *operation, err error) error {
	if op.admitted && op.old.Position == 0 {
		e.held.records.Add(-1)
	}
	e.discharge(op)
	return op.abort(unavailable(err))
}

// commit waits until a queued write is durable, points the index at it, and ends the reservation.
func (e *Engine) commit(op *operation) error {
	if err := op.ticket.Wait(); err != nil {
		return e.giveUp(op, err)
	}
	change := index.Change{From: op.old.Position, To: op.ticket.Position}
	switch state := stateOfEntry(op.entry.Head); {
	case state == StateFree:
		change.To = 0
		e.held.records.Add(-1)
	case !state.Settled():
		change.Pinned = op.entry.Head // an open record has no body
	}
	op.reserved = false
	if op.stripe.Commit(op.hash, change) {
		e.held.records.Add(1) // the old entry was packed, so the record is new to the table
	}
	e.discharge(op)
	return nil
}

// change runs begin until it gets the key, and commits what it queued. ctx is only for
// its trace, because a report on an effect must not be lost to a cancellation.
func (e *Engine) change(ctx context.Context, op *operation, rec *Record, begin func() (busy <-chan struct{}, err error)) error {
	for {
		busy, err := begin()
		switch {
		case busy != nil:
			<-busy
		case op.queued:
			syncing := idem.StartPhase(ctx, idem.PhaseSync)
			err = e.finishChange(op, rec)
			syncing.Stop()
			return err
		default:
			return err
		}
	}
}

func (e *Engine) finishChange(op *operation, rec *Record) error {
	err := e.commit(op)
	if err != nil {
		*rec = Record{}
	}
	return err
}

// undoLater is undo for a caller that cannot wait for the disk.
func (e *Engine) undoLater(op operation) {
	e.undoing.Add(1)
	undo := func() {
		defer e.undoing.Add(-1)
		e.undo(&op)
	}
	if !e.spawn(undo) {
		undo()
	}
}

// undo cancels a queued claim. Under the same reservation it appends the entry that a take-over
// replaced, or else a tombstone. If the store does not heal in time for that write, the claim
// stands until its lease runs out.
func (e *Engine) undo(op *operation) {
	var former logdb.Entry
	if op.takeOver {
		former.Head = op.oldEntry
	}
	if op.ticket.Wait() == nil {
		claimed := logdb.Ref{Position: op.ticket.Position, Size: op.entry.Size()}
		e.persevere(func() bool {
			ticket, err := op.shard.log.Append(former, nil, claimed, e.clock.Nanos())
			if err == nil && ticket.Wait() == nil {
				op.entry, op.ticket = former, ticket
				return false
			}
			op.stripe.Wake(op.hash) // those who want the key get the failure, and do not wait for the healing
			return true
		})
	}
	_ = e.commit(op) // the caller has returned, and Health reports a failure
}

// unavailable wraps a storage error in ErrUnavailable. ErrClosed and a context's errors stay as they are.
func unavailable(err error) error {
	switch {
	case err == nil, errors.Is(err, ErrUnavailable), errors.Is(err, ErrClosed),
		errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return err
	case errors.Is(err, logdb.ErrClosed):
		return ErrClosed
	}
	return fmt.Errorf("%w: %w", ErrUnavailable, err)
}

// openError makes a failure of Open, Restore or Repair match one of the documented errors.
func openError(dir string, err error) error {
	for _, kind := range []error{ErrInvalid, ErrInUse, ErrNotStore, ErrNewerFormat, ErrPartialCopy, ErrEncryptionKey, ErrUnavailable, context.Canceled, context.DeadlineExceeded} {
		if errors.Is(err, kind) {
			return err
		}
	}
	if errors.Is(err, disk.ErrLocked) {
		return fmt.Errorf("%w: %s is open in this or another process", ErrInUse, dir)
	}
	return fmt.Errorf("%w: opening %s: %w", ErrUnavailable, dir, err)
}
