// Package driver makes a whole idempotency store out of a [Backend], which only has to
// load records and swap them conditionally. Package memstore is the shortest example.
//
// [Store] loads a row, applies the rules of package idem to it, and asks the backend to
// write the answer if the row's revision is still the one that it loaded. If not, it
// starts again. A new key, and an attempt that this process owns, need no load.
//
// Store also waits for duplicates, undoes claims that nobody will run, repeats updates
// through an outage, groups concurrent calls, and keeps the counters. The backend owns
// its storage, durability, clock and searches, and removes expired records.
package driver

import (
	"context"
	"errors"
	"iter"
	"math/rand/v2"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// A Backend is the storage under a Store. It must be safe for concurrent use. Its
// errors must match idem.ErrUnavailable, and quote no key or result.
type Backend interface {
	// Load fills in rows, which come with only Scope and Key. A key without a record
	// gets only Now. A read that fails is an error, and never a missing record.
	Load(ctx context.Context, rows []*Row) error
	// Swap writes each swap that Fits the key's present row, atomically for that key and
	// across all processes. It calls Stamp on those, and returns once they are durable.
	// It may also pass over a key that is busy. An error is about the swaps that are not Applied.
	Swap(ctx context.Context, swaps []*Swap) error
	// Search yields, once each, the rows that may match q. The Store drops those that do
	// not. The loop's body can call the backend.
	Search(ctx context.Context, q idem.Query) iter.Seq2[*Row, error]
	// Horizon tells how far back a missing record proves anything.
	Horizon(ctx context.Context) (idem.Horizon, error)
	// Gauges adds to stats what only the backend knows: all gauges but Waiters, and Expired unless it is a Sweeper.
	Gauges(ctx context.Context, stats *idem.Stats) error
	// Close is called once, when no Load or Swap is running.
	Close() error
}

// A Remote is a Backend on a server that other processes share. Its Store groups
// concurrent calls into one Load or Swap, and polls for the keys that claims wait on.
// Apart from that and from a Sweeper's sweeps, a Store starts no goroutine of its own.
type Remote interface {
	Backend
	// Limits is asked once.
	Limits() Limits
	// Confirm is Load for rows that came back Unconfirmed. It returns only once a failover
	// can no longer take back what it has read.
	Confirm(ctx context.Context, rows []*Row) error
	// Quiesce returns nil if no earlier Swap of a key can still take effect, as one
	// whose connection was lost may.
	Quiesce(ctx context.Context, id ID) error
}

// Limits tell a Store how to use a Remote. The defaults are one call of one item, and a second.
type Limits struct {
	// Writers is how many calls of Swap may run at once, and likewise of Load.
	Writers int
	// Group is the most rows or swaps in one such call.
	Group int
	// Timeout is how long a call may queue, and how long any update is tried. The
	// Remote bounds its own calls.
	Timeout time.Duration
	// StaleLoads says that a deposed primary can answer a Load, but not a Confirm. An update is
	// then refused only on the word of Confirm.
	StaleLoads bool
}

// A Failure is an error of a backend that knows more than that it failed. After any
// other error, a swap may have been written, and another try may succeed.
type Failure struct {
	Err error
	// NotWritten is set if no swap can have taken effect, and Permanent if a restart or
	// a failover would not help.
	NotWritten, Permanent bool
}

// Error returns the text of f.Err.
func (f *Failure) Error() string { return f.Err.Error() }

// Unwrap returns f.Err.
func (f *Failure) Unwrap() error { return f.Err }

// inDoubt reports whether a swap that ended with err may have been written.
func inDoubt(err error) bool {
	f, ok := errors.AsType[*Failure](err)
	return errors.Is(err, idem.ErrUnavailable) && (!ok || !f.NotWritten)
}

func isTransient(err error) bool {
	f, ok := errors.AsType[*Failure](err)
	return errors.Is(err, idem.ErrUnavailable) && !errors.Is(err, idem.ErrDamaged) && (!ok || !f.Permanent)
}

// An ID names a record.
type ID struct{ Scope, Key string }

// A Row is a key's record at one moment. Without a record, its State is idem.StateFree.
type Row struct {
	idem.Stored
	// Revision is new with each write, and zero without a record. It is random rather
	// than counted, so that it recurs neither when a key is reused nor after a failover.
	Revision int64
	// Now is the backend's time when it read or wrote the row.
	Now time.Time
	// Unconfirmed is set by a Remote if a failover could still take the row back.
	Unconfirmed bool
	// Err fails the call for this row alone, as for one that is damaged.
	Err error
}

// unknownNow stands for the backend's time in a rule that runs before any load. Stamp
// moves the rule's times to the real one.
var unknownNow = time.Unix(0, 0)

// RowFor returns the row of a key without a record, ready for Load.
func RowFor(id ID) *Row {
	return &Row{Stored: idem.Stored{Record: idem.Record{Scope: id.Scope, Key: id.Key}}}
}

// ID returns the row's scope and key.
func (r *Row) ID() ID { return ID{r.Scope, r.Key} }

// Clone returns a copy that shares no slice with r.
func (r *Row) Clone() *Row {
	own := *r
	own.Unshare()
	return &own
}

// A Swap replaces one revision of a key's row with what a rule made of it, or deletes
// the row if New.State is idem.StateFree.
//
// The rule ran at Old.Now, before the write. To save a round trip for the clock, the
// backend moves the new times to the moment of the write, as Stamp does. Only expiry
// could have changed the rule's answer in between, so Fits checks that too.
type Swap struct {
	Old *Row
	New Row
	// Restamp takes UpdatedAt from the backend's clock, and Fresh takes CreatedAt too.
	Restamp, Fresh bool
	// Applied is set by Stamp. A backend clears it if the commit then fails.
	Applied bool
}

func swapOf(old *Row, next *idem.Stored) *Swap {
	return &Swap{Old: old, New: Row{Stored: *next, Revision: rand.Int64() | 1}}
}

// updateOf is swapOf for the answer of Rules.Update. An investigation that is taken
// back gives the record its earlier times, and those are written as they are.
func updateOf(old *Row, next *idem.Stored) *Swap {
	w := swapOf(old, next)
	w.Restamp = next.Attempt == old.Attempt
	return w
}

// WhileLive reports whether the swap must miss if the record has expired since it was read.
func (w *Swap) WhileLive() bool { return w.Old.Live(w.Old.Now) }

// Fits reports whether the swap applies to a key that has this revision at now.
func (w *Swap) Fits(revision int64, now time.Time) bool {
	return revision == w.Old.Revision && (!w.WhileLive() || w.Old.Live(now))
}

// Until returns the time from New.UpdatedAt to one of its deadlines. It is rounded up
// to a microsecond, which databases can store.
func (w *Swap) Until(deadline time.Time) time.Duration {
	return (deadline.Sub(w.New.UpdatedAt) + time.Microsecond - 1).Truncate(time.Microsecond)
}

// Stamp marks the swap as applied, and gives New the times of a write at now.
func (w *Swap) Stamp(now time.Time) {
	w.Applied, w.New.Now = true, now
	if !w.Restamp {
		return
	}
	for _, deadline := range []*time.Time{&w.New.LeaseUntil, &w.New.ExpiresAt} {
		if !deadline.IsZero() {
			*deadline = now.Add(w.Until(*deadline))
		}
	}
	if w.New.UpdatedAt = now; w.Fresh {
		w.New.CreatedAt = now
	}
}
