package bench

import (
	"context"
	"database/sql"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/internal/pgtest/contender"
	"github.com/idemkv/idemkv/internal/workload"
	"github.com/idemkv/idemkv/pgstore"
)

// startPostgres opens pgstore and the hand-written form on one new server, with
// PostgreSQL's default settings and one pool of 32 connections.
func startPostgres(b *testing.B) (contender.Store, contender.HandWritten) {
	pool := pgtest.Start(b).Pool(b, 32)
	handWritten, err := contender.OpenHandWritten(b.Context(), pool)
	require.NoError(b, err)
	return contender.Store{Store: openPostgres(b, pool)}, handWritten
}

func openPostgres(b *testing.B, pool *pgxpool.Pool) *pgstore.Store {
	store, err := pgstore.Open(b.Context(), pool, pgstore.Options{})
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, store.Close()) })
	return store
}

// againstHandWritten runs the two in turns, and reports pgstore's figures and the ratio.
func againstHandWritten(b *testing.B, callers, n int, store, handWritten workload.Op) {
	samples := alternate(b, callers, 0, n, store, handWritten)
	ours, theirs := samples[0], samples[1]
	b.ReportMetric(theirs.Rate(), "hand-written-req/s")
	b.ReportMetric(ours.Rate()/theirs.Rate(), "x-hand-written")
}

func loadPostgres(b *testing.B, c workload.Contender, keys int) {
	run(b, 256, 0, keys, workload.FirstTime(c, results, workload.ResultSize))
}

// BenchmarkPostgres compares pgstore, through Do, with the hand-written form.
func BenchmarkPostgres(b *testing.B) {
	for _, c := range []struct {
		name                    string
		callers, requests, size int
	}{
		{"first-time", 256, 30_000, workload.ResultSize},
		{"few", 16, 15_000, workload.ResultSize},
		{"lone", 1, 5_000, workload.ResultSize},
		{"large-result", 256, 10_000, 10 * workload.ResultSize},
	} {
		b.Run(c.name, func(b *testing.B) {
			store, handWritten := startPostgres(b)
			againstHandWritten(b, c.callers, workload.Scale(c.requests),
				workload.FirstTime(store, results, c.size), workload.FirstTime(handWritten, results, c.size))
		})
	}

	b.Run("replay", func(b *testing.B) {
		store, handWritten := startPostgres(b)
		keys := workload.Scale(12_000)
		loadPostgres(b, store, keys)
		loadPostgres(b, handWritten, keys)
		for _, c := range []struct{ callers, requests int }{{256, 30_000}, {1, 5_000}} {
			b.Run(fmt.Sprint("callers=", c.callers), func(b *testing.B) {
				againstHandWritten(b, c.callers, workload.Scale(c.requests),
					workload.Replay(store, results, workload.ResultSize, 0, keys), workload.Replay(handWritten, results, workload.ResultSize, 0, keys))
			})
		}
	})
}

const postgresBatch = 500

// settleBatch claims and completes the requests from first on.
func settleBatch(ctx context.Context, store *pgstore.Store, first int) error {
	reqs, updates := make([]idemkv.Request, postgresBatch), make([]idemkv.TokenUpdate, postgresBatch)
	for i := range reqs {
		reqs[i] = workload.Request(first + i)
	}
	for i, a := range store.ClaimBatch(ctx, reqs) { // a refusal has no token, and fails below
		result := idemkv.Result{Body: results.Result(first+i, workload.ResultSize)}
		updates[i] = idemkv.TokenUpdate{Token: a.Token, Update: idemkv.Update{Kind: idemkv.Complete, Result: result}}
	}
	for _, a := range store.UpdateBatch(ctx, updates) {
		if a.Err != nil {
			return a.Err
		}
	}
	return nil
}

// BenchmarkPostgresBatch has one goroutine claim and complete 500 keys at a time.
func BenchmarkPostgresBatch(b *testing.B) {
	store, _ := startPostgres(b)
	s := workload.Bench(b, 1, 0, workload.Scale(100), func(ctx context.Context, batch int) error {
		return settleBatch(ctx, store.Store, batch*postgresBatch)
	})
	b.ReportMetric(postgresBatch*s.Rate(), "req/s") // the other figures are per batch
}

// transactionSides returns a store with a pool of each kind, of 32 connections each.
func transactionSides(b *testing.B) (*pgstore.Store, *pgxpool.Pool, *sql.DB) {
	pool := pgtest.Start(b).Pool(b, 32)
	db := stdlib.OpenDB(*pool.Config().ConnConfig)
	db.SetMaxOpenConns(32)
	db.SetMaxIdleConns(32)
	b.Cleanup(func() { require.NoError(b, db.Close()) })
	return openPostgres(b, pool), pool, db
}

