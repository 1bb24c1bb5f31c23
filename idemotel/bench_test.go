package idemotel_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	tracenoop "go.opentelemetry.io/otel/trace/noop"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemotel"
	"github.com/idemkv/idemkv/internal/workload"
)

// A contender serves the workload's requests from a store.
type contender struct{ idemotel.Store }

func (c contender) Serve(ctx context.Context, req idem.Request, result []byte) (workload.Outcome, []byte, error) {
	claim, err := c.Claim(ctx, req)
	switch {
	case err == nil:
		return workload.Won, nil, c.Complete(ctx, claim.Token, idem.Result{Body: result})
	case errors.Is(err, idem.ErrCompleted):
		return workload.Replayed, claim.Record.Result.Body, nil
	}
	return 0, nil, err
}

// withSDK records all metrics, and sends the sampled spans to an exporter that drops them.
func withSDK(b *testing.B, sampler sdktrace.Sampler) idemotel.Options {
	traces := sdktrace.NewTracerProvider(sdktrace.WithSampler(sampler), sdktrace.WithBatcher(tracetest.NewNoopExporter()))
	b.Cleanup(func() { require.NoError(b, traces.Shutdown(context.Background())) })
	return idemotel.Options{TracerProvider: traces, MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))}
}

// BenchmarkWrapper uses one engine bare and through three wrappers, in turns.
func BenchmarkWrapper(b *testing.B) {
	engine, results := openEngine(b), workload.JSON()
	names, contenders := []string{"bare", "no-op", "unsampled", "sampled"}, []contender{{engine}}
	for _, opts := range []idemotel.Options{
		{TracerProvider: tracenoop.NewTracerProvider(), MeterProvider: metricnoop.NewMeterProvider()},
		withSDK(b, sdktrace.NeverSample()), withSDK(b, sdktrace.AlwaysSample()),
	} {
		wrapped, err := idemotel.Wrap(engine, opts)
		require.NoError(b, err)
		contenders = append(contenders, contender{wrapped})
	}

	const turns, hotKeys = 8, 1000
	_, err := workload.Run(256, 0, hotKeys, workload.FirstTime(contenders[0], results, workload.ResultSize))
	require.NoError(b, err)
	next := hotKeys
	compare := func(b *testing.B, callers, n int, opOf func(contender) workload.Op) {
		totals := make([]workload.Sample, len(contenders))
		for b.Loop() {
			var ops []workload.Op
			for _, c := range contenders {
				op, first := opOf(c), next
				ops = append(ops, func(ctx context.Context, i int) error { return op(ctx, first+i) })
			}
			samples, err := workload.Alternate(callers, n, turns, ops...)
			require.NoError(b, err)
			next += n * len(ops)
			for i, s := range samples {
				totals[i].Add(s)
			}
		}
		b.ReportMetric(0, "ns/op")
		for i, name := range names {
			b.ReportMetric(totals[i].Rate(), name+"-req/s")
		}
	}
	b.Run("first-time", func(b *testing.B) {
		compare(b, 256, workload.Scale(400_000), func(c contender) workload.Op { return workload.FirstTime(c, results, workload.ResultSize) })
	})
	b.Run("replay", func(b *testing.B) {
		compare(b, 64, workload.Scale(3_000_000), func(c contender) workload.Op { return workload.Replay(c, results, workload.ResultSize, 0, hotKeys) })
	})
}
