package bench

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

// A side is plain Pebble or the engine.
type side struct {
	workload.Contender
	dir string
	// compare notes the baseline's rate for some work, or reports the engine's against it.
	compare func(b *testing.B, work string, s workload.Sample)
}

// cache reads the side's files, which a system may have put out of its page cache.
func (s side) cache() {
	_ = filepath.WalkDir(s.dir, func(path string, _ os.DirEntry, _ error) error {
		_, _ = os.ReadFile(path) // it may be a directory, or compacted away
		return nil
	})
}

// againstPlain runs body on a fresh baseline and then on a fresh engine. One is
// closed before the other starts, so that its compactions slow nobody else.
func againstPlain(b *testing.B, fs vfs.FS, body func(*testing.B, side)) {
	rates := map[string]float64{}
	b.Run("plain", func(b *testing.B) {
		dir := b.TempDir()
		body(b, side{openPlain(b, dir, fs), dir, func(_ *testing.B, work string, s workload.Sample) { rates[work] = s.Rate() }})
	})
	b.Run("idemkv", func(b *testing.B) {
		dir := b.TempDir()
		body(b, side{openEngineAt(b, dir, idemkv.Options{FS: fs}), dir, func(b *testing.B, work string, s workload.Sample) {
			if rate, ok := rates[work]; ok {
				b.ReportMetric(s.Rate()/rate, "x-plain")
			}
		}})
	})
}

// BenchmarkHeadline loads three million keys from empty and replays them.
func BenchmarkHeadline(b *testing.B) {
	keys := workload.Scale(3_000_000)
	againstPlain(b, nil, func(b *testing.B, c side) {
		load, loaded := workload.FirstTime(c.Contender, results, workload.ResultSize), 0
		b.Run("first-time", func(b *testing.B) {
			s := workload.Bench(b, 256, loaded, keys, load)
			loaded += s.Requests
			c.compare(b, "first-time", s)
		})
		for pass, replay := range []struct {
			name             string
			latest, requests int
		}{
			{"replay-one", 1, 10_000_000},
			{"replay-recent", 10_000, 5_000_000},
			{"replay-any-as-left", keys, 1_000_000},
			{"replay-any", keys, 1_000_000},
		} {
			b.Run(replay.name, func(b *testing.B) {
				if loaded == 0 { // -bench left first-time out
					loaded = run(b, 256, 0, keys, load).Requests
				}
				if replay.name == "replay-any" {
					c.cache()
				}
				latest := min(replay.latest, loaded)
				op := workload.Replay(c.Contender, results, workload.ResultSize, loaded-latest, latest)
				c.compare(b, replay.name, workload.Bench(b, 64, pass<<28, workload.Scale(replay.requests), op))
			})
		}
	})
}
