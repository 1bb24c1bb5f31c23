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
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
)

// A Server is a running PostgreSQL whose superuser, postgres, needs no password.
type Server struct {
	dir      string // private to the server's one process
	settings []string
	stop     func()
	running  context.Context // ends when the process does
}

// Start starts an empty server, which is removed when the test ends. Settings
// have the form "name=value".
func Start(tb testing.TB, settings ...string) *Server {
	tb.Helper()
	return start(tb, tb.Cleanup, settings...)
}

func start(tb testing.TB, cleanup func(func()), settings ...string) *Server {
	tb.Helper()
	s := newServer(tb, cleanup, settings...)
	s.run(tb, "initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C", s.data())
	s.Resume(tb)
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
		shared.server = start(tb, removeInMain, "max_connections=200")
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

// URL returns the connection string of the database postgres.
func (s *Server) URL() string {
	return "postgres://postgres@/postgres?port=5432&sslmode=disable&host=" + url.QueryEscape(s.dir)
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

func (s *Server) exec(sql string) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := pgx.Connect(ctx, s.URL())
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
	standby := newServer(tb, tb.Cleanup, s.settings...)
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
	b := newServer(tb, tb.Cleanup)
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

// patience bounds each wait for a server on a busy machine.
const patience = time.Minute

// nobody is the account that runs root's servers, because PostgreSQL and PgBouncer refuse root.
const nobody = 65534

// newServer makes the directory of a server that is not yet running, and registers its removal with cleanup.
func newServer(tb testing.TB, cleanup func(func()), settings ...string) *Server {
	tb.Helper()
	binary(tb, "initdb") // skips before there is anything to remove
	// tb.TempDir is too long for a socket's path, and closed to the server's account.
	dir, err := os.MkdirTemp("", "pgtest")
	require.NoError(tb, err)
	if os.Geteuid() == 0 {
		require.NoError(tb, os.Chown(dir, nobody, nobody))
	}
	s := &Server{dir: dir, settings: settings, stop: func() {}}
	cleanup(func() {
		s.stop()
		_ = os.RemoveAll(dir) // a leftover in the temporary directory fails no test
	})
	return s
}

// binary finds a program on the PATH, or where Debian, Red Hat or Homebrew keep it.
func binary(tb testing.TB, name string) string {
	tb.Helper()
	candidates := []string{name}
	for _, dir := range []string{"/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/opt/homebrew/opt/postgresql*/bin", "/usr/sbin"} {
		matches, _ := filepath.Glob(filepath.Join(dir, name)) // the patterns are valid
		slices.Reverse(matches)
		candidates = append(candidates, matches...)
	}
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	giveUp := tb.Skipf
	if os.Getenv("IDEMKV_REQUIRE_SERVERS") != "" {
		giveUp = tb.Fatalf
	}
	giveUp("%s is not installed: run `apt-get install postgresql pgbouncer` or `brew install postgresql pgbouncer`", name)
	return ""
}

func (s *Server) command(tb testing.TB, quit syscall.Signal, name string, args ...string) *exec.Cmd {
	tb.Helper()
	cmd := exec.Command(binary(tb, name), args...)
	// No PG* variable of the caller's may point a program at another server.
	cmd.Dir, cmd.Env = s.dir, []string{"LC_ALL=C", "TZ=UTC", "PATH=" + os.Getenv("PATH")}
	cmd.SysProcAttr = attributes(quit)
	return cmd
}

func (s *Server) run(tb testing.TB, name string, args ...string) string {
	tb.Helper()
	out, err := s.command(tb, syscall.SIGKILL, name, args...).CombinedOutput()
	require.NoError(tb, err, "%s: %s", name, out)
	return string(out)
}

func (s *Server) logPath() string { return filepath.Join(s.dir, "log") }

// serve starts a server and waits until it answers. quit is the signal that ends it at once.
func (s *Server) serve(tb testing.TB, quit syscall.Signal, name string, args ...string) {
	tb.Helper()
	log, err := os.Create(s.logPath())
	require.NoError(tb, err)
	defer log.Close()
	cmd := s.command(tb, quit, name, args...)
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(tb, cmd.Start())
	running, exited := context.WithCancel(context.Background())
	go func() {
		_ = cmd.Wait() // await reports an early end, with the log
		exited()
	}()
	s.running, s.stop = running, func() {
		_ = cmd.Process.Signal(quit) // fails only if it has ended
		<-running.Done()
	}
	s.await(tb, "SELECT 1")
}

// await repeats sql until it succeeds.
func (s *Server) await(tb testing.TB, sql string) {
	tb.Helper()
	deadline := time.Now().Add(patience)
	for err := s.exec(sql); err != nil; err = s.exec(sql) {
		if s.running.Err() != nil || time.Now().After(deadline) {
			log, _ := os.ReadFile(s.logPath()) // the test fails either way
			tb.Fatalf("the server is not ready: %v\n%s", err, log)
		}
		time.Sleep(10 * time.Millisecond)
	}
}
