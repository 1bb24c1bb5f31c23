package bench

import (
	"context"
	"fmt"
	"testing"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

// BenchmarkDo runs in turns with bare Claim and Complete, on one store.
func BenchmarkDo(b *testing.B) {
	for _, c := range []struct{ callers, size, requests int }{
		{1, workload.ResultSize, 10_000}, {256, workload.ResultSize, 1_500_000}, {256, 10 * workload.ResultSize, 300_000},
	} {
		b.Run(fmt.Sprintf("callers=%d/bytes=%d", c.callers, c.size), func(b *testing.B) {
			eng := openEngine(b, idemkv.Options{})
			s := alternate(b, c.callers, 0, workload.Scale(c.requests), func(ctx context.Context, i int) error {
				_, _, err := idemkv.Do(ctx, eng.Engine, workload.Request(i), func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
					return idemkv.Result{Body: results.Result(i, c.size)}, nil
				})
				return err
			}, workload.FirstTime(eng, results, c.size))
			b.ReportMetric(s[0].Rate()/s[1].Rate(), "x-bare")
		})
	}
}

// inBatches returns the Op whose request i claims and completes the i-th batch.
func inBatches(eng workload.Engine, first, size int) workload.Op {
	reqs, updates := make([]idemkv.Request, size), make([]idemkv.TokenUpdate, size)
	return func(ctx context.Context, batch int) error {
		for i := range reqs {
			reqs[i] = workload.Request(first + batch*size + i)
		}
		for i, answer := range eng.ClaimBatch(ctx, reqs) {
			if answer.Err != nil {
				return answer.Err
			}
			result := idemkv.Result{Body: results.Result(first+batch*size+i, workload.ResultSize)}
			updates[i] = idemkv.TokenUpdate{Token: answer.Token, Update: idemkv.Update{Kind: idemkv.Complete, Result: result}}
		}
		for _, answer := range eng.UpdateBatch(ctx, updates) {
			if answer.Err != nil {
				return answer.Err
			}
		}
		return nil
	}
}

// BenchmarkBatch has one goroutine. Its requests are batches; keys/s counts their items.
func BenchmarkBatch(b *testing.B) {
	for _, size := range []int{500, 5000} {
		b.Run(fmt.Sprint("size=", size), func(b *testing.B) {
			eng := openEngine(b, idemkv.Options{})
			const apart = 1 << 30
			batched := workload.Bench(b, 1, 0, workload.Scale(1_000_000)/size, inBatches(eng, apart, size))
			single := run(b, 1, 0, workload.Scale(5000), workload.FirstTime(eng, results, workload.ResultSize))
			b.ReportMetric(batched.Rate()*float64(size), "keys/s")
			b.ReportMetric(batched.Rate()*float64(size)/single.Rate(), "x-single")
		})
	}
}
