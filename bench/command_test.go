package bench

import (
	"context"
	"fmt"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemadmin"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/internal/workload"
)

// openRecords is how many indeterminate records a filled store has beside its completed ones.
const openRecords = 10

// storeSizes returns the records of a usual store, and of one ten times as large.
func storeSizes() [2]int { return [2]int{workload.Scale(20_000), workload.Scale(200_000)} }

func referenced(i int) idemkv.Request {
	req := workload.Request(i)
	req.Reference = fmt.Sprint("order-", i)
	return req
}

func fill(b *testing.B, store idemkv.Store, records int) {
	run(b, 256, 0, records+openRecords, func(ctx context.Context, i int) error {
		claim, err := store.Claim(ctx, referenced(i))
		if err != nil {
			return err
		}
		u := idemkv.Update{Kind: idemkv.Abandon}
		if i < records {
			u = idemkv.Update{Kind: idemkv.Complete, Result: idemkv.Result{Body: results.Result(i, workload.ResultSize)}}
		}
		_, err = store.Update(ctx, claim.Token, u)
		return err
	})
}

// onBothSizes runs an op n times on each store, in turns, and reports both times and their ratio.
func onBothSizes[Store any](b *testing.B, n int, stores [2]Store, op func(ctx context.Context, s Store, i int) error) {
	n = workload.Scale(n)
	on := func(s Store) workload.Op { return func(ctx context.Context, i int) error { return op(ctx, s, i) } }
	samples := inTurns(b, 1, 0, n, min(n, 10), on(stores[0]), on(stores[1]))
	usual, large := samples[0].Quantile(0.5).Seconds(), samples[1].Quantile(0.5).Seconds()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(1e3*usual, "usual-ms")
	b.ReportMetric(1e3*large, "large-ms")
	b.ReportMetric(large/usual, "x-usual")
}

// A commandStore is a filled store, as the command is told of it.
type commandStore struct {
	records int
	env     []string
	dir     string // if it is a stopped store
	scratch string
}

func (s commandStore) request(i int) idemkv.Request {
	return referenced(int(workload.Mix(uint64(i)) % uint64(s.records)))
}

func (s commandStore) path(name string, i int) string {
	return filepath.Join(s.scratch, fmt.Sprint(name, i))
}

const (
	inDirectory = "directory"
	atURL       = "url"
	inPostgres  = "postgres"
)

// A lookup that finds nothing exits with an error, and so fails the benchmark.
var commandVerbs = []struct {
	name    string
	runs    int
	targets []string // nil for all
	args    func(s commandStore, i int) []string
}{
	{"get", 9, nil, func(s commandStore, i int) []string { return []string{"get", s.request(i).Scope, s.request(i).Key} }},
	{"find-reference", 9, nil, func(s commandStore, i int) []string { return []string{"find", "--reference", s.request(i).Reference} }},
	{"find-request-id", 9, nil, func(s commandStore, i int) []string { return []string{"find", "--request-id", s.request(i).RequestID} }},
	{"find-key", 3, nil, func(s commandStore, i int) []string { return []string{"find", "--key", s.request(i).Key} }},
	{"find-scope-key", 3, nil, func(s commandStore, i int) []string {
		return []string{"find", "--scope", s.request(i).Scope, "--key", s.request(i).Key}
	}},
	{"unresolved", 9, nil, always("unresolved")},
	{"list-1000", 5, nil, always("find")},
	{"list-all", 1, nil, always("find", "--limit", "0")},
	{"stats", 9, nil, always("stats")},
	{"verify", 3, []string{inDirectory}, func(s commandStore, _ int) []string { return []string{"verify", s.dir} }},
	{"backup", 1, []string{inDirectory, atURL}, func(s commandStore, i int) []string { return []string{"backup", s.path("backup", i)} }},
	{"restore", 1, []string{inDirectory}, func(s commandStore, i int) []string {
		return []string{"restore", s.path("original", 0), s.path("restored", i)}
	}},
	{"compact", 1, []string{inDirectory, atURL}, always("compact")},
}

func always(args ...string) func(commandStore, int) []string {
	return func(commandStore, int) []string { return args }
}

func buildCommand(b *testing.B) (binary string) {
	binary = filepath.Join(b.TempDir(), "idemkv.exe")
	out, err := exec.CommandContext(b.Context(), "go", "build", "-buildvcs=false", "-o", binary, "../cmd/idemkv").CombinedOutput()
	require.NoError(b, err, "%s", out)
	return binary
}

// BenchmarkCommand times the idemkv command from its start to its exit.
func BenchmarkCommand(b *testing.B) {
	binary := buildCommand(b)
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "IDEMKV_") || strings.HasPrefix(v, "PG") })
	command := func(ctx context.Context, s commandStore, args ...string) error {
		var stderr strings.Builder
		cmd := exec.CommandContext(ctx, binary, args...)
		cmd.Env, cmd.Stderr = slices.Concat(inherited, s.env), &stderr
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("%w: %s", err, &stderr)
		}
		return nil
	}

	for _, target := range []struct {
		name string
		open func(*testing.B, int) commandStore
	}{{inDirectory, stoppedStore}, {atURL, servedStore}, {inPostgres, postgresStore}} {
		b.Run(target.name, func(b *testing.B) {
			var stores [2]commandStore
			for k, records := range storeSizes() {
				s := target.open(b, records)
				s.records, s.scratch = records, b.TempDir()
				if s.dir != "" {
					require.NoError(b, command(b.Context(), s, "backup", s.path("original", 0)))
				}
				stores[k] = s
			}
			for _, verb := range commandVerbs {
				if verb.targets != nil && !slices.Contains(verb.targets, target.name) {
					continue
				}
				b.Run(verb.name, func(b *testing.B) {
					onBothSizes(b, verb.runs, stores, func(ctx context.Context, s commandStore, i int) error {
						return command(ctx, s, verb.args(s, i)...)
					})
				})
			}
		})
	}
}

func stoppedStore(b *testing.B, records int) commandStore {
	dir := b.TempDir()
	eng := openEngineAt(b, dir, idemkv.Options{})
	fill(b, eng, records)
	require.NoError(b, eng.Close())
	return commandStore{dir: dir, env: []string{"IDEMKV_STORE=" + dir}}
}

func servedStore(b *testing.B, records int) commandStore {
	const token = "token-of-the-benchmark"
	eng := openEngine(b, idemkv.Options{})
	fill(b, eng, records)
	authorize, err := idemadmin.BearerTokens(idemadmin.Credential{
		Actor: "bench", Token: token, Access: []idemadmin.Access{idemadmin.Read, idemadmin.Change, idemadmin.Backup},
	})
	require.NoError(b, err)
	handler, err := idemadmin.New(eng.Engine, idemadmin.Options{Authorize: authorize})
	require.NoError(b, err)
	server := httptest.NewServer(handler)
	b.Cleanup(server.Close)
	return commandStore{env: []string{"IDEMKV_STORE=" + server.URL, "IDEMKV_TOKEN=" + token}}
}

func postgresStore(b *testing.B, records int) commandStore {
	server := pgtest.Start(b)
	filledPostgres(b, server, records)
	return commandStore{env: []string{"IDEMKV_STORE=" + server.URL()}}
}
