// Package contender puts PostgreSQL into the benchmarks' comparisons, through
// pgstore and in the form that services usually write by hand.
package contender

import (
	"bytes"
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
	"github.com/idemkv/idemkv/pgstore"
)

// Store makes a pgstore.Store a workload.Contender.
type Store struct{ *pgstore.Store }

// Serve implements workload.Contender.
func (s Store) Serve(ctx context.Context, req idemkv.Request, result []byte) (workload.Outcome, []byte, error) {
	return workload.ServeThroughDo(ctx, s.Store, req, result)
}

// HandWritten is the baseline: INSERT ... ON CONFLICT and then UPDATE, as prepared
// statements with a commit each. Its only index is the primary key. Unlike
// pgstore it has no token, no lookups and no sweep.
type HandWritten struct{ pool *pgxpool.Pool }

// OpenHandWritten creates the baseline's table, which must not exist.
func OpenHandWritten(ctx context.Context, pool *pgxpool.Pool) (HandWritten, error) {
	_, err := pool.Exec(ctx, `CREATE TABLE idempotency_keys (
		scope text NOT NULL, key text NOT NULL, operation text NOT NULL, fingerprint bytea NOT NULL, request_id text NOT NULL,
		completed boolean NOT NULL DEFAULT false, result bytea, expires_at timestamptz NOT NULL DEFAULT now() + interval '24 hours',
		PRIMARY KEY (scope, key))`)
	return HandWritten{pool}, err
}

// Serve implements workload.Contender.
func (h HandWritten) Serve(ctx context.Context, req idemkv.Request, result []byte) (workload.Outcome, []byte, error) {
	tag, err := h.pool.Exec(ctx, `INSERT INTO idempotency_keys (scope, key, operation, fingerprint, request_id)
		VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING`, req.Scope, req.Key, req.Operation, req.Fingerprint[:], req.RequestID)
	if err != nil {
		return 0, nil, err
	}
	if tag.RowsAffected() == 1 {
		_, err := h.pool.Exec(ctx, "UPDATE idempotency_keys SET completed = true, result = $3 WHERE scope = $1 AND key = $2", req.Scope, req.Key, result)
		return workload.Won, nil, err
	}

	var operation string
	var fingerprint, stored []byte
	var completed bool
	err = h.pool.QueryRow(ctx, "SELECT operation, fingerprint, completed, result FROM idempotency_keys WHERE scope = $1 AND key = $2",
		req.Scope, req.Key).Scan(&operation, &fingerprint, &completed, &stored)
	switch {
	case err != nil:
		return 0, nil, err
	case operation != req.Operation || !bytes.Equal(fingerprint, req.Fingerprint[:]):
		return 0, nil, idemkv.ErrConflict
	case !completed:
		return workload.InFlight, nil, nil
	}
	return workload.Replayed, stored, nil
}

// Close implements workload.Contender. The pool stays open.
func (HandWritten) Close() error { return nil }
