package crypt_test

import (
	"bytes"
	"crypto/fips140"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

const childEnv = "IDEMKV_TEST_FIPS_CHILD"

// inFIPSOnlyMode runs work in a child process, because the mode is fixed when a program starts.
func inFIPSOnlyMode(t *testing.T, work func()) {
	if os.Getenv(childEnv) != "" {
		require.True(t, fips140.Enforced())
		work()
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), childEnv+"=1", "GODEBUG=fips140=only")
	out, err := child.CombinedOutput()
	require.NoError(t, err, "%s", out)
	if bytes.Contains(out, []byte("--- SKIP")) {
		t.Skipf("%s", out)
	}
	require.Contains(t, string(out), "--- PASS")
}

func TestFIPSOnlyModeRefusesEncryption(t *testing.T) {
	inFIPSOnlyMode(t, func() {
		dir, opts := filepath.Join(t.TempDir(), "store"), idemkv.Options{EncryptionKey: make([]byte, crypt.KeySize)}
		_, openErr := idemkv.Open(dir, opts)
		_, restoreErr := idemkv.Restore(t.Context(), backupOf(t, openPlain(t)), dir, opts)
		for _, err := range []error{openErr, restoreErr} {
			require.ErrorIs(t, err, idemkv.ErrInvalid)
			require.ErrorContains(t, err, "fips140=only")
		}
		require.NoDirExists(t, dir)
	})
}

func TestFIPSOnlyModeAllowsAPlainStore(t *testing.T) {
	inFIPSOnlyMode(t, func() {
		store := openPlain(t)
		requireReplays(t, store)
		require.NoError(t, store.Compact(t.Context()))
		require.NoError(t, store.Verify(t.Context(), nil))
		_, err := idemkv.Restore(t.Context(), backupOf(t, store), t.TempDir(), idemkv.Options{})
		require.NoError(t, err)
	})
}

func TestFIPSOnlyModeAllowsPostgreSQL(t *testing.T) {
	inFIPSOnlyMode(t, func() {
		store, err := pgstore.Open(t.Context(), pgtest.Start(t).Pool(t, 4), pgstore.Options{})
		require.NoError(t, err)
		defer store.Close()
		requireReplays(t, store)
		require.NoError(t, store.Ready())
	})
}

func openPlain(t *testing.T) *idemkv.Engine {
	store, err := idemkv.Open(t.TempDir(), idemkv.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, store.Close()) })
	return store
}

func backupOf(t *testing.T, store *idemkv.Engine) *bytes.Buffer {
	var backup bytes.Buffer
	_, err := store.Backup(t.Context(), &backup)
	require.NoError(t, err)
	return &backup
}

// requireReplays sends the middleware each kind of body that has a fingerprint of its own, twice.
func requireReplays(t *testing.T, store idemkv.Store) {
	guard, err := idemhttp.New(store, idemhttp.Options{Scope: func(*http.Request) string { return "merchant-42" }})
	require.NoError(t, err)
	runs := 0
	handler := guard(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		runs++
		w.WriteHeader(http.StatusCreated)
	}))
	for i, body := range []struct{ mediaType, text string }{
		{"application/json", `{"cents": 100, "card": {"last": "4242"}}`},
		{"application/x-www-form-urlencoded", "cents=100"},
		{"multipart/form-data; boundary=b", "--b\r\nContent-Disposition: form-data; name=\"cents\"\r\n\r\n100\r\n--b--\r\n"},
		{"text/plain", "100"},
	} {
		for range 2 {
			r, w := httptest.NewRequest(http.MethodPost, "/charges", strings.NewReader(body.text)), httptest.NewRecorder()
			r.Header.Set("Content-Type", body.mediaType)
			r.Header.Set("Idempotency-Key", fmt.Sprint("8e03978e-40d5-43e8-bc93-6894a57f932", i))
			handler.ServeHTTP(w, r)
			require.Equal(t, http.StatusCreated, w.Code, w.Body.String())
		}
		require.Equal(t, i+1, runs)
	}
}
