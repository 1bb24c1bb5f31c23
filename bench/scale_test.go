package bench

import (
	"context"
	"flag"
	"os"
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/workload"
)

var huge = flag.Bool("huge", false, "also load 100 million keys, and then as many as take half of the free disk")

// BenchmarkScale loads a store from empty, and measures what each key then costs.
func BenchmarkScale(b *testing.B) {
	b.Run("10M", func(b *testing.B) {
		s := newGrowingStore(b, workload.ResultSize)
		s.measure(b, workload.Scale(10_000_000))
	})
	if *huge {
		b.Run("empty-results", func(b *testing.B) {
			s := newGrowingStore(b, 0)
			usage, err := disk.OS.GetDiskUsage(s.dir)
			require.NoError(b, err)
			b.Run("100M", func(b *testing.B) { s.measure(b, workload.Scale(100_000_000)) })
			if keys := workload.Scale(int(usage.AvailBytes / 2 / s.bytesPerKey)); keys > s.keys {
				b.Run("half-disk", func(b *testing.B) { s.measure(b, keys) })
			}
		})
	}
}

// A growingStore is loaded in stages, and is closed between them.
type growingStore struct {
	dir        string
	resultSize int

	keys        int
	loading     time.Duration
	bytesPerKey uint64
	// The first 15% of the first stage's keys, the peak memory with those, and what each wrote.
	fewKeys, fewPeakKB int64
	earlyWritten       float64
}

func newGrowingStore(b *testing.B, resultSize int) *growingStore {
	return &growingStore{dir: b.TempDir(), resultSize: resultSize, bytesPerKey: 1}
}

func (g *growingStore) load(b *testing.B, eng workload.Engine, keys int) {
	g.loading += run(b, 256, g.keys, keys-g.keys, workload.FirstTime(eng, results, g.resultSize)).Elapsed
	g.keys = keys
}

// measure grows the store to that many keys, and runs the benchmarks on it.
func (g *growingStore) measure(b *testing.B, keys int) {
	resetPeakMemory()
	eng := openEngineAt(b, g.dir, idemkv.Options{})
	if g.keys == 0 {
		written := procValue("io", "wchar")
		g.load(b, eng, keys*15/100)
		g.fewKeys, g.fewPeakKB = int64(g.keys), procValue("status", "VmHWM")
		g.earlyWritten = float64(procValue("io", "wchar")-written) / float64(g.keys)
	}
	g.load(b, eng, keys)
	peakKB := procValue("status", "VmHWM")

	b.Run("find", func(b *testing.B) { benchmarkFind(b, eng, keys, g.resultSize > 0) })
	b.Run("replay-old", func(b *testing.B) { benchmarkOldReplays(b, eng, g.dir, keys, g.resultSize) })
	s := stats(b, eng)
	g.bytesPerKey = uint64(s.DiskBytes / s.Records)
	b.Run("size", func(b *testing.B) {
		for b.Loop() {
			stats(b, eng)
		}
		b.ReportMetric(float64(keys), "keys")
		b.ReportMetric(float64(s.IndexBytes)/float64(s.Records), "index-B/key")
		b.ReportMetric(float64(s.DiskBytes)/float64(s.Records), "disk-B/key")
		b.ReportMetric(float64(s.RewrittenBytes), "rewritten-B")
		b.ReportMetric(g.loading.Seconds(), "load-s")
		b.ReportMetric(float64(peakKB)/1000, "peak-RSS-MB")
		b.ReportMetric(float64(peakKB-g.fewPeakKB)*1024/float64(int64(keys)-g.fewKeys), "RSS-B/further-key")
	})
	require.NoError(b, eng.Close())
	for _, after := range []string{"close", "kill"} { // each child ends by being killed
		b.Run("reopen-after-"+after, func(b *testing.B) {
			var r reopening
			for b.Loop() {
				r = reopenInChild(b, g.dir)
			}
			require.GreaterOrEqual(b, r.Records, int64(keys))
			b.ReportMetric(float64(r.Took), "ns/op")
			b.ReportMetric(100*r.Took.Seconds()/g.loading.Seconds(), "%-of-load")
			b.ReportMetric(float64(r.IndexBytes)/float64(r.Records), "index-B/key")
			b.ReportMetric(float64(r.ResidentKB)/1000, "RSS-MB")
		})
	}

	// In turns with a store of a million keys, since a machine's speed drifts over a long load.
	b.Run("first-time", func(b *testing.B) {
		small := workload.FirstTime(openEngine(b, idemkv.Options{}), results, g.resultSize)
		large := workload.FirstTime(openEngineAt(b, g.dir, idemkv.Options{}), results, g.resultSize)
		unused, million := 1<<40+keys*16, workload.Scale(1_000_000)
		run(b, 256, 0, million, small)
		written := procValue("io", "wchar")
		run(b, 256, unused, million, large)
		late := float64(procValue("io", "wchar")-written) / float64(million)
		s := alternate(b, 256, unused+million, million, large, small)
		b.ReportMetric(s[0].Rate()/s[1].Rate(), "x-1M")
		b.ReportMetric(g.earlyWritten, "early-written-B/req")
		b.ReportMetric(late, "late-written-B/req")
	})
}

// resetPeakMemory has Linux count this process's peak from now on.
func resetPeakMemory() {
	debug.FreeOSMemory()
	_ = os.WriteFile("/proc/self/clear_refs", []byte("5"), 0) // other systems report no peak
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

// benchmarkFind looks up request IDs, and keys without their scope. The full scan is a listing of a scope that no record has.
func benchmarkFind(b *testing.B, eng workload.Engine, keys int, withScan bool) {
	find := func(query func(idemkv.Request) idemkv.Query) func(*testing.B) {
		return func(b *testing.B) {
			workload.Bench(b, 1, 0, 10, func(ctx context.Context, i int) error {
				return finds(ctx, eng, query(workload.Request(int(workload.Mix(uint64(i))%uint64(keys)))), 1)
			})
		}
	}
	b.Run("request-ID", find(func(r idemkv.Request) idemkv.Query { return idemkv.Query{RequestID: r.RequestID} }))
	b.Run("key-alone", find(func(r idemkv.Request) idemkv.Query { return idemkv.Query{Key: r.Key} }))
	if withScan {
		b.Run("scan", func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, finds(b.Context(), eng, idemkv.Query{Scope: "nobody"}, 0))
			}
		})
	}
}
