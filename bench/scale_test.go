package bench

import (
	"context"
	"flag"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

var huge = flag.Bool("huge", false, "also load 100 million keys, which takes 40 GB of disk")

// BenchmarkScale loads a store from empty, and measures what each key then costs.
func BenchmarkScale(b *testing.B) {
	b.Run("10M", func(b *testing.B) { benchmarkScale(b, workload.Scale(10_000_000), workload.ResultSize) })
	if *huge {
		b.Run("100M", func(b *testing.B) { benchmarkScale(b, workload.Scale(100_000_000), 32) })
	}
}

func benchmarkScale(b *testing.B, keys, size int) {
	dir := b.TempDir()
	eng := openEngineAt(b, dir, idemkv.Options{})
	load := workload.FirstTime(eng, results, size)
	written := procValue("io", "wchar")
	few := keys * 15 / 100
	early := run(b, 256, 0, few, load)
	earlyPeak := procValue("status", "VmHWM")
	earlyWritten := procValue("io", "wchar") - written
	loading := early.Elapsed + run(b, 256, few, keys-few, load).Elapsed
	peak := procValue("status", "VmHWM")

	b.Run("replay-old", func(b *testing.B) { benchmarkOldReplays(b, eng, dir, keys, size) })
	b.Run("find", func(b *testing.B) { benchmarkFind(b, eng, keys) })
	b.Run("size", func(b *testing.B) {
		var s idemkv.Stats
		for b.Loop() {
			s = stats(b, eng)
		}
		b.ReportMetric(float64(s.IndexBytes)/float64(keys), "index-B/key")
		b.ReportMetric(float64(s.DiskBytes)/float64(keys), "disk-B/key")
		b.ReportMetric(float64(s.RewrittenBytes), "rewritten-B")
		b.ReportMetric(loading.Seconds(), "load-s")
		// The peak is the process's, so these hold only for the first benchmark that it runs.
		b.ReportMetric(float64(peak)/1000, "peak-RSS-MB")
		b.ReportMetric(float64(peak-earlyPeak)*1024/float64(keys-few), "RSS-B/further-key")
	})
	require.NoError(b, eng.Close())
	for _, after := range []string{"close", "kill"} { // each child ends by being killed
		b.Run("reopen-after-"+after, func(b *testing.B) {
			var r reopening
			for b.Loop() {
				r = reopenInChild(b, dir)
			}
			require.GreaterOrEqual(b, r.Records, int64(keys))
			b.ReportMetric(float64(r.Took), "ns/op")
			b.ReportMetric(100*r.Took.Seconds()/loading.Seconds(), "%-of-load")
			b.ReportMetric(float64(r.IndexBytes)/float64(r.Records), "index-B/key")
			b.ReportMetric(float64(r.ResidentKB)/1000, "RSS-MB")
		})
	}

	// In turns with a store of a tenth the size, since a machine's speed drifts over a long load.
	b.Run("first-time", func(b *testing.B) {
		small := workload.FirstTime(openEngine(b, idemkv.Options{}), results, size)
		run(b, 256, 0, workload.Scale(1_000_000), small)
		large := workload.FirstTime(openEngineAt(b, dir, idemkv.Options{}), results, size)
		s := alternate(b, 256, keys, workload.Scale(600_000), large, small)
		b.ReportMetric(s[0].Rate()/s[1].Rate(), "x-1M")
		written := procValue("io", "wchar")
		late := run(b, 256, 1<<40, workload.Scale(1_000_000), large)
		b.ReportMetric(float64(earlyWritten)/float64(early.Requests), "early-written-B/req")
		b.ReportMetric(float64(procValue("io", "wchar")-written)/float64(late.Requests), "late-written-B/req")
	})
}

// benchmarkOldReplays has one caller retry keys of the older half, with none of the store's files in the page cache.
func benchmarkOldReplays(b *testing.B, eng workload.Engine, dir string, keys, size int) {
	n := workload.Scale(5000)
	evictFiles(b, dir)
	calls, bytes := procValue("io", "syscr"), procValue("io", "read_bytes")
	workload.Bench(b, 1, 0, n, workload.Replay(eng, results, size, 0, keys/2))
	b.ReportMetric(float64(procValue("io", "syscr")-calls)/float64(n), "reads/op")
	b.ReportMetric(float64(procValue("io", "read_bytes")-bytes)/float64(n), "disk-B/op")
}

// benchmarkFind looks up request IDs. The full scan is a listing of a scope that no record has.
func benchmarkFind(b *testing.B, eng workload.Engine, keys int) {
	start := time.Now()
	require.NoError(b, finds(b.Context(), eng, idemkv.Query{Scope: "nobody"}, 0))
	scan := time.Since(start)
	s := workload.Bench(b, 1, 0, 20, func(ctx context.Context, i int) error {
		return finds(ctx, eng, idemkv.Query{RequestID: workload.Request(int(workload.Mix(uint64(i)) % uint64(keys))).RequestID}, 1)
	})
	b.ReportMetric(scan.Seconds(), "scan-s")
	b.ReportMetric(scan.Seconds()*s.Rate(), "x-scan")
}
