package frameworktest

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
)

const headerMerchant = "Merchant"

// A service is an engine, a server that a stack or a test has built on it, and a client.
type service struct {
	*testing.T
	store     *idemkv.Engine
	guards    []idemhttp.Options // outermost first
	mount     mount
	handler   func(call) error
	url       string
	transport *http.Transport

	runs, requests atomic.Int64
}

func newService(t *testing.T) *service {
	s := &service{T: t, store: openEngine(t), guards: []idemhttp.Options{{}}, transport: new(http.Transport)}
	t.Cleanup(s.transport.CloseIdleConnections)
	return s
}

func openEngine(t testing.TB) *idemkv.Engine {
	store, err := idemkv.Open(t.TempDir(), idemkv.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func (s *service) run(c call) error {
	s.runs.Add(1)
	return s.handler(c)
}

// numbered answers with a body that differs with each run.
func (s *service) numbered(c call) error {
	return c.send(http.StatusCreated, fmt.Sprint("loan ", s.runs.Load()))
}

// A request is by default a POST of {} to /v1/loans/1, with the key "k".
type request struct {
	method, target, key, body string
	header                    http.Header
	keyless, chunked          bool
}

type response struct {
	status int
	header http.Header
	body   string
}

func (r response) replayed() bool { return r.header.Get(idemhttp.HeaderReplayed) == "true" }

func (s *service) try(r request) (response, error) {
	var body io.Reader = strings.NewReader(cmp.Or(r.body, "{}"))
	if r.chunked {
		body = io.MultiReader(body)
	}
	req, err := http.NewRequestWithContext(s.Context(), cmp.Or(r.method, http.MethodPost), s.url+cmp.Or(r.target, "/v1/loans/1"), body)
	if err != nil {
		return response{}, err
	}
	req.Header = http.Header{"Content-Type": {"application/json"}, headerMerchant: {merchant}, echoed: {fmt.Sprint(s.requests.Add(1))}}
	if !r.keyless {
		req.Header.Set(idemhttp.HeaderKey, cmp.Or(r.key, "k"))
	}
	maps.Copy(req.Header, r.header)
	req.GetBody = nil // so that Go's transport cannot resend
	resp, err := s.transport.RoundTrip(req)
	if err != nil {
		return response{}, err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return response{resp.StatusCode, resp.Header, string(text)}, err
}

func (s *service) do(r request) response {
	s.Helper()
	resp, err := s.try(r)
	require.NoError(s, err)
	return resp
}

func (s *service) wantRuns(n int) {
	s.Helper()
	assert.EqualValues(s, n, s.runs.Load(), "runs of the handler")
}

func (s *service) wantReplayOf(first, retry response) {
	s.Helper()
	assert.False(s, first.replayed())
	assert.True(s, retry.replayed(), retry.body)
	assert.Equal(s, first.status, retry.status)
	assert.Equal(s, first.body, retry.body)
	assert.Equal(s, first.header["Content-Type"], retry.header["Content-Type"])
}

// wantOnce checks that r runs the handler, and that its retry gets the same response instead.
func (s *service) wantOnce(r request, status int) response {
	s.Helper()
	before, first := s.runs.Load(), s.do(r)
	assert.Equal(s, status, first.status, first.body)
	s.wantReplayOf(first, s.do(r))
	s.wantRuns(int(before) + 1)
	return first
}

// wantProblem checks that r is refused without running the handler.
func (s *service) wantProblem(r request, code idemhttp.Code) {
	s.Helper()
	before, resp := s.runs.Load(), s.do(r)
	assert.Contains(s, resp.body, `"code":"`+code+`"`)
	assert.Contains(s, resp.body, fmt.Sprintf(`"status":%d`, resp.status))
	assert.Equal(s, "application/problem+json", resp.header.Get("Content-Type"))
	s.wantRuns(int(before))
}

// wantUnknown checks that the default request gets status, and leaves its outcome unknown.
func (s *service) wantUnknown(status int) response {
	s.Helper()
	first := s.do(request{})
	assert.Equal(s, status, first.status, first.body)
	s.wantProblem(request{}, idemhttp.CodeOutcomeUnknown)
	s.wantRuns(1)
	return first
}

func (s *service) record(key string) idem.Record {
	s.Helper()
	rec, err := s.store.Get(s.Context(), merchant, key)
	require.NoError(s, err)
	return rec
}

// timeOutWhileRunning sends the default request to a server whose timeout answers 503. On a
// slow machine that can come before the claim, so it repeats until the handler has started.
func (s *service) timeOutWhileRunning() {
	s.Helper()
	for s.runs.Load() == 0 {
		require.Equal(s, http.StatusServiceUnavailable, s.do(request{}).status)
	}
}
