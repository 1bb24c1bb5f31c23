package bench

import (
	"context"
	"errors"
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

// BenchmarkStep runs operations of several steps, in turns with ones that store a checkpoint before and after
// each effect. Those make the same synced writes, and keep no log.
func BenchmarkStep(b *testing.B) {
	for _, c := range []struct{ steps, valueBytes, requests int }{{3, 32, 200_000}, {50, 32, 6_000}, {10, 4 << 10, 6_000}} {
		b.Run(fmt.Sprintf("steps=%d/bytes=%d", c.steps, c.valueBytes), func(b *testing.B) {
			eng := openEngine(b, idemkv.Options{})
			operation := func(effect func(ctx context.Context, a *idemkv.Attempt, name string, value []byte) error) workload.Op {
				return func(ctx context.Context, i int) error {
					req := workload.Request(i)
					req.Resume = true
					_, _, err := idemkv.Do(ctx, eng.Engine, req, func(ctx context.Context, a *idemkv.Attempt) (_ idemkv.Result, err error) {
						for step := 0; step < c.steps && err == nil; step++ {
							err = effect(ctx, a, fmt.Sprint("step-", step), results.Result(i+step, c.valueBytes))
						}
						return idemkv.Result{Body: results.Result(i, workload.ResultSize)}, err
					})
					return err
				}
			}
			s := alternate(b, 256, 0, workload.Scale(c.requests), operation(func(ctx context.Context, a *idemkv.Attempt, name string, value []byte) error {
				_, err := idemkv.Step(ctx, a, name, func(context.Context) (string, error) { return string(value), nil })
				return err
			}), operation(func(ctx context.Context, a *idemkv.Attempt, name string, value []byte) error {
				return errors.Join(a.Checkpoint(ctx, []byte(name)), a.Checkpoint(ctx, value))
			}))
			b.ReportMetric(s[0].Rate()*float64(c.steps), "steps/s")
			b.ReportMetric(s[0].Rate()/s[1].Rate(), "x-checkpoints")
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
