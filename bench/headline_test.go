package bench

import (
	"path/filepath"
	"testing"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

// BenchmarkHeadline loads three million keys from empty into plain Pebble and then
// into the engine, and replays them on both in turns.
func BenchmarkHeadline(b *testing.B) {
	keys, dir := workload.Scale(3_000_000), b.TempDir()
	plain := openPlain(b, filepath.Join(dir, "plain"), nil)
	eng := openEngineAt(b, filepath.Join(dir, "idemkv"), idemkv.Options{})

	var plainLoad, ourLoad workload.Sample
	b.Run("first-time/plain", func(b *testing.B) {
		plainLoad = workload.Bench(b, 256, plainLoad.Requests, keys, workload.FirstTime(plain, results, workload.ResultSize))
	})
	plain.Settle() // or its compactions would run in the engine's time
	b.Run("first-time/idemkv", func(b *testing.B) {
		ourLoad = workload.Bench(b, 256, ourLoad.Requests, keys, workload.FirstTime(eng, results, workload.ResultSize))
		if plainLoad.Requests > 0 {
			b.ReportMetric(ourLoad.Rate()/plainLoad.Rate(), "x-plain")
		}
	})

	for _, replay := range []struct {
		name             string
		latest, requests int
		prepare          func(*testing.B, string)
	}{
		{"replay-one", 1, 10_000_000, nil},
		{"replay-recent", min(10_000, keys), 5_000_000, nil},
		{"replay-any", keys, 1_500_000, readFiles},
		// So few that most of them find their block unread.
		{"replay-any-evicted", keys, 100_000, evictFiles},
	} {
		b.Run(replay.name, func(b *testing.B) {
			if plainLoad.Requests == 0 || ourLoad.Requests == 0 {
				b.Skip("needs both first-time benchmarks")
			}
			if replay.prepare != nil {
				replay.prepare(b, dir)
			}
			op := func(c workload.Contender, loaded int) workload.Op {
				return workload.Replay(c, results, workload.ResultSize, loaded-replay.latest, replay.latest)
			}
			s := alternate(b, 64, 0, workload.Scale(replay.requests), op(eng, ourLoad.Requests), op(plain, plainLoad.Requests))
			b.ReportMetric(s[1].Rate(), "plain-req/s")
			b.ReportMetric(s[0].Rate()/s[1].Rate(), "x-plain")
		})
	}
}
