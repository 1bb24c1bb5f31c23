package bench

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/faultfs"
	"github.com/idemkv/idemkv/internal/workload"
)

// BenchmarkFewCallers runs in turns with plain Pebble and with two bare
// fdatasyncs. A store is "young" until Pebble reuses its WAL files, which takes
// plain Pebble longer, so "warm" is the harder comparison.
func BenchmarkFewCallers(b *testing.B) {
	for _, age := range []struct {
		name string
		keys int
	}{{"young", 0}, {"warm", 400_000}} {
		for _, callers := range []int{1, 16} {
			b.Run(fmt.Sprintf("%s/callers=%d", age.name, callers), func(b *testing.B) {
				ours := workload.FirstTime(openEngine(b, idemkv.Options{}), results, workload.ResultSize)
				plain := workload.FirstTime(openPlain(b, b.TempDir(), nil), results, workload.ResultSize)
				loaded := workload.Scale(age.keys)
				run(b, 256, 0, loaded, plain)
				run(b, 256, 0, loaded, ours)
				s := alternate(b, callers, loaded, workload.Scale(10_000*min(callers, 6)), ours, plain)
				bare := run(b, 1, 0, workload.Scale(2000), twoSyncs(b))
				b.ReportMetric(s[0].Rate()/s[1].Rate(), "x-plain")
				b.ReportMetric(float64(s[0].Quantile(0.5))/float64(bare.Quantile(0.5)), "p50/two-fdatasyncs")
			})
		}
	}
}

// twoSyncs is the floor: two writes over blocks that exist, each with an fdatasync.
func twoSyncs(b *testing.B) workload.Op {
	f, err := vfs.Default.Create(filepath.Join(b.TempDir(), "floor"), vfs.WriteCategoryUnspecified)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, f.Close()) })
	const pages = 1024
	for range pages {
		_, err = f.Write(make([]byte, 4096))
		require.NoError(b, err)
	}
	require.NoError(b, f.Sync())
	return func(_ context.Context, i int) error {
		for _, size := range []int{170, 170 + workload.ResultSize} {
			if _, err := f.WriteAt(results.Result(i, size), int64(i%pages)*4096); err != nil {
				return err
			}
			if err := f.SyncData(); err != nil {
				return err
			}
		}
		return nil
	}
}

func firstTimeAgainstPlain(b *testing.B, fs vfs.FS, callers, size, n int) {
	againstPlain(b, fs, func(b *testing.B, c side) {
		c.compare(workload.Bench(b, callers, 0, max(workload.Scale(n), callers), workload.FirstTime(c.Contender, results, size)))
	})
}

func BenchmarkResultSize(b *testing.B) {
	b.Run("64B", func(b *testing.B) { firstTimeAgainstPlain(b, nil, 256, 64, 1_000_000) })
	b.Run("5KiB", func(b *testing.B) { firstTimeAgainstPlain(b, nil, 256, 10*workload.ResultSize, 300_000) })
	b.Run("64KiB", func(b *testing.B) { firstTimeAgainstPlain(b, nil, 256, 64<<10, 30_000) })
}

// slowDisk adds 2 ms to every sync, as a cloud volume does.
func slowDisk() vfs.FS {
	return &faultfs.FS{FS: disk.OS, Hook: faultfs.Before(func(op faultfs.Op, _ string) error {
		if op == faultfs.Sync {
			time.Sleep(2 * time.Millisecond)
		}
		return nil
	})}
}

func BenchmarkSlowDisk(b *testing.B) {
	for _, callers := range []int{1, 256, 4096} {
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) {
			firstTimeAgainstPlain(b, slowDisk(), callers, workload.ResultSize, min(400*callers, 400_000))
		})
	}
}

// BenchmarkSlowDiskLimits compares a crowd on the slow disk with the most that it could reach. For 256 callers
// that is 256 times one caller's rate, and for 4,096 it is the rate on the fast disk.
func BenchmarkSlowDiskLimits(b *testing.B) {
	warm := func(fs vfs.FS) workload.Op { // until Pebble reuses its WAL files
		op := workload.FirstTime(openEngine(b, idemkv.Options{FS: fs}), results, workload.ResultSize)
		run(b, 4096, 1<<40, workload.Scale(400_000), op)
		return op
	}
	slow, fast, next := warm(slowDisk()), warm(nil), 0
	turn := func(b *testing.B, into *workload.Sample, callers, n int, op workload.Op) {
		n = workload.Scale(n)
		into.Add(run(b, callers, next, n, op))
		next += n
	}
	b.Run("callers=256", func(b *testing.B) {
		var lone, crowd workload.Sample
		for b.Loop() {
			for range 10 {
				turn(b, &lone, 1, 100, slow)
				turn(b, &crowd, 256, 100*256, slow)
			}
		}
		crowd.Report(b)
		b.ReportMetric(crowd.Rate()/256/lone.Rate(), "x-256-lone")
	})
	b.Run("callers=4096", func(b *testing.B) {
		var onSlow, onFast, fewOnFast workload.Sample
		for b.Loop() {
			for range 5 {
				turn(b, &onSlow, 4096, 200_000, slow)
				turn(b, &onFast, 4096, 200_000, fast)
				turn(b, &fewOnFast, 256, 200_000, fast)
			}
		}
		onSlow.Report(b)
		b.ReportMetric(onSlow.Rate()/onFast.Rate(), "x-fast")
		b.ReportMetric(onSlow.Rate()/fewOnFast.Rate(), "x-fast-256")
	})
}

func BenchmarkShards(b *testing.B) {
	for _, shards := range []int{1, 2, 4} {
		b.Run(fmt.Sprint("shards=", shards), func(b *testing.B) {
			eng := openEngine(b, idemkv.Options{Shards: shards})
			workload.Bench(b, 256, 0, workload.Scale(1_000_000), workload.FirstTime(eng, results, workload.ResultSize))
		})
	}
}

func BenchmarkEncryption(b *testing.B) {
	encrypted := openEngine(b, idemkv.Options{EncryptionKey: workload.Noise()[:32]})
	s := alternate(b, 256, 0, workload.Scale(1_500_000),
		workload.FirstTime(encrypted, results, workload.ResultSize),
		workload.FirstTime(openEngine(b, idemkv.Options{}), results, workload.ResultSize))
	b.ReportMetric(s[0].Rate()/s[1].Rate(), "x-unencrypted")
}
