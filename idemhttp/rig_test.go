package idemhttp_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const merchant = "merchant-42"

// A rig is a store on disk and a server on loopback, with a clock that tests move.
type rig struct {
	*testing.T
	protocol int
	dir      string
	eng      atomic.Pointer[idemkv.Engine]
	elapsed  atomic.Int64
	runs     atomic.Int64
	url      string
	client   *http.Client

	// Set these before serve.
	outer        func(http.Handler) http.Handler
	beforeClaim  func() error
	afterClaim   func()
	beforeUpdate func(idemkv.Update) error
}

var epoch = time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC)

// overBoth runs test over HTTP/1.1 and over HTTP/2.
func overBoth(t *testing.T, test func(*rig)) {
	for _, protocol := range []int{1, 2} {
		t.Run(fmt.Sprint("http", protocol), func(t *testing.T) { test(newRig(t, protocol)) })
	}
}

func newRig(t *testing.T, protocol int) *rig {
	g := &rig{T: t, protocol: protocol, dir: t.TempDir()}
	g.open()
	t.Cleanup(func() { assert.NoError(t, g.eng.Load().Close()) })
	return g
}

func (g *rig) open() {
	eng, err := idemkv.Open(g.dir, idemkv.Options{Now: func() time.Time { return epoch.Add(time.Duration(g.elapsed.Load())) }})
	require.NoError(g, err)
	g.eng.Store(eng)
}

func (g *rig) reopen() {
	require.NoError(g, g.eng.Load().Close())
	g.open()
}

func (g *rig) advance(d time.Duration) { g.elapsed.Add(int64(d)) }

func (g *rig) Claim(ctx context.Context, req idemkv.Request) (idemkv.Claim, error) {
	if g.beforeClaim != nil {
		if err := g.beforeClaim(); err != nil {
			return idemkv.Claim{}, err
		}
	}
	if g.afterClaim != nil {
		defer g.afterClaim()
	}
	return g.eng.Load().Claim(ctx, req)
}

func (g *rig) Update(ctx context.Context, tok idemkv.Token, u idemkv.Update) (idemkv.Record, error) {
	if g.beforeUpdate != nil {
		if err := g.beforeUpdate(u); err != nil {
			return idemkv.Record{}, err
		}
	}
	return g.eng.Load().Update(ctx, tok, u)
}

func (g *rig) Get(ctx context.Context, scope, key string) (idemkv.Record, error) {
	return g.eng.Load().Get(ctx, scope, key)
}

func (g *rig) record(key string) idemkv.Record {
	rec, err := g.Get(g.Context(), merchant, key)
	if err != nil {
		assert.ErrorIs(g, err, idemkv.ErrNotFound)
	}
	return rec
}

func (g *rig) await(key string, state idemkv.State) {
	g.Helper()
	require.Eventually(g, func() bool { return g.record(key).State == state }, time.Minute, time.Millisecond)
}

func scopeOf(r *http.Request) string {
	if named, ok := r.Header["Merchant"]; ok {
		return named[0]
	}
	return merchant
}

// guard wraps handler in the middleware, and counts its runs.
func (g *rig) guard(opts idemhttp.Options, handler http.HandlerFunc) http.Handler {
	opts.Scope = scopeOf
	middleware, err := idemhttp.New(g, opts)
	require.NoError(g, err)
	return middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		g.runs.Add(1)
		handler(w, r)
	}))
}

func (g *rig) serve(opts idemhttp.Options, handler http.HandlerFunc) {
	g.listen(g.guard(opts, handler))
}

func (g *rig) listen(handler http.Handler) {
	if g.outer != nil {
		handler = g.outer(handler)
	}
	var protocols http.Protocols
	protocols.SetHTTP1(g.protocol == 1)
	protocols.SetUnencryptedHTTP2(g.protocol == 2)
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols, server.Config.ErrorLog = &protocols, log.New(io.Discard, "", 0)
	server.Start()
	transport := &http.Transport{Protocols: &protocols, DisableCompression: true, MaxIdleConnsPerHost: 64}
	g.url, g.client = server.URL, &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	g.Cleanup(func() { transport.CloseIdleConnections(); server.Close() })
}

// numbered answers differently each time that it runs.
func (g *rig) numbered(w http.ResponseWriter, _ *http.Request) {
	w.WriteHeader(http.StatusCreated)
	fmt.Fprint(w, "loan ", g.runs.Load())
}

