package bench

import (
	"context"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

var crowds = []int{2, 16, 256, 4096}

func race(b *testing.B, callers int, op func(context.Context, int) (bool, error), done func()) (s workload.Sample, keys int) {
	b.Helper()
	each := max(workload.Scale(min(4000, 800_000/callers)), 2)
	for b.Loop() {
		sample, err := workload.Race(callers, keys, each, op, done)
		require.NoError(b, err)
		s.Add(sample)
		keys += each
	}
	s.Report(b)
	b.ReportMetric(float64(keys)/s.Elapsed.Seconds(), "keys/s")
	return s, keys
}

// BenchmarkContention has a crowd race for each fresh key. It fails unless each has one winner.
func BenchmarkContention(b *testing.B) {
	for _, callers := range crowds {
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) {
			againstPlain(b, nil, func(b *testing.B, c side) {
				s, keys := race(b, callers, workload.Contend(c.Contender, results), nil)
				c.compare(s)
				if eng, ok := c.Contender.(workload.Engine); ok {
					b.ReportMetric(float64(stats(b, eng).Writes)/float64(keys), "writes/key")
				}
			})
		})
	}
}

// BenchmarkDoWaiters holds each execution until all its duplicates wait, and
// times from the function's return, so including the result's sync, to the last of them.
func BenchmarkDoWaiters(b *testing.B) {
	for _, waiters := range crowds {
		b.Run(fmt.Sprint("waiters=", waiters), func(b *testing.B) {
			eng := openEngine(b, idemkv.Options{})
			var entered atomic.Int64
			var finished time.Time
			var release workload.Sample
			race(b, waiters+1, func(ctx context.Context, key int) (bool, error) {
				req := workload.Request(key)
				req.Wait = time.Minute
				entered.Add(1)
				_, replayed, err := idemkv.Do(ctx, eng, req, func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
					for entered.Load() <= int64(waiters) || stats(b, eng).Waiters < int64(waiters) {
						runtime.Gosched()
					}
					finished = time.Now()
					return idemkv.Result{Body: results.Result(key, workload.ResultSize)}, nil
				})
				return !replayed, err
			}, func() {
				release.Latencies = append(release.Latencies, time.Since(finished))
				entered.Store(0)
			})
			b.ReportMetric(float64(release.Quantile(0.5))/1e3, "last-waiter-p50-µs")
			b.ReportMetric(float64(release.Quantile(0.99))/1e3, "last-waiter-p99-µs")
		})
	}
}
