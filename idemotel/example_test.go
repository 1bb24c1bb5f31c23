package idemotel_test

import (
	"context"
	"fmt"
	"log"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemotel"
	"github.com/idemkv/idemkv/memstore"
)

func Example() {
	spans := tracetest.NewSpanRecorder() // a service would have an exporter
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))

	bare, err := memstore.New(memstore.Options{}) // or idemkv.Open, or pgstore.Open
	if err != nil {
		log.Fatal(err)
	}
	store, err := idemotel.Wrap(bare, idemotel.Options{TracerProvider: provider})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	for _, amount := range []string{"100", "100", "250"} {
		req := idem.Request{Scope: "merchant-42", Key: "order-981", Fingerprint: idem.FingerprintOf([]byte(amount))}
		_, _, _ = idem.Do(context.Background(), store, req, func(context.Context, *idem.Attempt) (idem.Result, error) {
			return idem.Result{Body: []byte("ch_1")}, nil
		})
	}

	for _, span := range spans.Ended() {
		attrs := attribute.NewSet(span.Attributes()...)
		answer, _ := attrs.Value("idemkv.answer")
		fmt.Printf("%s: %s, synced: %t\n", span.Name(), answer.AsString(), attrs.HasValue("idemkv.call.sync.duration"))
	}
	// Output:
	// idemkv claim: acquired, synced: true
	// idemkv complete: ok, synced: true
	// idemkv claim: replayed, synced: false
	// idemkv claim: conflict, synced: false
}
