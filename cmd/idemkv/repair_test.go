package main

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
)

func TestRepair(t *testing.T) {
	locked := newShell(t)
	sh := locked.with("IDEMKV_ENCRYPTION_KEY_FILE=" + locked.file("key", strings.Repeat("1", 64)))
	opts := idemkv.Options{EncryptionKey: bytes.Repeat([]byte{0x11}, 32)}
	stoppedStore(t, sh.path("store"), 5, opts)
	engine := openEngine(t, sh.path("store"), opts)
	require.NoError(t, put(t.Context(), engine, "last", idemkv.Complete))
	sh.exits(exitUnavailable, "repair", "store", "--yes")
	require.NoError(t, engine.Close())
	sh.exits(exitUsage, "repair", "missing", "--yes")

	before := filesIn(t, sh.dir)
	require.Contains(t, sh.ok("repair", "store"), "nothing to repair")
	require.False(t, decode[idemkv.RepairPlan](sh, "repair", "store").Needed())
	require.Equal(t, before, filesIn(t, sh.dir))

	for path := range before {
		if strings.HasSuffix(path, ".log") {
			require.NoError(t, os.Remove(path))
			delete(before, path)
		}
	}
	sh.exits(exitDamaged, "verify", "store")
	locked.exits(exitDenied, "repair", "store", "--yes")
	sh.stdin = "yes\n" // only a terminal is asked
	out := sh.exits(exitUsage, "repair", "store")
	require.Regexp(t, `(?s)needs \S+ MiB of free space.*LOST: keys first used from \S+ to \S+`, out.stdout)
	require.Contains(t, out.stderr, "--yes")
	require.Equal(t, before, filesIn(t, sh.dir))

	require.Len(t, decode[idemkv.RepairPlan](sh, "repair", "store", "--yes").Forgotten, 1)
	require.EqualValues(t, 5, decode[verified](sh, "verify", "store").Records)
	require.Contains(t, sh.exits(exitNotFound, "get", scope, "last", "-s", "store").stderr, "forgotten")
}
