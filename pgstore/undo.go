package pgstore

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/jackc/pgx/v5"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
)

// undo puts back what the claim in j has replaced, and calls tried after its
// first try. If it never succeeds the claim stands, and its lease runs out.
func (s *Store) undo(j *job, former *row, tried func()) {
	<-j.done
	claimed := &j.write.next
	restored := former.Stored
	if j.write.fresh {
		restored = claimed.Stored
		restored.State = idem.StateFree
	}
	w := s.writeOf(claimed, &restored)
	w.whileLive = false

	if j.write.applied {
		_, _ = s.save(w) // unless it is applied, it is tried again below
	}
	tried()
	if w.applied || !j.write.applied && !j.inDoubt {
		return
	}
	_, err := backoff.Retry(s.life, func() (struct{}, error) {
		return struct{}{}, s.bounded(context.Background(), func(ctx context.Context) error { return s.writeAfterOthers(ctx, w) })
	}, backoff.WithBackOff(newBackOff()), backoff.WithMaxElapsedTime(min(max(claimed.Lease, s.opts.Timeout), time.Hour)))
	if err != nil {
		s.opts.Logger.Warn("pgstore: a claim that nobody owns may remain, and would become indeterminate", "error", err)
	}
}

// writeAfterOthers applies w unless a transaction is still writing its key, as
// that of a lost connection can be.
func (s *Store) writeAfterOthers(ctx context.Context, w *write) error {
	return pgx.BeginTxFunc(ctx, s.link.Load().work, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		var locked bool
		if err := tx.QueryRow(ctx, "SELECT pg_try_advisory_xact_lock($1)", w.lock).Scan(&locked); err != nil {
			return err
		}
		if !locked {
			return errHeld
		}
		return s.writeIn(ctx, tx, w)
	})
}

// awaitUndo keeps a retry in this process from seeing a claim that was just cancelled.
func (s *Store) awaitUndo(ctx context.Context, id identity) error {
	if undone, ok := s.undoing.Load(id); ok {
		return ctxwait.For(ctx, undone.(chan struct{}))
	}
	return nil
}

func newBackOff() backoff.BackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval: time.Millisecond, MaxInterval: 200 * time.Millisecond, Multiplier: 2, RandomizationFactor: 0.5,
	}
}