// againstSQL runs the two in turns, and reports pgx's figures and those of database/sql beside them.
func againstSQL(b *testing.B, withPgx, withSQL workload.Op) {
	samples := alternate(b, 256, 0, workload.Scale(10_000), withPgx, withSQL)
	b.ReportMetric(samples[1].Rate(), "sql-req/s")
	b.ReportMetric(samples[1].Rate()/samples[0].Rate(), "sql/pgx")
}

func resultOf(i int) idemkv.Result {
	return idemkv.Result{Body: results.Result(i, workload.ResultSize)}
}

// BenchmarkPostgresDoTx has the claim and the result in one transaction.
func BenchmarkPostgresDoTx(b *testing.B) {
	store, _, db := transactionSides(b)
	againstSQL(b, func(ctx context.Context, i int) error {
		_, _, err := store.DoTx(ctx, workload.Request(i), pgx.TxOptions{}, func(context.Context, *pgstore.Tx) (idemkv.Result, error) {
			return resultOf(i), nil
		})
		return err
	}, func(ctx context.Context, i int) error {
		_, _, err := store.DoSQLTx(ctx, db, workload.Request(i), nil, func(context.Context, *pgstore.SQLTx) (idemkv.Result, error) {
			return resultOf(i), nil
		})
		return err
	})
}

// BenchmarkPostgresUpdateTx claims, and then completes in a transaction of the caller's.
func BenchmarkPostgresUpdateTx(b *testing.B) {
	store, pool, db := transactionSides(b)
	claimAnd := func(settle func(context.Context, idemkv.Token, idemkv.Update) error) workload.Op {
		return func(ctx context.Context, i int) error {
			claim, err := store.Claim(ctx, workload.Request(i))
			if err != nil {
				return err
			}
			return settle(ctx, claim.Token, idemkv.Update{Kind: idemkv.Complete, Result: resultOf(i)})
		}
	}
	againstSQL(b, claimAnd(func(ctx context.Context, tok idemkv.Token, u idemkv.Update) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			_, err := store.UpdateTx(ctx, tx, tok, u)
			return err
		})
	}), claimAnd(func(ctx context.Context, tok idemkv.Token, u idemkv.Update) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		if _, err := store.UpdateSQLTx(ctx, tx, tok, u); err != nil {
			return err // it has rolled back
		}
		return tx.Commit()
	}))
}

// filledPostgres returns a store that is as autovacuum leaves it within a minute.
func filledPostgres(b *testing.B, server *pgtest.Server, records int) *pgstore.Store {
	store := openPostgres(b, server.Pool(b, 4))
	fill(b, store, records)
	server.Exec(b, "VACUUM ANALYZE")
	return store
}

// BenchmarkPostgresSizes shows how searches, Stats and batches grow with the store.
func BenchmarkPostgresSizes(b *testing.B) {
	type sized struct {
		*pgstore.Store
		records int
	}
	var stores [2]sized
	for k, records := range storeSizes() {
		stores[k] = sized{filledPostgres(b, pgtest.Start(b), records), records}
	}

	for _, c := range []struct {
		name string
		runs int
		op   func(ctx context.Context, s sized, i int) error
	}{
		{"request-id", 300, func(ctx context.Context, s sized, i int) error {
			return finds(ctx, s, idemkv.Query{RequestID: referenced(i % s.records).RequestID}, 1)
		}},
		{"reference", 300, func(ctx context.Context, s sized, i int) error {
			return finds(ctx, s, idemkv.Query{Reference: referenced(i % s.records).Reference}, 1)
		}},
		{"indeterminate", 300, func(ctx context.Context, s sized, _ int) error {
			return finds(ctx, s, idemkv.Query{State: idemkv.StateIndeterminate}, openRecords)
		}},
		{"list-100", 100, func(ctx context.Context, s sized, _ int) error { return finds(ctx, s, idemkv.Query{Limit: 100}, 100) }},
		{"list-all", 1, func(ctx context.Context, s sized, _ int) error {
			return finds(ctx, s, idemkv.Query{}, s.records+openRecords)
		}},
		{"stats", 30, func(ctx context.Context, s sized, _ int) error {
			_, err := s.Stats(ctx)
			return err
		}},
	} {
		b.Run(c.name, func(b *testing.B) { onBothSizes(b, c.runs, stores, c.op) })
	}

	next := stores[1].records + openRecords
	b.Run("batch", func(b *testing.B) { // last, since it adds records
		onBothSizes(b, 10, stores, func(ctx context.Context, s sized, _ int) error {
			next += postgresBatch
			return settleBatch(ctx, s.Store, next)
		})
	})
}
