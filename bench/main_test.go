package bench

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/workload"
)

var results = workload.JSON()

// TestMain runs each workload once, at its stated size, unless -benchtime says otherwise.
func TestMain(m *testing.M) {
	if dir := os.Getenv(reopenEnv); dir != "" {
		os.Exit(reopenAsChild(dir))
	}
	_ = flag.Set("test.benchtime", "1x") // a default: the flags are parsed later
	os.Exit(m.Run())
}

func openPlain(b *testing.B, dir string, fs vfs.FS) *workload.Plain {
	b.Helper()
	plain, err := workload.OpenPlain(dir, fs)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, plain.Close()) })
	return plain
}

func run(b *testing.B, callers, first, n int, op workload.Op) workload.Sample {
	b.Helper()
	s, err := workload.Run(callers, first, n, op)
	require.NoError(b, err)
	return s
}

// alternate is workload.Alternate as the body of a benchmark, which reports the first op.
func alternate(b *testing.B, callers, first, n int, ops ...workload.Op) []workload.Sample {
	b.Helper()
	totals := inTurns(b, callers, first, n, min(max(n/callers/50, 2), 40), ops...)
	totals[0].Report(b)
	return totals
}

// inTurns runs workload.Alternate once for each iteration, on requests of its own.
func inTurns(b *testing.B, callers, first, n, turns int, ops ...workload.Op) []workload.Sample {
	b.Helper()
	totals := make([]workload.Sample, len(ops))
	for b.Loop() {
		shifted := make([]workload.Op, len(ops))
		for k, op := range ops {
			shifted[k] = func(ctx context.Context, i int) error { return op(ctx, first+i) }
		}
		samples, err := workload.Alternate(callers, n, turns, shifted...)
		require.NoError(b, err)
		for k := range samples {
			totals[k].Add(samples[k])
		}
		first += max(n, turns) * len(ops)
	}
	return totals
}

// A side is plain Pebble or the engine.
type side struct {
	workload.Contender
	// compare notes the baseline's rate, or reports the engine's against it.
	compare func(workload.Sample)
}

// againstPlain runs body on a fresh baseline and then on a fresh engine. One is
// closed before the other starts, so that its compactions slow nobody else.
func againstPlain(b *testing.B, fs vfs.FS, body func(*testing.B, side)) {
	var rate float64
	b.Run("plain", func(b *testing.B) {
		body(b, side{openPlain(b, b.TempDir(), fs), func(s workload.Sample) { rate = s.Rate() }})
	})
	b.Run("idemkv", func(b *testing.B) {
		body(b, side{openEngine(b, idemkv.Options{FS: fs}), func(s workload.Sample) {
			if rate > 0 {
				b.ReportMetric(s.Rate()/rate, "x-plain")
			}
		}})
	})
}

func stats(b *testing.B, eng workload.Engine) idemkv.Stats {
	b.Helper()
	s, err := eng.Stats(b.Context())
	require.NoError(b, err)
	return s
}

func openEngine(b *testing.B, opts idemkv.Options) workload.Engine {
	b.Helper()
	return openEngineAt(b, b.TempDir(), opts)
}

func openEngineAt(b *testing.B, dir string, opts idemkv.Options) workload.Engine {
	b.Helper()
	eng, err := idemkv.Open(dir, opts)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, eng.Close()) })
	return workload.Engine{Engine: eng}
}

// finds fails unless q matches exactly that many records.
func finds(ctx context.Context, s idemkv.Finder, q idemkv.Query, want int) error {
	found := 0
	for _, err := range s.Find(ctx, q) {
		if found++; err != nil {
			return err
		}
	}
	if found != want {
		return fmt.Errorf("found %d records, and not %d", found, want)
	}
	return nil
}

// eachFile visits the files and directories under dir.
func eachFile(dir string, visit func(path string)) {
	_ = filepath.WalkDir(dir, func(path string, _ os.DirEntry, _ error) error { // files come and go
		visit(path)
		return nil
	})
}

// readFiles brings the files under dir into the page cache.
func readFiles(_ *testing.B, dir string) {
	eachFile(dir, func(path string) { _, _ = os.ReadFile(path) })
}

// evictFiles takes them out of it.
func evictFiles(b *testing.B, dir string) {
	if runtime.GOOS != "linux" {
		b.Skip("evicting files from the page cache needs Linux")
	}
	eachFile(dir, func(path string) { disk.Evict(disk.OS, path) })
}
