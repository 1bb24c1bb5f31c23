package frameworktest

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/idemkv/idemkv/idemhttp"
)

func TestOtelhttpKeepsTheRoute(t *testing.T) {
	const route = "POST /v1/loans/{id}"
	// spanNames serves the requests with inner between the middleware and the mux.
	spanNames := func(inner func(http.Handler) http.Handler, requests ...request) (names []string) {
		s, mux, spans, ended := newService(t), http.NewServeMux(), tracetest.NewSpanRecorder(), make(chan struct{}, 1)
		mux.HandleFunc(route, func(http.ResponseWriter, *http.Request) {})
		idempotent := must(idemhttp.New(s.store, idemhttp.Options{Scope: fixedScope[*http.Request]}))
		traced := otelhttp.NewHandler(idempotent(inner(mux)), "server",
			otelhttp.WithTracerProvider(trace.NewTracerProvider(trace.WithSpanProcessor(spans))))
		s.url = listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			traced.ServeHTTP(w, r)
			ended <- struct{}{}
		}))
		for i, r := range requests {
			s.do(r)
			<-ended
			names = append(names, spans.Ended()[i].Name())
		}
		return names
	}
	keyless, first, replay, conflict, malformed := request{keyless: true}, request{}, request{}, request{body: "[]"}, request{key: "a,b"}
	direct := func(mux http.Handler) http.Handler { return mux }
	assert.Equal(t, []string{route, route, route, route, route}, spanNames(direct, keyless, first, replay, conflict, malformed))
	hidden := func(mux http.Handler) http.Handler { return http.HandlerFunc(mux.ServeHTTP) }
	assert.Equal(t, []string{route}, spanNames(hidden, first))
}
