// Package pgtest starts private PostgreSQL servers for tests and benchmarks, from
// the binaries on the machine. A server listens only on a Unix socket in a
// directory of its own, and is as durable as PostgreSQL's defaults make it.
//
// Without the binaries a test is skipped, or fails if IDEMKV_REQUIRE_SERVERS is set.
package pgtest

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
)

// A Server is a running PostgreSQL whose superuser, postgres, needs no password.
type Server struct {
	*sandbox
	settings []string
}

// Start starts an empty server, which is removed when the test ends. Settings
// have the form "name=value".
func Start(tb testing.TB, settings ...string) *Server {
	tb.Helper()
	s := &Server{newSandbox(tb, tb.Cleanup), settings}
	s.create(tb)
	return s
}

var shared struct {
	sync.Mutex
	server  *Server
	removes []func()
}

// Shared returns one server for all tests of a package, which must not stop it.
// The package's TestMain must call Main.
func Shared(tb testing.TB) *Server {
	tb.Helper()
	shared.Lock()
	defer shared.Unlock()
	if shared.server == nil {
		removeInMain := func(remove func()) { shared.removes = append(shared.removes, remove) }
		s := &Server{newSandbox(tb, removeInMain), []string{"max_connections=200"}}
		s.create(tb)
		shared.server = s
	}
	return shared.server
}

// Main runs a package's tests and then removes the Shared server.
func Main(m *testing.M) {
	m.Run()
	for _, remove := range shared.removes {
		remove()
	}
}

func (s *Server) data() string { return filepath.Join(s.dir, "data") }

func (s *Server) create(tb testing.TB) {
	tb.Helper()
	s.run(tb, "initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C", s.data())
	s.Resume(tb)
}

// URL returns the connection string of the database postgres.
func (b *sandbox) URL() string {
	return "postgres://postgres@/postgres?port=5432&sslmode=disable&host=" + url.QueryEscape(b.dir)
}

// Socket returns the path of the server's socket.
func (s *Server) Socket() string { return filepath.Join(s.dir, ".s.PGSQL.5432") }

// Pool returns a pool of at most that many connections, closed when the test ends.
func (s *Server) Pool(tb testing.TB, connections int) *pgxpool.Pool {
	tb.Helper()
	return Pool(tb, fmt.Sprintf("%s&pool_max_conns=%d", s.URL(), connections))
}

// Pool returns a pool for a connection string, closed when the test ends.
func Pool(tb testing.TB, url string) *pgxpool.Pool {
	tb.Helper()
	pool, err := pgxpool.New(context.Background(), url)
	require.NoError(tb, err)
	tb.Cleanup(pool.Close)
	return pool
}

// Exec runs SQL on a connection of its own.
func (s *Server) Exec(tb testing.TB, sql string) {
	tb.Helper()
	require.NoError(tb, s.exec(sql))
}

func (b *sandbox) exec(sql string) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := pgx.Connect(ctx, b.URL())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, sql)
	return err
}

// Crash ends the server without a checkpoint. What it had not written is lost.
func (s *Server) Crash() { s.stop() }

// Resume starts the server after a Crash, and waits until it has recovered.
func (s *Server) Resume(tb testing.TB) {
	tb.Helper()
	args := []string{"-D", s.data(), "-k", s.dir, "-p", "5432", "-c", "listen_addresses="}
	for _, setting := range s.settings {
		args = append(args, "-c", setting)
	}
	s.serve(tb, syscall.SIGQUIT, "postgres", args...)
}

// Standby starts a copy of s, and returns once s's commits wait for it.
func (s *Server) Standby(tb testing.TB) *Server {
	tb.Helper()
	standby := &Server{newSandbox(tb, tb.Cleanup), s.settings}
	standby.run(tb, "pg_basebackup", "--no-sync", "--checkpoint=fast", "--write-recovery-conf", "--dbname="+s.URL(), "--pgdata="+standby.data())
	standby.Resume(tb)
	s.Exec(tb, "ALTER SYSTEM SET synchronous_standby_names = '*'")
	s.Exec(tb, "SELECT pg_reload_conf()")
	s.await(tb, "DO $$ BEGIN ASSERT EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync'); END $$")
	return standby
}

// Promote makes a standby the primary.
func (s *Server) Promote(tb testing.TB) {
	tb.Helper()
	s.Exec(tb, "DO $$ BEGIN ASSERT pg_promote(); END $$")
}

// Dump returns pg_dump's SQL for one schema, with its rows as INSERT statements.
func (s *Server) Dump(tb testing.TB, schema string) string {
	tb.Helper()
	var sql strings.Builder
	for line := range strings.Lines(s.run(tb, "pg_dump", "--no-owner", "--column-inserts", "--schema="+schema, "--dbname="+s.URL())) {
		if line != "\n" && !strings.HasPrefix(line, "--") && !strings.HasPrefix(line, `\`) { // psql's commands are not SQL
			sql.WriteString(line)
		}
	}
	return sql.String()
}

// Bouncer starts PgBouncer in transaction mode, with that many connections to s,
// and returns its connection string.
func (s *Server) Bouncer(tb testing.TB, connections int) string {
	tb.Helper()
	b := newSandbox(tb, tb.Cleanup)
	config := filepath.Join(b.dir, "pgbouncer.ini")
	require.NoError(tb, os.WriteFile(config, fmt.Appendf(nil, `[databases]
postgres = host=%s port=5432 user=postgres
[pgbouncer]
unix_socket_dir = %s
listen_port = 5432
auth_type = any
pool_mode = transaction
server_round_robin = 1
default_pool_size = %d
max_client_conn = 500
`, s.dir, b.dir, connections), 0o644))
	b.serve(tb, syscall.SIGKILL, "pgbouncer", config)
	return b.URL()
}
