package bench

import (
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

// baseline holds plain Pebble's rates by the name of the work.
type baseline map[string]float64

// againstPlain runs body on a fresh baseline and then on a fresh engine. One is
// closed before the other starts, so that its compactions slow nobody else.
func againstPlain(b *testing.B, fs vfs.FS, body func(*testing.B, workload.Contender, func(b *testing.B, work string, s workload.Sample))) {
	rates := baseline{}
	b.Run("plain", func(b *testing.B) {
		plain, err := workload.OpenPlain(b.TempDir(), fs)
		require.NoError(b, err)
		defer func() { require.NoError(b, plain.Close()) }()
		body(b, plain, func(_ *testing.B, work string, s workload.Sample) { rates[work] = s.Rate() })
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
	againstPlain(b, nil, func(b *testing.B, c workload.Contender, compare func(*testing.B, string, workload.Sample)) {
		load, loaded := workload.FirstTime(c, results, workload.ResultSize), 0
		b.Run("first-time", func(b *testing.B) {
			s := workload.Bench(b, 256, loaded, keys, load)
			loaded += s.Requests
			compare(b, "first-time", s)
		})
		for _, replay := range []struct {
			name           string
			latest, counts int
		}{
			{"replay-one", 1, 10_000_000},
			{"replay-recent", 10_000, 5_000_000},
			{"replay-any", keys, 1_000_000},
		} {
			b.Run(replay.name, func(b *testing.B) {
				if loaded == 0 { // -bench left first-time out
					_, err := workload.Run(256, 0, keys, load)
					require.NoError(b, err)
					loaded = keys
				}
				op := workload.Replay(c, results, workload.ResultSize, loaded-replay.latest, replay.latest)
				compare(b, replay.name, workload.Bench(b, 64, 0, workload.Scale(replay.counts), op))
			})
		}
	})
}
