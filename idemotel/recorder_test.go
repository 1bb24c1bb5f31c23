package idemotel_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemotel"
	"github.com/idemkv/idemkv/memstore"
)

func openEngine(tb testing.TB) *idemkv.Engine {
	store, err := idemkv.Open(tb.TempDir(), idemkv.Options{})
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, store.Close()) })
	return store
}

func openMemstore(t *testing.T) *memstore.Store {
	store, err := memstore.New(memstore.Options{})
	require.NoError(t, err)
	return store
}

// Everything that a request or a result holds has the word "secret".
func request(key string) idem.Request {
	return idem.Request{
		Scope: "secret scope", Key: "secret " + key, Operation: "POST /orders/secret", Fingerprint: idem.FingerprintOf([]byte("secret")),
		RequestID: "secret request", Reference: "secret reference",
	}
}

var paid = idem.Result{Type: "secret type", Body: []byte("secret result")}

// A recorder is OpenTelemetry's SDK, with all that it has been given.
type recorder struct {
	t       *testing.T
	options idemotel.Options
	spans   *tracetest.SpanRecorder
	reader  *sdkmetric.ManualReader
}

func newRecorder(t *testing.T) *recorder {
	r := &recorder{t: t, spans: tracetest.NewSpanRecorder(), reader: sdkmetric.NewManualReader()}
	r.options.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(r.spans))
	r.options.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.reader))
	return r
}

func (r *recorder) wrap(store idemotel.Store) idemotel.Store {
	wrapped, err := idemotel.Wrap(store, r.options)
	require.NoError(r.t, err)
	return wrapped
}

func eachStore(t *testing.T, test func(*testing.T, *recorder, idemotel.Store)) {
	for name, store := range map[string]idemotel.Store{"engine": openEngine(t), "memstore": openMemstore(t)} {
		t.Run(name, func(t *testing.T) {
			r := newRecorder(t)
			test(t, r, r.wrap(store))
		})
	}
}

func (r *recorder) lastSpan() sdktrace.ReadOnlySpan {
	ended := r.spans.Ended()
	return ended[len(ended)-1]
}

func attributesOf(span sdktrace.ReadOnlySpan) map[string]any {
	values := map[string]any{}
	for _, kv := range span.Attributes() {
		values[string(kv.Key)] = kv.Value.AsInterface()
	}
	return values
}

// metrics has each point's value, or a histogram's count, under "name{labels}".
func (r *recorder) metrics() map[string]float64 {
	var collected metricdata.ResourceMetrics
	require.NoError(r.t, r.reader.Collect(context.Background(), &collected))
	points := map[string]float64{}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			add := func(labels attribute.Set, value float64) {
				points[fmt.Sprintf("%s{%s}", m.Name, labels.Encoded(attribute.DefaultEncoder()))] = value
			}
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				addPoints(add, data.DataPoints)
			case metricdata.Gauge[int64]:
				addPoints(add, data.DataPoints)
			case metricdata.Gauge[float64]:
				addPoints(add, data.DataPoints)
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, float64(p.Count))
				}
			default:
				r.t.Fatalf("%s is a %T", m.Name, data)
			}
		}
	}
	return points
}

func addPoints[N int64 | float64](add func(attribute.Set, float64), points []metricdata.DataPoint[N]) {
	for _, p := range points {
		add(p.Attributes, float64(p.Value))
	}
}

func (r *recorder) requireNoSecret() {
	require.NotContains(r.t, fmt.Sprint(r.metrics()), "secret")
	for _, span := range r.spans.Ended() {
		require.NotContains(r.t, fmt.Sprint(span.Name(), attributesOf(span), span.Status()), "secret")
		require.Empty(r.t, span.Events())
	}
}
