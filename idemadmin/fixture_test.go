package idemadmin_test

import (
	"bytes"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemadmin"
	"github.com/idemkv/idemkv/internal/admin"
)

const (
	scope   = "merchant-42"
	payload = "card-4242-4242"
)

func allowAll(*http.Request, idemadmin.Access) (string, error) { return "support", nil }

// A fixture is an engine, and what its observer and the handler's logger saw.
type fixture struct {
	*testing.T
	engine *idemkv.Engine

	mu     sync.Mutex
	events []idemkv.Event
	log    bytes.Buffer
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{T: t}
	var err error
	f.engine, err = idemkv.Open(t.TempDir(), idemkv.Options{Observer: func(event idemkv.Event) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.events = append(f.events, event)
	}})
	require.NoError(t, err)
	t.Cleanup(func() { f.engine.Close() })
	return f
}

func (f *fixture) Write(p []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.log.Write(p)
}

func (f *fixture) seen() (events []idemkv.Event, log string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.events), f.log.String()
}

// put claims a key and applies an update, which stores the payload wherever it can.
func (f *fixture) put(key string, kind idemkv.UpdateKind) (idemkv.Record, idemkv.Token) {
	claim, err := f.engine.Claim(f.Context(), idemkv.Request{
		Scope: scope, Key: key, Fingerprint: idemkv.FingerprintOf([]byte(payload)), Reference: "order-" + key, RequestID: "req-" + key,
	})
	require.NoError(f, err)
	u := idemkv.Update{Kind: kind, Checkpoint: []byte(payload)}
	if kind == idemkv.Complete {
		u.Result.Body = []byte(payload)
	}
	rec, err := f.engine.Update(f.Context(), claim.Token, u)
	require.NoError(f, err)
	return rec, claim.Token
}

func (f *fixture) get(key string) idemkv.Record {
	rec, err := f.engine.Get(f.Context(), scope, key)
	require.NoError(f, err)
	return rec
}

func (f *fixture) handler(store idemkv.Operable, authorize idemadmin.Authorizer) http.Handler {
	h, err := idemadmin.New(store, idemadmin.Options{Authorize: authorize, QuietPeriod: -1, Logger: slog.New(slog.NewTextHandler(f, nil))})
	require.NoError(f, err)
	return h
}

func (f *fixture) serve() *server { return serve(f.T, f.handler(f.engine, allowAll)) }

type server struct {
	*admin.Client
	t   *testing.T
	url string
}

func serve(t *testing.T, h http.Handler, configure ...func(*http.Server)) *server {
	s := httptest.NewUnstartedServer(h)
	for _, c := range configure {
		c(s.Config)
	}
	s.Start()
	t.Cleanup(s.Close)
	base, err := url.Parse(s.URL + "/admin/idemkv/")
	require.NoError(t, err)
	return &server{admin.NewClient(base, "", nil), t, base.String()}
}

type answer struct {
	status int
	body   string
	err    error // of reading the body
}

func (s *server) send(method, verb, body string, headers ...string) answer {
	req, err := http.NewRequest(method, s.url+verb, strings.NewReader(body))
	require.NoError(s.t, err)
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	resp, err := http.DefaultClient.Do(req)
	require.NoError(s.t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return answer{resp.StatusCode, string(text), err}
}

func (s *server) post(verb, body string, headers ...string) answer {
	return s.send(http.MethodPost, verb, body, headers...)
}

func (s *server) find(q admin.Query) (records []admin.Record, summary admin.Summary) {
	summary, err := s.Find(s.t.Context(), q, func(rec admin.Record) error {
		records = append(records, rec)
		return nil
	})
	require.NoError(s.t, err)
	return records, summary
}

func identity(key string) admin.Identity { return admin.Identity{Scope: scope, Key: admin.Name(key)} }

func voiding(rec idemkv.Record) admin.Resolution {
	return admin.Resolution{Identity: identity(rec.Key), Attempt: rec.AttemptID(), Outcome: "void", Reason: "checked"}
}
