package bench

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/internal/pgtest/contender"
	"github.com/idemkv/idemkv/internal/workload"
	"github.com/idemkv/idemkv/pgstore"
)

// startPostgres opens pgstore and the hand-written form on one new server, with
// PostgreSQL's default settings and one pool of 32 connections.
func startPostgres(b *testing.B) (contender.Store, contender.HandWritten, *pgtest.Server) {
	server := pgtest.Start(b)
	pool := server.Pool(b, 32)
	store, err := pgstore.Open(b.Context(), pool, pgstore.Options{})
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, store.Close()) })
	handWritten, err := contender.OpenHandWritten(b.Context(), pool)
	require.NoError(b, err)
	return contender.Store{Store: store}, handWritten, server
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
			store, handWritten, _ := startPostgres(b)
			againstHandWritten(b, c.callers, workload.Scale(c.requests),
				workload.FirstTime(store, results, c.size), workload.FirstTime(handWritten, results, c.size))
		})
	}

	b.Run("replay", func(b *testing.B) {
		store, handWritten, _ := startPostgres(b)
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

// BenchmarkPostgresBatch has one goroutine claim and complete 500 keys at a time.
func BenchmarkPostgresBatch(b *testing.B) {
	const size = 500
	store, _, _ := startPostgres(b)
	s := workload.Bench(b, 1, 0, workload.Scale(100), func(ctx context.Context, batch int) error {
		reqs, updates := make([]idemkv.Request, size), make([]idemkv.TokenUpdate, size)
		for i := range reqs {
			reqs[i] = workload.Request(batch*size + i)
		}
		for i, a := range store.ClaimBatch(ctx, reqs) { // a refusal has no token, and fails below
			result := idemkv.Result{Body: results.Result(batch*size+i, workload.ResultSize)}
			updates[i] = idemkv.TokenUpdate{Token: a.Token, Update: idemkv.Update{Kind: idemkv.Complete, Result: result}}
		}
		for _, a := range store.UpdateBatch(ctx, updates) {
			if a.Err != nil {
				return a.Err
			}
		}
		return nil
	})
	b.ReportMetric(size*s.Rate(), "req/s") // the other figures are per batch
}

// BenchmarkPostgresDoTx has the claim and the result in one transaction.
func BenchmarkPostgresDoTx(b *testing.B) {
	store, _, _ := startPostgres(b)
	workload.Bench(b, 256, 0, workload.Scale(10_000), func(ctx context.Context, i int) error {
		_, _, err := store.DoTx(ctx, workload.Request(i), pgx.TxOptions{}, func(context.Context, *pgstore.Tx) (idemkv.Result, error) {
			return idemkv.Result{Body: results.Result(i, workload.ResultSize)}, nil
		})
		return err
	})
}

// BenchmarkPostgresFind searches 100,000 records, of which ten are indeterminate.
func BenchmarkPostgresFind(b *testing.B) {
	store, _, server := startPostgres(b)
	keys := workload.Scale(100_000)
	loadPostgres(b, store, keys)
	for i := range 10 {
		claim, err := store.Claim(b.Context(), workload.Request(keys+i))
		require.NoError(b, err)
		require.NoError(b, store.Abandon(b.Context(), claim.Token))
	}
	server.Exec(b, "ANALYZE") // as autovacuum does within a minute

	for _, c := range []struct {
		name           string
		searches, want int
		query          func(i int) idemkv.Query
	}{
		{"request-id", 1000, 1, func(i int) idemkv.Query { return idemkv.Query{RequestID: workload.Request(i % keys).RequestID} }},
		{"indeterminate", 1000, 10, func(int) idemkv.Query { return idemkv.Query{State: idemkv.StateIndeterminate} }},
		{"list-all", 1, keys + 10, func(int) idemkv.Query { return idemkv.Query{} }},
	} {
		b.Run(c.name, func(b *testing.B) {
			workload.Bench(b, 1, 0, workload.Scale(c.searches), func(ctx context.Context, i int) error {
				found := 0
				for _, err := range store.Find(ctx, c.query(i)) {
					if found++; err != nil {
						return err
					}
				}
				if found != c.want {
					return fmt.Errorf("found %d records, and not %d", found, c.want)
				}
				return nil
			})
		})
	}
}
