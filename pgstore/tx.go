package pgstore

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/idemkv/idemkv/idem"
)

// UpdateTx is Update inside the caller's transaction, so that a business write and
// the result commit together or not at all. tx must be on the store's database.
//
// If UpdateTx returns an error, it has rolled tx back. That includes
// idem.ErrStale after a take-over, and idem.ErrSettled for a repeated Complete
// or Fail, whose business write would otherwise be committed twice.
//
// Call it last: until tx ends, the lease cannot be renewed and the attempt cannot
// checkpoint. The observer and Stats see the update at once, even if tx never commits.
func (s *Store) UpdateTx(ctx context.Context, tx pgx.Tx, tok idem.Token, u idem.Update) (rec idem.Record, err error) {
	if tx == nil {
		return rec, fmt.Errorf("%w: the transaction is nil", idem.ErrInvalid)
	}
	if err = s.usable(ctx); err == nil {
		rec, err = s.updateIn(ctx, tx, tok, &u, s.owned.take(tok).row)
	}
	if err != nil {
		rollback(ctx, tx, s.opts.Timeout)
	}
	s.meter.Updated(tok, &u, &rec, err == nil, err)
	return rec, err
}

// updateIn tries the remembered row, if there is one, and then the current.
func (s *Store) updateIn(ctx context.Context, tx pgx.Tx, tok idem.Token, u *idem.Update, remembered *row) (idem.Record, error) {
	if err := s.rules.CheckUpdate(tok, u); err != nil {
		return idem.Record{}, err
	}
	for cur, reads := remembered, 0; reads <= eagerMisses; reads++ {
		if cur != nil {
			next, changed, refusal := s.rules.Update(&cur.Stored, tok, u, cur.seenAt)
			if !changed && cur != remembered {
				if refusal == nil {
					refusal = idem.ErrSettled
				}
				return next.Record, refusal
			}
			if changed {
				w := s.writeOf(cur, &next)
				w.restamp = true
				if err := s.bounded(ctx, func(ctx context.Context) error { return s.writeIn(ctx, tx, w) }); err != nil {
					return idem.Record{}, err
				}
				if w.applied {
					return w.next.Record, nil
				}
			}
		}
		var err error
		if cur, err = s.lockAndLoad(ctx, tx, identity{tok.Scope(), tok.Key()}); err != nil {
			return idem.Record{}, err
		}
	}
	return idem.Record{}, fmt.Errorf("%w: the record changes while its key is locked", idem.ErrUnavailable)
}

func (s *Store) lockAndLoad(ctx context.Context, tx pgx.Tx, id identity) (*row, error) {
	var loaded []row
	err := s.bounded(ctx, func(ctx context.Context) error {
		if err := command("SELECT pg_advisory_xact_lock($1)", s.lockOf(id)).runIn(ctx, tx); err != nil {
			return err
		}
		return s.loadStep(s.loadWhole, &loaded, id).runIn(ctx, tx)
	})
	if err != nil {
		return nil, err
	}
	return &loaded[0], loaded[0].check()
}

// rollback ends tx even if ctx has ended. If that fails, pgx closes the connection.
func rollback(ctx context.Context, tx pgx.Tx, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	_ = tx.Rollback(ctx)
}
