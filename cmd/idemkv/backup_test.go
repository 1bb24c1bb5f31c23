package main

import (
	"bytes"
	"context"
	"encoding/hex"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

func TestBackupUnderLoadHoldsEveryAcknowledgedWrite(t *testing.T) {
	key := bytes.Repeat([]byte{7}, 32)
	for name, opts := range map[string]idemkv.Options{"plain": {}, "encrypted, three shards": {EncryptionKey: key, Shards: 3}} {
		t.Run(name, func(t *testing.T) {
			opts.Lease = time.Hour
			engine := openEngine(t, t.TempDir(), opts)
			sh := serve(t, adminHandler(t, engine))
			require.NoError(t, put(t.Context(), engine, "running", idemkv.Renew))

			var acknowledged [16]atomic.Int64
			var writers errgroup.Group
			load, stop := context.WithCancel(t.Context())
			defer stop()
			for w := range acknowledged {
				writers.Go(func() error {
					for n := 0; load.Err() == nil; n++ {
						if err := put(t.Context(), engine, fmt.Sprint(w, "-", n), idemkv.Complete); err != nil {
							return err
						}
						acknowledged[w].Add(1)
					}
					return nil
				})
			}
			require.Eventually(t, func() bool { return acknowledged[0].Load() > 500 }, time.Minute, time.Millisecond)
			var before [len(acknowledged)]int
			for w := range before {
				before[w] = int(acknowledged[w].Load())
			}
			done := decode[backedUp](sh, "backup", "b")
			stop()
			require.NoError(t, writers.Wait())
			require.Greater(t, int(acknowledged[0].Load()), before[0], "writes went on")
			require.Len(t, filesIn(t, sh.dir)[sh.path("b")], int(done.Bytes))

			if opts.EncryptionKey != nil {
				sh.exits(exitDenied, "restore", "b", "restored")
				require.NoDirExists(t, sh.path("restored"))
				sh = sh.with("IDEMKV_ENCRYPTION_KEY=" + hex.EncodeToString(key))
			}
			require.Regexp(t, `keys first used from \S+ to \S+ are forgotten`, sh.ok("restore", "b", "restored"))
			require.Equal(t, opts.EncryptionKey == nil, anyFileHolds(t, sh.dir, payload))
			require.Contains(t, sh.ok("verify", "restored"), "No damage")
			require.Contains(t, sh.ok("unresolved", "-s", "restored"), "order-running")
			require.Contains(t, sh.exits(exitNotFound, "get", scope, "later", "-s", "restored").stderr, "are forgotten")

			restored := openEngine(t, sh.path("restored"), opts)
			for w, count := range before {
				for n := range count {
					claim, err := restored.Claim(t.Context(), request(fmt.Sprint(w, "-", n)))
					require.ErrorIs(t, err, idemkv.ErrCompleted)
					require.Equal(t, payload+claim.Record.Key, string(claim.Record.Result.Body))
				}
			}
			stats, err := restored.Stats(t.Context())
			require.NoError(t, err)
			require.Zero(t, stats.InFlight)
		})
	}
}

// halfABackup sends the start of a backup, and then calls then.
func halfABackup(then func(*http.Request)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set(admin.VersionHeader, admin.Version)
		w.Header().Set("Content-Type", admin.BackupType)
		_, _ = w.Write(make([]byte, 3<<20))
		then(r)
	})
}

func TestFailedBackupLeavesNoFile(t *testing.T) {
	for _, then := range []func(*http.Request){func(*http.Request) {}, func(*http.Request) { panic(http.ErrAbortHandler) }} {
		sh := serve(t, halfABackup(then))
		sh.exits(exitUnavailable, "backup", "b")
		require.Empty(t, filesIn(t, sh.dir))
	}
}

func TestInterruptedBackupLeavesNoFile(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows cannot send an interrupt")
	}
	sent := make(chan struct{})
	sh := serve(t, halfABackup(func(*http.Request) {
		close(sent)
		<-t.Context().Done()
	}))
	cmd := sh.command("backup", "b")
	require.NoError(t, cmd.Start())
	<-sent
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	require.Error(t, cmd.Wait())
	require.Equal(t, exitInterrupted, cmd.ProcessState.ExitCode())
	require.Empty(t, filesIn(t, sh.dir))
}

func TestBackupAndRestoreOverwriteNothing(t *testing.T) {
	sh := newShell(t, "IDEMKV_STORE=store")
	stoppedStore(t, sh.path("store"), 2, idemkv.Options{})
	require.Contains(t, sh.exits(exitOK, "backup", "b", "--progress").stderr, "backing up")
	if info, err := os.Stat(sh.path("b")); runtime.GOOS != "windows" {
		require.NoError(t, err)
		require.EqualValues(t, 0o600, info.Mode().Perm())
	}
	before := filesIn(t, sh.dir)
	for _, args := range []string{"backup b", "backup no/b", "restore b store", "restore store b", "restore missing new", "stats -s b", "verify b"} {
		sh.exits(exitUsage, strings.Fields(args)...)
	}
	require.Equal(t, before, filesIn(t, sh.dir))
}

func TestRestoreFromAPipe(t *testing.T) {
	sh := newShell(t)
	stoppedStore(t, sh.path("store"), 20, idemkv.Options{})
	whole := sh.ok("backup", "-", "-s", "store")

	sh.stdin = whole[:len(whole)-100]
	sh.exits(exitDamaged, "restore", "-", "new")
	sh.exits(exitUsage, "stats", "-s", "new")
	sh.stdin = whole
	require.EqualValues(t, 20, decode[idemkv.Restored](sh, "restore", "-", "new").Records)
}

func TestRestoreUnderANewKey(t *testing.T) {
	sh := newShell(t)
	stoppedStore(t, sh.path("store"), 1, idemkv.Options{EncryptionKey: bytes.Repeat([]byte{0x11}, 32)})
	old := sh.with("IDEMKV_ENCRYPTION_KEY_FILE=" + sh.file("old.key", strings.Repeat("1", 64)))
	current := sh.with("IDEMKV_ENCRYPTION_KEY_FILE=" + sh.file("new.key", strings.Repeat("2", 64)))
	old.ok("backup", "b", "-s", "store")
	current.ok("restore", "b", "new", "--old-encryption-key-file", "old.key")
	current.ok("get", scope, "0", "-s", "new")
	old.exits(exitDenied, "get", scope, "0", "-s", "new")
}

func TestVerifyReportsDamage(t *testing.T) {
	flip := func(path string, content []byte) error {
		content[len(content)/3] ^= 1
		return os.WriteFile(path, content, 0o600)
	}
	remove := func(path string, _ []byte) error { return os.Remove(path) }
	for _, pattern := range []string{"*.sst", "IDEMKV"} {
		for _, damage := range []func(string, []byte) error{flip, remove} {
			sh := newShell(t)
			stoppedStore(t, sh.path("store"), 200, idemkv.Options{})
			stoppedStore(t, sh.path("store"), 0, idemkv.Options{}) // moves the entries into a table
			require.EqualValues(t, 200, decode[verified](sh, "verify", "store").Records)
			for path, content := range filesIn(t, sh.dir) {
				if match, _ := filepath.Match(pattern, filepath.Base(path)); match {
					require.NoError(t, damage(path, content))
				}
			}
			sh.exits(exitDamaged, "verify", "store")
		}
	}
}
