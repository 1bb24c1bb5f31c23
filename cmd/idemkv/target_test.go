package main

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
)

func TestMistypedDirectoryCreatesNothing(t *testing.T) {
	sh := newShell(t)
	require.NoError(t, os.Mkdir(sh.path("empty"), 0o700))
	for _, dir := range []string{"no/such", "empty"} {
		for _, args := range []string{"get s k", "stats", "compact", "erase s k --reason r", "resolve s k --attempt 1-a --outcome void --reason r", "backup out"} {
			require.Contains(t, sh.exits(exitUsage, append(strings.Fields(args), "--store", dir)...).stderr, "not a store")
		}
		sh.exits(exitUsage, "verify", dir)
	}
	require.Empty(t, filesIn(t, sh.dir))
	require.NoDirExists(t, sh.path("no"))
}

func TestMistypedSchemaCreatesNothing(t *testing.T) {
	server := pgtest.Shared(t)
	sh := newShell(t, "IDEMKV_STORE="+server.URL())
	sh.exits(exitUsage, "erase", "s", "k", "--reason", "r", "--schema", "typo")
	var schemas int
	require.NoError(t, server.Pool(t, 1).QueryRow(t.Context(), "SELECT count(*) FROM pg_namespace WHERE nspname = 'typo'").Scan(&schemas))
	require.Zero(t, schemas)

	_, schema := openPostgres(t)
	require.Contains(t, sh.exits(exitUsage, "backup", "out", "--schema", schema).stderr, "no backup of its own")
	require.Empty(t, filesIn(t, sh.dir))

	withPassword := server.URL() + "&password=hunter2"
	require.NotContains(t, sh.exits(exitUsage, "stats", "--schema", schema, "--store", withPassword).stderr, "hunter2")
	sh.with("IDEMKV_STORE="+withPassword).ok("stats", "--schema", schema)
}

func TestReadingChangesNoFile(t *testing.T) {
	sh, dir := newShell(t), t.TempDir()
	stoppedStore(t, dir, 3, idemkv.Options{Retention: 72 * time.Hour})
	before := filesIn(t, dir)
	for _, args := range []string{"get merchant-42 1", "find", "unresolved", "stats", "backup out"} {
		sh.ok(append(strings.Fields(args), "-s", dir)...)
	}
	sh.ok("verify", dir)
	require.Equal(t, before, filesIn(t, dir))
}

func TestDirectoryInUsePointsToTheAdminURL(t *testing.T) {
	sh := newShell(t)
	openEngine(t, sh.path("store"), idemkv.Options{})
	require.Contains(t, sh.exits(exitUnavailable, "stats", "-s", "store").stderr, "admin URL")
}

func TestRootDoesNotWriteIntoAnotherUsersStore(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give a file away")
	}
	sh := newShell(t, "IDEMKV_STORE=store")
	stoppedStore(t, sh.path("store"), 1, idemkv.Options{})
	require.NoError(t, os.Chown(sh.path("store/IDEMKV"), 4242, 4242))
	require.Contains(t, sh.exits(exitUsage, "compact").stderr, "sudo -u '#4242'")
	sh.ok("stats")
}

func TestEncryptionKeyInEachForm(t *testing.T) {
	key := bytes.Repeat([]byte{0xff, 0xfe, '\n', ' '}, 8)
	sh := newShell(t, "IDEMKV_STORE=store")
	stoppedStore(t, sh.path("store"), 1, idemkv.Options{EncryptionKey: key})
	inHex := hex.EncodeToString(key)
	for _, content := range []string{
		string(key), inHex, strings.ToUpper(inHex) + "\r\n", "\ufeff" + inHex, inHex[:60] + "\n" + inHex[60:] + "\n",
		"\xff\xfe" + strings.Join(strings.Split(inHex+"\r\n", ""), "\x00") + "\x00",
		base64.StdEncoding.EncodeToString(key) + "\n", base64.RawURLEncoding.EncodeToString(key),
	} {
		sh.ok("stats", "--encryption-key-file", sh.file("key", content))
	}
	sh.with("IDEMKV_ENCRYPTION_KEY=" + inHex).ok("stats")

	require.Contains(t, sh.exits(exitDenied, "stats").stderr, "no key was given")
	sh.with("IDEMKV_ENCRYPTION_KEY="+strings.Repeat("0", 64)).exits(exitDenied, "stats")
	for _, content := range []string{"", inHex[:62], inHex + "\n" + inHex, "KEY=" + inHex} {
		stderr := sh.exits(exitUsage, "stats", "--encryption-key-file", sh.file("key", content)).stderr
		require.Contains(t, stderr, "64 hex digits")
		require.NotContains(t, stderr, inHex[:16])
	}
}

func TestTokensAndMutualTLS(t *testing.T) {
	server := httptest.NewUnstartedServer(adminHandler(t, openEngine(t, t.TempDir(), idemkv.Options{})))
	server.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	server.StartTLS()
	defer server.Close()
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)

	sh := newShell(t, "IDEMKV_STORE="+server.URL)
	require.Contains(t, sh.exits(exitUnavailable, "stats").stderr, "certificate")
	sh = sh.with("IDEMKV_CA_FILE=" + sh.file("ca.pem", string(certificate)))
	sh.exits(exitUnavailable, "stats")
	sh = sh.with("IDEMKV_CLIENT_CERT=" + sh.file("client.pem", string(certificate)+string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))))
	require.Contains(t, sh.exits(exitDenied, "stats").stderr, "stats needs read access")
	require.Contains(t, sh.ok("stats", "--token-file", sh.file("token", "\ufeff"+token+"\r\n")), "Since the service started")
	sh.exits(exitUsage, "stats", "--token-file", sh.file("token", token+"\nsecond line"))
	require.NotContains(t, sh.exits(exitUsage, "stats", "-s", strings.Replace(server.URL, "//", "//a:hunter2@", 1)).stderr, "hunter2")
}

func TestWrongURLIsNotAMissingRecord(t *testing.T) {
	require.Contains(t, serve(t, http.NotFoundHandler()).exits(exitUnavailable, "get", scope, "k").stderr, "not as an idemkv admin handler")
}

func TestPlainHTTPStaysOnThisMachineUnlessAllowed(t *testing.T) {
	for address, allowed := range map[string]bool{
		"http://localhost:1": true, "http://127.0.0.1:1": true, "http://[::1]:1": true, "https://a.example": true,
		"http://a.example": false, "HTTP://localhost.example": false,
	} {
		_, err := new(location).parseURL(address)
		require.Equal(t, allowed, err == nil, address)
		_, err = (&location{PlainHTTP: true}).parseURL(address)
		require.NoError(t, err)
	}
}
