package pgstore_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

func TestMain(m *testing.M) {
	if url := os.Getenv(replicaEnv); url != "" {
		if err := runReplica(url, os.Args[1]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	pgtest.Main(m)
}

const scope = "merchant-1"

var (
	schemas     atomic.Int64
	errDeclined = errors.New("declined")
	paid        = idemkv.Result{Body: []byte("paid")}
	complete    = idemkv.Update{Kind: idemkv.Complete, Result: paid}
)

func newSchema() string { return fmt.Sprint("test_", schemas.Add(1)) }

func request(key string) idemkv.Request {
	return idemkv.Request{Scope: scope, Key: key, Operation: "charge", Fingerprint: idemkv.FingerprintOf([]byte(key))}
}

// A service is a store with its pool, and a business table beside its own.
type service struct {
	*pgstore.Store
	t      *testing.T
	pool   *pgxpool.Pool
	db     *sql.DB // nil unless its transactions are those of database/sql
	schema string
}

// newService opens a store on the shared server. Two with one Schema are replicas.
func newService(t *testing.T, opts pgstore.Options) service {
	t.Helper()
	return newServiceOn(t, pgtest.Shared(t).Pool(t, 4), opts)
}

func newServiceOn(t *testing.T, pool *pgxpool.Pool, opts pgstore.Options) service {
	t.Helper()
	if opts.Schema == "" {
		opts.Schema = newSchema()
	}
	store, err := pgstore.Open(t.Context(), pool, opts)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, store.Close()) })
	return service{Store: store, t: t, pool: pool, schema: opts.Schema}
}

func (s service) replica() service {
	return s.kind().newService(s.t, pgstore.Options{Schema: s.schema})
}

func (s service) exec(sql string) {
	s.t.Helper()
	_, err := s.pool.Exec(s.t.Context(), sql)
	require.NoError(s.t, err)
}

func (s service) count(from string) (n int) {
	s.t.Helper()
	require.NoError(s.t, s.pool.QueryRow(s.t.Context(), "SELECT count(*) FROM "+from).Scan(&n))
	return n
}

func (s service) acquire(req idemkv.Request) idemkv.Token {
	s.t.Helper()
	claim, err := s.Claim(s.t.Context(), req)
	require.NoError(s.t, err)
	return claim.Token
}

func (s service) state(key string) idemkv.State {
	s.t.Helper()
	rec, err := s.Get(s.t.Context(), scope, key)
	if !errors.Is(err, idemkv.ErrNotFound) {
		require.NoError(s.t, err)
	}
	return rec.State
}

func (s service) awaitWaiters(n int64) {
	s.t.Helper()
	eventually(s.t, "the duplicates wait", func() bool {
		stats, err := s.Stats(s.t.Context())
		require.NoError(s.t, err)
		return stats.Waiters == n
	})
}

// serves checks that many other keys get through.
func (s service) serves(prefix string) {
	s.t.Helper()
	require.NoError(s.t, together(100, func(i int) error {
		_, _, err := idemkv.Do(s.t.Context(), s, request(fmt.Sprint(prefix, i)), pay)
		return err
	}))
}

func pay(context.Context, *idemkv.Attempt) (idemkv.Result, error) { return paid, nil }

// together runs work on n goroutines, and joins their errors.
func together(n int, work func(i int) error) (err error) {
	errs := make(chan error)
	for i := range n {
		go func() { errs <- work(i) }()
	}
	for range n {
		err = errors.Join(err, <-errs)
	}
	return err
}

func inBackground(work func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return done
}

// eventually polls on the test's goroutine, so that condition can assert.
func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for start := time.Now(); !condition(); time.Sleep(2 * time.Millisecond) {
		require.Less(t, time.Since(start), time.Minute, "waiting until %s", what)
	}
}
