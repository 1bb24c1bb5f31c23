package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemadmin"
	"github.com/idemkv/idemkv/internal/pgtest"
)

const (
	scope   = "merchant-42"
	payload = "card-4915-7306" // nothing in it repeats, so compression leaves it findable
	token   = "token-of-the-tests"
)

var binary string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "idemkv-command-")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	binary = filepath.Join(dir, "idemkv.exe")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-o", binary, ".").CombinedOutput(); err != nil {
		log.Panicf("%v: %s", err, out)
	}
	pgtest.Main(m)
}

// A shell runs the built command in a directory of its own.
type shell struct {
	*testing.T
	dir   string
	env   []string
	stdin string
}

func newShell(t *testing.T, env ...string) shell {
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "IDEMKV_") || strings.HasPrefix(v, "PG") })
	return shell{T: t, dir: t.TempDir(), env: append(inherited, env...)}
}

func (sh shell) with(env ...string) shell {
	sh.env = slices.Concat(sh.env, env)
	return sh
}

func (sh shell) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(sh.Context(), binary, args...)
	cmd.Dir, cmd.Env, cmd.Stdin = sh.dir, sh.env, strings.NewReader(sh.stdin)
	return cmd
}

type output struct{ stdout, stderr string }

// exits runs the command, and requires its exit code.
func (sh shell) exits(code int, args ...string) output {
	sh.Helper()
	var stdout, stderr strings.Builder
	cmd := sh.command(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	require.Equal(sh, code, cmd.ProcessState.ExitCode(), "%q: %v\n%s", args, err, &stderr)
	return output{stdout.String(), stderr.String()}
}

func (sh shell) ok(args ...string) string {
	sh.Helper()
	return sh.exits(exitOK, args...).stdout
}

func (sh shell) path(name string) string { return filepath.Join(sh.dir, name) }

func (sh shell) file(name, content string) string {
	require.NoError(sh, os.WriteFile(sh.path(name), []byte(content), 0o600))
	return name
}

func decode[T any](sh shell, args ...string) (value T) {
	sh.Helper()
	require.NoError(sh, json.Unmarshal([]byte(sh.ok(append(args, "--json")...)), &value))
	return value
}

func openEngine(t *testing.T, dir string, opts idemkv.Options) *idemkv.Engine {
	engine, err := idemkv.Open(dir, opts)
	require.NoError(t, err)
	t.Cleanup(func() { engine.Close() })
	return engine
}

func adminHandler(t *testing.T, store idemkv.Operable) http.Handler {
	authorize, err := idemadmin.BearerTokens(idemadmin.Credential{
		Actor: "on-call", Token: token, Access: []idemadmin.Access{idemadmin.Read, idemadmin.Change, idemadmin.Backup},
	})
	require.NoError(t, err)
	handler, err := idemadmin.New(store, idemadmin.Options{Authorize: authorize})
	require.NoError(t, err)
	return handler
}

// serve returns a shell whose store is handler's URL.
func serve(t *testing.T, handler http.Handler) shell {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return newShell(t, "IDEMKV_STORE="+server.URL+"/admin", "IDEMKV_TOKEN="+token)
}

func request(key string) idemkv.Request {
	return idemkv.Request{
		Scope: scope, Key: key, Operation: operationOf(key), Fingerprint: idemkv.FingerprintOf([]byte(payload)),
		Reference: "order-" + key, RequestID: "req-" + key, Lease: time.Hour,
	}
}

// operationOf gives a key that begins with "http" the operation that the middleware would.
func operationOf(key string) string {
	if strings.HasPrefix(key, "http") {
		return "POST /charges"
	}
	return "charge"
}

// put claims a key and applies an update, which stores the payload wherever it can.
func put(ctx context.Context, store idemkv.Store, key string, kind idemkv.UpdateKind) error {
	claim, err := store.Claim(ctx, request(key))
	if err != nil {
		return err
	}
	u := idemkv.Update{Kind: kind, Checkpoint: []byte(payload)}
	if kind == idemkv.Complete {
		u.Result.Body = []byte(payload + key)
	}
	_, err = store.Update(ctx, claim.Token, u)
	return err
}

// stoppedStore makes a store of completed records named 0, 1 and so on.
func stoppedStore(t *testing.T, dir string, records int, opts idemkv.Options) {
	engine := openEngine(t, dir, opts)
	for i := range records {
		require.NoError(t, put(t.Context(), engine, fmt.Sprint(i), idemkv.Complete))
	}
	require.NoError(t, engine.Close())
}

// filesIn returns the content of each file below dir.
func filesIn(t *testing.T, dir string) map[string][]byte {
	files := make(map[string][]byte)
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[path], err = os.ReadFile(path)
		}
		return err
	}))
	return files
}

func anyFileHolds(t *testing.T, dir, text string) bool {
	for _, content := range filesIn(t, dir) {
		if bytes.Contains(content, []byte(text)) {
			return true
		}
	}
	return false
}

// This also links the command into the test binary. Otherwise go test would not
// see that it has changed, and would report a cached result.
func TestRunReturnsTheExitCode(t *testing.T) {
	require.Equal(t, exitUsage, run([]string{"verify", t.TempDir()}))
}
