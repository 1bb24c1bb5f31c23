package peer

import (
	"context"
	"crypto/rand"
	"errors"
	"iter"
	mathrand "math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest/contender"
	"github.com/idemkv/idemkv/internal/workload"
	"github.com/idemkv/idemkv/pgstore"
)

// A table tells where and how a peer keeps a completed request, for COPY.
type table struct {
	name    pgx.Identifier
	columns []string
	row     func(req *idemkv.Request, result []byte) []any
}

var handWrittenTable = table{
	pgx.Identifier{"idempotency_keys"},
	[]string{"scope", "key", "operation", "fingerprint", "request_id", "completed", "result"},
	func(req *idemkv.Request, result []byte) []any {
		return []any{req.Scope, req.Key, req.Operation, req.Fingerprint[:], req.RequestID, true, result}
	},
}

var pgstoreTable = table{
	pgx.Identifier{pgstore.DefaultSchema, "idemkv_records"},
	[]string{
		"revision", "created_at", "updated_at", "expires_at", "lease_ns", "retention_ns", "attempt", "state", "no_result",
		"scope", "key", "operation", "fingerprint", "fence", "request_id", "result",
	},
	func(req *idemkv.Request, result []byte) []any {
		now, fence := time.Now(), make([]byte, 16)
		rand.Read(fence)
		return []any{
			mathrand.Int64(), now, now, now.Add(idemkv.DefaultRetention), int64(idemkv.DefaultLease), int64(idemkv.DefaultRetention), 1, int16(idemkv.StateCompleted), false,
			[]byte(req.Scope), []byte(req.Key), []byte(req.Operation), req.Fingerprint[:], fence, []byte(req.RequestID), result,
		}
	},
}

func openHandWritten(ctx context.Context, _ string) (*Store, error) {
	return openOnPostgres(ctx, handWrittenTable, func(pool *pgxpool.Pool) (workload.Contender, error) {
		return contender.OpenHandWritten(ctx, pool)
	})
}

func openPGStore(ctx context.Context, _ string) (*Store, error) {
	return openOnPostgres(ctx, pgstoreTable, func(pool *pgxpool.Pool) (workload.Contender, error) {
		store, err := pgstore.Open(ctx, pool, pgstore.Options{})
		return contender.Store{Store: store}, err
	})
}

func openOnPostgres(ctx context.Context, records table, open func(*pgxpool.Pool) (workload.Contender, error)) (*Store, error) {
	server, err := startPostgres()
	if err != nil {
		return nil, err
	}
	store := &Store{
		Preload: func(ctx context.Context, completed Completed) error { return records.copy(ctx, server.pool, completed) },
		Tidy:    func(ctx context.Context) error { return records.tidy(ctx, server.pool) },
	}
	// base holds the tables and indexes. The WAL's size is a setting, not a cost per key.
	err = server.pool.QueryRow(ctx, "SELECT split_part(current_setting('server_version'), ' ', 1), current_setting('data_directory') || '/base'").
		Scan(&store.Version, &store.DataDir)
	if err != nil {
		return nil, errors.Join(err, server.Close())
	}
	opened, err := open(server.pool)
	if err != nil {
		return nil, errors.Join(err, server.Close())
	}
	store.Contender = onPostgres{opened, server}
	return store, nil
}

// onPostgres is a Contender that takes its server with it.
type onPostgres struct {
	workload.Contender
	server *postgresServer
}

func (c onPostgres) Close() error { return errors.Join(c.Contender.Close(), c.server.Close()) }

func (t table) copy(ctx context.Context, pool *pgxpool.Pool, completed Completed) error {
	next, stop := iter.Pull2(completed)
	defer stop()
	_, err := pool.CopyFrom(ctx, t.name, t.columns, pgx.CopyFromFunc(func() ([]any, error) {
		if req, result, ok := next(); ok {
			return t.row(&req, result), nil
		}
		return nil, nil
	}))
	return err
}

// tidy also fills the shared buffers, which requests would have done and COPY avoids.
func (t table) tidy(ctx context.Context, pool *pgxpool.Pool) error {
	for _, sql := range []string{"VACUUM ANALYZE " + t.name.Sanitize(), "CREATE EXTENSION pg_prewarm"} {
		if _, err := pool.Exec(ctx, sql); err != nil {
			return err
		}
	}
	_, err := pool.Exec(ctx, `SELECT pg_prewarm(oid) FROM pg_class
		WHERE oid = $1::text::regclass OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = $1::text::regclass)`, t.name.Sanitize())
	return err
}
