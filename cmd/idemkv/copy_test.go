package main

import (
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemadmin"
	"github.com/idemkv/idemkv/internal/admin"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/mongostore/mongotest"
)

type copyAnswer struct {
	Copied, Same, Conflicts int
	Whole                   bool
}

func urlOf(t *testing.T, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL + "/admin"
}

func TestAServiceMovesFromItsDirectoryToPostgresAndBack(t *testing.T) {
	t.Parallel()
	sh, database := newShell(t, "IDEMKV_TOKEN="+token), pgtest.Shared(t).URL()
	stoppedStore(t, sh.path("old"), 20, idemkv.Options{})
	engine := openEngine(t, sh.path("old"), idemkv.Options{})
	owner, err := engine.Claim(t.Context(), request("open"))
	require.NoError(t, err)
	service := urlOf(t, adminHandler(t, engine))
	to := []string{"copy", "--to", database, "--to-schema", "moved"}

	assert.Contains(t, sh.exits(exitUsage, append(to, "--from", service, "--live")...).stderr, "--create")
	assert.Contains(t, sh.exits(exitUsage, append(to, "--from", service)...).stderr, "--live")
	assert.Equal(t, copyAnswer{Copied: 20, Same: 20}, decode[copyAnswer](sh, append(to, "--from", service, "--live", "--create")...))
	require.NoError(t, put(t.Context(), engine, "late", idemkv.Complete))
	sh.exits(exitUnavailable, append(to, "--from", "old")...)
	require.NoError(t, engine.Close())
	assert.Equal(t, copyAnswer{Copied: 2, Same: 2, Whole: true}, decode[copyAnswer](sh, append(to, "--from", "old")...))

	out := sh.exits(exitOK, "copy", "--from", database, "--from-schema", "moved", "--to", "new", "--create", "--progress")
	assert.Contains(t, out.stdout, "Compared 22: 22 the same")
	assert.Contains(t, out.stderr, "comparing")
	for _, key := range []string{"0", "late", "open"} {
		assert.Equal(t, sh.ok("get", "--store", "old", scope, key), sh.ok("get", "--store", "new", scope, key))
	}
	require.NoError(t, openEngine(t, sh.path("new"), idemkv.Options{}).Complete(t.Context(), owner.Token, idemkv.Result{}))
}

func TestAStoreMovesThroughMongoDB(t *testing.T) {
	t.Parallel()
	address := strings.Replace(mongotest.New(t, mongotest.Config{Members: 1}).URI, "/?", "/payments?", 1)
	sh := newShell(t)
	stoppedStore(t, sh.path("old"), 20, idemkv.Options{})
	sh.exits(exitUsage, "stats", "--store", address)
	assert.Equal(t, copyAnswer{Copied: 20, Same: 20, Whole: true}, decode[copyAnswer](sh, "copy", "--from", "old", "--to", address, "--create"))
	assert.Equal(t, sh.ok("get", "--store", "old", scope, "7"), sh.ok("get", "--store", address, scope, "7"))
	assert.Equal(t, copyAnswer{Copied: 20, Same: 20, Whole: true}, decode[copyAnswer](sh, "copy", "--from", address, "--to", "new", "--create"))

	for _, password := range []string{"hid@den", "12/hidden"} {
		withPassword := strings.Replace(address, "//", "//user:"+password+"@", 1)
		assert.NotContains(t, sh.with("IDEMKV_STORE="+withPassword).exits(exitUsage, "stats").stderr, "den")
		assert.NotContains(t, sh.exits(exitUsage, "copy", "--from", "old", "--to", withPassword).stderr, "den")
	}
}

func TestADestinationWaitsForTheFinalPassOfEachSource(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	stoppedStore(t, sh.path("lost"), 3, idemkv.Options{})
	stoppedStore(t, sh.path("other"), 0, idemkv.Options{})
	sh.ok("copy", "--from", "lost", "--to", "new", "--live", "--create")
	assert.Contains(t, sh.exits(exitRefused, "copy", "--from", "other", "--to", "new").stderr, "this source is finished")
	sh.exits(exitRefused, "copy", "--from", "new", "--to", "onward", "--create")
	sh.exits(exitRefused, "backup", "--store", "new", "partial.bak")
	_, err := idemkv.Open(sh.path("new"), idemkv.Options{})
	require.ErrorIs(t, err, idemkv.ErrPartialCopy)

	sh.exits(exitUsage, "copy", "--to", "new")
	sh.exits(exitUsage, "copy", "--from", "lost", "--to", "new", "--accept-partial")
	assert.Contains(t, sh.ok("copy", "--to", "new", "--accept-partial"), `["engine `)
	assert.Contains(t, sh.ok("copy", "--from", "lost", "--to", "new", "--live"), "nothing keeps a service")
	openEngine(t, sh.path("new"), idemkv.Options{})
}