// gated is numbered, once open has been called.
func (g *rig) gated() (handler http.HandlerFunc, open func()) {
	gate, open := context.WithCancel(g.Context())
	return func(w http.ResponseWriter, r *http.Request) { <-gate.Done(); g.numbered(w, r) }, open
}

// A call is a request. By default it is a POST of JSON to /loans.
type call struct {
	method, target, key, body string
	header                    http.Header
}

func (g *rig) request(c call) *http.Request {
	req, err := http.NewRequestWithContext(g.Context(), cmp.Or(c.method, http.MethodPost), g.url+cmp.Or(c.target, "/loans"), strings.NewReader(c.body))
	assert.NoError(g, err)
	req.Header.Set("Content-Type", "application/json")
	if c.key != "" {
		req.Header.Set(idemhttp.HeaderKey, c.key)
	}
	maps.Copy(req.Header, c.header)
	return req
}

type answer struct {
	status          int
	header, trailer http.Header
	body            string
	key             string
	replayed        bool
	err             error
}

func (g *rig) try(req *http.Request) answer {
	resp, err := g.client.Do(req)
	if err != nil {
		return answer{err: err}
	}
	defer resp.Body.Close()
	assert.Equal(g, g.protocol, resp.ProtoMajor)
	body, err := io.ReadAll(resp.Body)
	return answer{resp.StatusCode, resp.Header, resp.Trailer, string(body), idemhttp.KeyOf(resp), idemhttp.Replayed(resp), err}
}

func (g *rig) do(c call) answer {
	g.Helper()
	a := g.try(g.request(c))
	assert.NoError(g, a.err)
	return a
}

func (g *rig) post(key string) answer {
	g.Helper()
	return g.do(call{key: key})
}

func (g *rig) background(c call) <-chan answer {
	done := make(chan answer, 1)
	go func() { done <- g.try(g.request(c)) }()
	return done
}

func (g *rig) wantRuns(n int) {
	g.Helper()
	assert.EqualValues(g, n, g.runs.Load(), "runs of the handler")
}

func (g *rig) wantReplay(first, retry answer) {
	g.Helper()
	assert.False(g, first.replayed)
	assert.True(g, retry.replayed, retry.body)
	assert.Equal(g, first.status, retry.status)
	assert.Equal(g, first.body, retry.body)
}

func (g *rig) wantProblem(a answer, status int, code idemhttp.Code) (p idemhttp.Problem) {
	g.Helper()
	require.Equal(g, status, a.status, a.body)
	require.NoError(g, json.Unmarshal([]byte(a.body), &p))
	assert.Equal(g, "application/problem+json", a.header.Get("Content-Type"))
	assert.Equal(g, code, p.Code)
	assert.Equal(g, status, p.Status)
	assert.Equal(g, p.Retryable, a.header.Get("Retry-After") != "")
	assert.NotEmpty(g, p.RequestID)
	return p
}

func (g *rig) wantUnknown(a answer) idemhttp.Problem {
	g.Helper()
	assert.Empty(g, a.header.Get("Retry-After"))
	return g.wantProblem(a, http.StatusConflict, idemhttp.CodeOutcomeUnknown)
}

func (g *rig) wantConflict(a answer) {
	g.Helper()
	p := g.wantProblem(a, http.StatusUnprocessableEntity, idemhttp.CodeKeyReused)
	assert.Empty(g, p.Reference)
	assert.NotEmpty(g, p.OriginalRequestID)
	assert.NotZero(g, p.State)
	assert.NotContains(g, a.body, "loan ")
}

func fromHeader(name string) idemhttp.Extractor {
	return func(r *http.Request, _ []byte) (string, error) { return r.Header.Get(name), nil }
}

func fromField(name string) idemhttp.Extractor {
	return func(_ *http.Request, body []byte) (string, error) {
		var fields map[string]string
		err := json.Unmarshal(body, &fields)
		return fields[name], err
	}
}

// answerWithKey takes its status from the key.
func answerWithKey(w http.ResponseWriter, r *http.Request) {
	var status int
	_, _ = fmt.Sscan(r.Header.Get(idemhttp.HeaderKey), &status)
	w.WriteHeader(status)
	fmt.Fprint(w, "loan ", status)
}
