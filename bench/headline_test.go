package bench

import (
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

// A comparer notes the baseline's rate for some work, or reports the engine's against it.
type comparer func(b *testing.B, work string, s workload.Sample)

// againstPlain runs body on a fresh baseline and then on a fresh engine. One is
// closed before the other starts, so that its compactions slow nobody else.
func againstPlain(b *testing.B, fs vfs.FS, body func(*testing.B, workload.Contender, comparer)) {
	rates := map[string]float64{}
	b.Run("plain", func(b *testing.B) {
		body(b, openPlain(b, fs), func(_ *testing.B, work string, s workload.Sample) { rates[work] = s.Rate() })
	})
	b.Run("idemkv", func(b *testing.B) {
		body(b, openEngine(b, idemkv.Options{FS: fs}), func(b *testing.B, work string, s workload.Sample) {
			if rate, ok := rates[work]; ok {
				b.ReportMetric(s.Rate()/rate, "x-plain")
			}
		})
	})
}

// BenchmarkHeadline loads three million keys from empty and replays them.
func BenchmarkHeadline(b *testing.B) {
	keys := workload.Scale(3_000_000)
	againstPlain(b, nil, func(b *testing.B, c workload.Contender, compare comparer) {
		load, loaded := workload.FirstTime(c, results, workload.ResultSize), 0
		b.Run("first-time", func(b *testing.B) {
			s := workload.Bench(b, 256, loaded, keys, load)
			loaded += s.Requests
			compare(b, "first-time", s)
		})
		for pass, replay := range []struct {
			name             string
			latest, requests int
		}{
			{"replay-one", 1, 10_000_000},
			{"replay-recent", 10_000, 5_000_000},
			// The first pass also measures whether the system still has the tables in its page cache.
			{"replay-any-first-pass", keys, 1_000_000},
			{"replay-any", keys, 1_000_000},
		} {
			b.Run(replay.name, func(b *testing.B) {
				if loaded == 0 { // -bench left first-time out
					loaded = run(b, 256, 0, keys, load).Requests
				}
				latest := min(replay.latest, loaded)
				op := workload.Replay(c, results, workload.ResultSize, loaded-latest, latest)
				compare(b, replay.name, workload.Bench(b, 64, pass<<28, workload.Scale(replay.requests), op))
			})
		}
	})
}
