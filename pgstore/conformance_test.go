package pgstore_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
	"github.com/idemkv/idemkv/storetest"
)

// sweeper lets the suite start a sweep.
type sweeper struct{ *pgstore.Store }

func (s sweeper) Compact(ctx context.Context) error {
	_, err := s.Sweep(ctx)
	return err
}

func conform(t *testing.T, pool *pgxpool.Pool) {
	storetest.Run(t, func(t *testing.T) storetest.Opener {
		schema := newSchema()
		return func(c storetest.Config) (storetest.Store, error) {
			store, err := pgstore.Open(t.Context(), pool, pgstore.Options{
				Schema: schema, Retention: c.Retention, Lease: c.Lease, IndeterminateRetention: c.IndeterminateRetention,
				MaxResultBytes: c.MaxResultBytes, MaxWaiters: c.MaxWaiters, Tool: c.Tool, Observer: c.Observer, Now: c.Now,
			})
			return sweeper{store}, err
		}
	})
}

// A pool of one connection shows that no call needs two.
func TestConformance(t *testing.T) {
	t.Parallel()
	conform(t, pgtest.Shared(t).Pool(t, 1))
}

func TestConformanceBehindPgBouncer(t *testing.T) {
	t.Parallel()
	conform(t, pgtest.Pool(t, pgtest.Shared(t).Bouncer(t, 3)+"&default_query_exec_mode=cache_describe"))
}