func TestCopyFromABackup(t *testing.T) {
	t.Parallel()
	temporary, key := t.TempDir(), strings.Repeat("k", 32)
	sh := newShell(t, "TMPDIR="+temporary, "IDEMKV_ENCRYPTION_KEY="+key)
	engine := openEngine(t, sh.path("old"), idemkv.Options{EncryptionKey: []byte(key)})
	require.NoError(t, put(t.Context(), engine, "done", idemkv.Complete))
	owner, err := engine.Claim(t.Context(), request("open"))
	require.NoError(t, err)
	require.NoError(t, engine.Close())
	sh.ok("backup", "--store", "old", "backup")

	assert.Contains(t, sh.ok("copy", "--from", "backup", "--to", "new", "--create"), "forgotten")
	assert.Equal(t, copyAnswer{Same: 2, Whole: true}, decode[copyAnswer](sh, "copy", "--from", "backup", "--to", "new", "--full"))
	assert.False(t, anyFileHolds(t, sh.path("new"), payload))

	database := pgtest.Shared(t).URL()
	sh.ok("copy", "--from", "backup", "--to", database, "--to-schema", "from_backup", "--create")
	rec := decode[admin.Record](sh, "get", "--store", database, "--schema", "from_backup", scope, "open")
	assert.True(t, rec.Restored && rec.State == idemkv.StateIndeterminate)

	engine = openEngine(t, sh.path("old"), idemkv.Options{EncryptionKey: []byte(key)})
	require.NoError(t, engine.Complete(t.Context(), owner.Token, idemkv.Result{}))
	require.NoError(t, engine.Close())
	sh.ok("backup", "--store", "old", "later")
	assert.Equal(t, copyAnswer{Copied: 1, Same: 2, Whole: true}, decode[copyAnswer](sh, "copy", "--from", "later", "--to", "new"))

	sh.exits(exitUsage, "copy", "--from", sh.file("other", "not a backup"), "--to", "never", "--create")
	assert.NoDirExists(t, sh.path("never"))
	left, err := os.ReadDir(temporary)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestCopyListsConflicts(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	stoppedStore(t, sh.path("a"), 3, idemkv.Options{})
	stoppedStore(t, sh.path("b"), 1, idemkv.Options{})
	out := sh.exits(exitRefused, "copy", "--from", "a", "--to", "b")
	assert.Regexp(t, `(?s)Copied 2 .* 1 in conflict.*`+scope+` +0\n`, out.stdout)
	assert.NotContains(t, out.stdout, "can start")
	assert.Contains(t, sh.exits(exitRefused, "copy", "--from", "a", "--to", "b").stderr, "earlier pass")
}

func TestCopyNeedsBackupAccessAndAWholeStream(t *testing.T) {
	t.Parallel()
	sh := newShell(t, "IDEMKV_TOKEN="+token)
	stoppedStore(t, sh.path("old"), 3, idemkv.Options{})
	engine := openEngine(t, sh.path("old"), idemkv.Options{})
	authorize, err := idemadmin.BearerTokens(idemadmin.Credential{Actor: "support", Token: token, Access: []idemadmin.Access{idemadmin.Read, idemadmin.Change}})
	require.NoError(t, err)
	restricted, err := idemadmin.New(engine, idemadmin.Options{Authorize: authorize})
	require.NoError(t, err)
	sh.exits(exitDenied, "copy", "--live", "--from", urlOf(t, restricted), "--to", "new", "--create")
	assert.NoDirExists(t, sh.path("new"))

	handler := adminHandler(t, engine)
	truncating := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasSuffix(r.URL.Path, admin.VerbExport) {
			handler.ServeHTTP(w, r)
			return
		}
		w.Header().Set(admin.VersionHeader, admin.Version)
		w.Header().Set("Content-Type", admin.ExportType)
	})
	sh.exits(exitUnavailable, "copy", "--live", "--from", urlOf(t, truncating), "--to", "new", "--create")
}
