package bench

import (
	"bytes"
	"context"
	"encoding/csv"
	"fmt"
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
	"github.com/idemkv/idemkv/internal/workload"
)

// BenchmarkResolveFile times the command, from its start to its exit, as it exports an
// outage's records, rehearses the filled-in file, applies it, and applies it again.
func BenchmarkResolveFile(b *testing.B) {
	records := workload.Scale(10_000)
	binary := buildCommand(b)
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "IDEMKV_") || strings.HasPrefix(v, "PG") })

	for _, target := range []string{inDirectory, atURL, inPostgres} {
		b.Run(target, func(b *testing.B) {
			env := slices.Concat(inherited, storeAfterOutage(b, target, records))
			timed := func(metric, summary string, args ...string) []byte {
				var stdout, stderr bytes.Buffer
				cmd := exec.CommandContext(b.Context(), binary, args...)
				cmd.Env, cmd.Stdout, cmd.Stderr = env, &stdout, &stderr
				start := time.Now()
				err := cmd.Run()
				b.ReportMetric(time.Since(start).Seconds(), metric)
				last := stderr.String()[max(stderr.Len()-1000, 0):] // audit lines come before the summary
				require.NoError(b, err, last)
				require.Contains(b, last, summary)
				return stdout.Bytes()
			}
			file := filepath.Join(b.TempDir(), "outage.csv")
			require.NoError(b, os.WriteFile(file, completeAll(b, timed("export-s", "", "unresolved", "--format", "csv")), 0o600))
			timed("dry-run-s", fmt.Sprint("would resolve: ", records), "resolve", "--file", file, "--dry-run")
			timed("resolve-s", fmt.Sprint("resolved: ", records), "resolve", "--file", file)
			timed("again-s", fmt.Sprint("already so: ", records), "resolve", "--file", file)
			b.ReportMetric(0, "ns/op")
		})
	}
}

// storeAfterOutage makes a store of indeterminate records, and returns the environment that names it.
func storeAfterOutage(b *testing.B, target string, records int) []string {
	abandon := func(store idemkv.Store) {
		run(b, 256, 0, records, func(ctx context.Context, i int) error {
			claim, err := store.Claim(ctx, referenced(i))
			if err == nil {
				_, err = store.Update(ctx, claim.Token, idemkv.Update{Kind: idemkv.Abandon})
			}
			return err
		})
	}
	if target == inPostgres {
		server := pgtest.Start(b)
		abandon(openPostgres(b, server.Pool(b, 4)))
		return []string{"IDEMKV_STORE=" + server.URL()}
	}
	dir := b.TempDir()
	eng := openEngineAt(b, dir, idemkv.Options{})
	abandon(eng)
	if target == inDirectory {
		require.NoError(b, eng.Close())
		return []string{"IDEMKV_STORE=" + dir}
	}
	const token = "token-of-the-benchmark"
	authorize, err := idemadmin.BearerTokens(idemadmin.Credential{Actor: "bench", Token: token, Access: []idemadmin.Access{idemadmin.Read, idemadmin.Change}})
	require.NoError(b, err)
	handler, err := idemadmin.New(eng.Engine, idemadmin.Options{Authorize: authorize})
	require.NoError(b, err)
	server := httptest.NewServer(handler)
	b.Cleanup(server.Close)
	return []string{"IDEMKV_STORE=" + server.URL, "IDEMKV_TOKEN=" + token}
}

// completeAll gives each row of an export a response of its own.
func completeAll(b *testing.B, export []byte) []byte {
	rows, err := csv.NewReader(bytes.NewReader(export)).ReadAll()
	require.NoError(b, err)
	for i, row := range rows[1:] {
		for column, value := range map[string]string{
			"outcome": "complete", "reason": "ticket 4411: the bank shows the charge",
			"http_status": "201", "result": fmt.Sprintf(`{"id":"ch_%d","status":"succeeded"}`, i),
		} {
			row[slices.Index(rows[0], column)] = value
		}
	}
	var filled bytes.Buffer
	require.NoError(b, csv.NewWriter(&filled).WriteAll(rows))
	return filled.Bytes()
}
