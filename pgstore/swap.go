package pgstore

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// A write is a swap with its key's advisory lock.
type write struct {
	*driver.Swap
	lock int64
}

func (db *database) writeOf(w *driver.Swap) write { return write{w, db.lockOf(w.New.ID())} }

func (w write) action() action {
	switch {
	case w.Old.State == idem.StateFree && w.Restamp:
		return insert
	case w.Old.State == idem.StateFree:
		return adopt
	case w.New.State == idem.StateFree:
		return remove
	case w.New.Fence == w.Old.Fence:
		return amend
	}
	return replace
}

// compressedFrom is about the size above which PostgreSQL compresses a row.
const compressedFrom = 2000

// byIndex has the statements for many writes planned once, as loops over the
// primary key. A plan made while the table was small would read all of it.
var byIndex = command(`SELECT set_config('plan_cache_mode', 'force_generic_plan', true), set_config('enable_seqscan', 'off', true),
	set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true), set_config('jit', 'off', true)`)

// Swap writes a group in one transaction, with a statement for each action in it.
func (db *database) Swap(ctx context.Context, swaps []*driver.Swap) error {
	var byAction [actions][]write
	large := false
	for _, swap := range swaps {
		w := db.writeOf(swap)
		byAction[w.action()] = append(byAction[w.action()], w)
		large = large || len(w.New.Result.Body)+len(w.New.Checkpoint)+len(w.New.Steps) > compressedFrom
	}
	var steps []step
	if len(swaps) > 1 {
		steps = append(steps, byIndex)
	}
	if large && db.prefersLZ4 {
		steps = append(steps, withLZ4)
	}
	for _, writes := range byAction {
		// One order for all connections and replicas keeps them from deadlocking.
		slices.SortFunc(writes, func(a, b write) int { return cmp.Compare(a.lock, b.lock) })
		if len(writes) == 1 {
			steps = append(steps, db.writing(single, writes...).step())
		} else if len(writes) > 1 {
			steps = append(steps, db.writing(several, writes...).step())
		}
	}

	err := db.transact(ctx, steps...)
	if err != nil {
		for _, w := range swaps {
			w.Applied = false
		}
	}
	switch {
	case !isContention(err):
		return err
	case len(swaps) == 1:
		return nil // its key is busy, so the swap is not applied, and the driver tries again
	}
	// Halving finds the swap that is to blame.
	if err := db.Swap(ctx, swaps[:len(swaps)/2]); err != nil {
		return err
	}
	return db.Swap(ctx, swaps[len(swaps)/2:])
}

// writing returns the statement for writes of one action. It stamps those that it applies.
func (db *database) writing(form form, writes ...write) selection {
	st := &db.statements[writes[0].action()][form]
	args := append(make([]any, 0, 1+len(st.columns)), db.clock())
	for _, c := range st.columns {
		args = append(args, c.values(writes, form == several))
	}
	var revision int64
	var now pgtype.Timestamptz
	return selection{st.sql, args, []any{&revision, &now}, func() error {
		for _, w := range writes {
			if w.New.Revision == revision {
				w.Stamp(timeOf(now))
			}
		}
		return nil
	}}
}

// Quiesce takes the key's lock for a moment, which it cannot while the transaction of a
// lost connection is still writing the key.
func (db *database) Quiesce(ctx context.Context, id driver.ID) error {
	var locked bool
	err := db.query(ctx, step{"SELECT pg_try_advisory_xact_lock($1)", []any{db.lockOf(id)}, into(&locked)})
	if err == nil && !locked {
		return fmt.Errorf("%w: a transaction is still writing the record", idem.ErrUnavailable)
	}
	return err
}
