package peer

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv/internal/pgtest"
)

// postgresSettings leave fsync, synchronous_commit and full_page_writes on.
var postgresSettings = []string{"shared_buffers=2GB", "max_wal_size=16GB", "checkpoint_timeout=30min", "random_page_cost=1.1", "jit=off"}

const postgresConnections = 32

// A postgresServer is a private PostgreSQL and a pool of connections to it. It stands
// in for the test that pgtest expects, and turns that test's failure into an error.
type postgresServer struct {
	testing.TB // nil: pgtest calls only the methods below
	pool       *pgxpool.Pool
	cleanups   []func()
	err        error
}

func startPostgres() (*postgresServer, error) {
	s, ended := &postgresServer{}, make(chan struct{})
	go func() { // for FailNow to end
		defer close(ended)
		s.pool = pgtest.Start(s, postgresSettings...).Pool(s, postgresConnections)
	}()
	if <-ended; s.err != nil {
		return nil, errors.Join(s.err, s.Close())
	}
	return s, nil
}

func (s *postgresServer) Close() error {
	for _, cleanup := range slices.Backward(s.cleanups) {
		cleanup()
	}
	return nil
}

func (s *postgresServer) Helper()          {}
func (s *postgresServer) Name() string     { return "PostgreSQL" }
func (s *postgresServer) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }
func (s *postgresServer) FailNow()         { runtime.Goexit() }

func (s *postgresServer) Errorf(format string, args ...any) {
	s.err = errors.Join(s.err, fmt.Errorf(format, args...))
}

func (s *postgresServer) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	s.FailNow()
}

func (s *postgresServer) Skipf(format string, args ...any) {
	s.err = ErrNotInstalled
	s.Fatalf(format, args...)
}
