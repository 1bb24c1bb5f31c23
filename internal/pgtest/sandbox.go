package pgtest

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// patience bounds each wait for a server on a busy machine.
const patience = time.Minute

// A sandbox is a private directory and the one server process that runs in it.
type sandbox struct {
	dir    string
	owner  account
	stop   func()
	exited chan struct{}
}

// newSandbox registers the removal of the sandbox with cleanup.
func newSandbox(tb testing.TB, cleanup func(func())) *sandbox {
	tb.Helper()
	binary(tb, "initdb") // skips before there is anything to remove
	// tb.TempDir is too long for a socket's path, and closed to the server's account.
	dir, err := os.MkdirTemp("", "pgtest")
	require.NoError(tb, err)
	owner, err := handOver(dir)
	require.NoError(tb, err)
	b := &sandbox{dir: dir, owner: owner, stop: func() {}}
	cleanup(func() {
		b.stop()
		_ = os.RemoveAll(dir) // a leftover in the temporary directory fails no test
	})
	return b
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

func (b *sandbox) command(tb testing.TB, quit syscall.Signal, name string, args ...string) *exec.Cmd {
	tb.Helper()
	cmd := exec.Command(binary(tb, name), args...)
	// No PG* variable of the caller's may point a program at another server.
	cmd.Dir, cmd.Env = b.dir, []string{"LC_ALL=C", "TZ=UTC", "PATH=" + os.Getenv("PATH")}
	cmd.SysProcAttr = b.owner.attributes(quit)
	return cmd
}

func (b *sandbox) run(tb testing.TB, name string, args ...string) string {
	tb.Helper()
	out, err := b.command(tb, syscall.SIGKILL, name, args...).CombinedOutput()
	require.NoError(tb, err, "%s: %s", name, out)
	return string(out)
}

func (b *sandbox) logPath() string { return filepath.Join(b.dir, "log") }

// serve starts a server and waits until it answers. quit is the signal that ends it at once.
func (b *sandbox) serve(tb testing.TB, quit syscall.Signal, name string, args ...string) {
	tb.Helper()
	log, err := os.Create(b.logPath())
	require.NoError(tb, err)
	defer log.Close()
	cmd := b.command(tb, quit, name, args...)
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(tb, cmd.Start())
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait() // await reports an early end, with the log
		close(exited)
	}()
	b.exited, b.stop = exited, func() {
		_ = cmd.Process.Signal(quit) // fails only if it has ended
		<-exited
	}
	b.await(tb, "SELECT 1")
}

// await repeats sql until it succeeds.
func (b *sandbox) await(tb testing.TB, sql string) {
	tb.Helper()
	timeout := time.After(patience)
	for {
		err := b.exec(sql)
		if err == nil {
			return
		}
		select {
		case <-time.After(10 * time.Millisecond):
			continue
		case <-b.exited:
		case <-timeout:
		}
		log, _ := os.ReadFile(b.logPath()) // the test fails either way
		tb.Fatalf("the server is not ready: %v\n%s", err, log)
	}
}
