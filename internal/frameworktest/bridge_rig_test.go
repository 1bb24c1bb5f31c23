package frameworktest

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

const (
	merchant = "merchant-42"
	route    = "/loans/:action"
	echoed   = "Trace" // a header that outer middleware copies from each request to its response
)

type merchantKey struct{}

// authenticated returns ctx as a service's authentication would leave it.
func authenticated(ctx context.Context) context.Context {
	return context.WithValue(ctx, merchantKey{}, merchant)
}

// A rig is a store, the middleware, and the address of a server that a test has built on them.
type rig struct {
	*testing.T
	store      *idemkv.Engine
	idempotent func(http.Handler) http.Handler
	url        string
	requests   atomic.Int64
	runs       atomic.Int64
	panicked   atomic.Value // the text of the last panic that the framework recovered
}

func newRig(t *testing.T) *rig {
	store, err := idemkv.Open(t.TempDir(), idemkv.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	idempotent, err := idemhttp.New(store, idemhttp.Options{Scope: func(r *http.Request) string {
		scope, _ := r.Context().Value(merchantKey{}).(string)
		return scope
	}})
	require.NoError(t, err)
	return &rig{T: t, store: store, idempotent: idempotent}
}

func (g *rig) listen(handler http.Handler) {
	server := httptest.NewServer(handler)
	g.Cleanup(server.Close)
	g.url = server.URL
}

// act is the part that all handlers share. It returns a body that differs with each run.
func (g *rig) act(ctx context.Context, action string) string {
	run := g.runs.Add(1)
	assert.NoError(g, idemhttp.AttemptFrom(ctx).SetReference(ctx, "order-1"))
	if action == "panic" {
		panic("boom")
	}
	return fmt.Sprint("loan ", run)
}

type answer struct {
	status          int
	mediaType, body string
	replayed        bool
}

// post uses the action as the key too.
func (g *rig) post(action string) answer {
	req, err := http.NewRequestWithContext(g.Context(), http.MethodPost, g.url+"/loans/"+action, strings.NewReader("{}"))
	require.NoError(g, err)
	req.Header.Set(idemhttp.HeaderKey, action)
	trace := fmt.Sprint(g.requests.Add(1))
	req.Header.Set(echoed, trace)
	req.Close = true // so that Go's transport has no reason to resend
	resp, err := http.DefaultClient.Do(req)
	require.NoError(g, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(g, err)
	if resp.StatusCode < http.StatusInternalServerError {
		assert.Equal(g, []string{trace}, resp.Header[echoed])
	}
	return answer{resp.StatusCode, resp.Header.Get("Content-Type"), string(body), idemhttp.Replayed(resp)}
}

// wantReplayed checks that an action runs once, and that its retry gets the same answer.
func (g *rig) wantReplayed(action string, status int) {
	g.Helper()
	before, first, retry := g.runs.Load(), g.post(action), g.post(action)
	assert.Equal(g, status, first.status, first.body)
	assert.Equal(g, answer{status, first.mediaType, first.body, true}, retry)
	assert.Equal(g, before+1, g.runs.Load())
	rec, err := g.store.Get(g.Context(), merchant, action)
	require.NoError(g, err)
	assert.Equal(g, "order-1", rec.Reference, "the handler has its attempt")
}

// wantUnknown checks that an action fails with 500 and does not run again. It returns the first body.
func (g *rig) wantUnknown(action string) string {
	g.Helper()
	before, first, retry := g.runs.Load(), g.post(action), g.post(action)
	assert.Equal(g, http.StatusInternalServerError, first.status)
	assert.Contains(g, retry.body, idemhttp.CodeOutcomeUnknown)
	assert.Equal(g, before+1, g.runs.Load())
	return first.body
}

// wantGuarded checks a mount that works.
func (g *rig) wantGuarded() {
	g.Helper()
	g.wantReplayed("pay", http.StatusCreated)
	g.wantReplayed("decline", http.StatusPaymentRequired)
	g.wantReplayed("nothing", http.StatusOK)
	g.wantUnknown("error")
	g.wantUnknown("panic")
}

// wantRefused checks a mount that runs and stores nothing, and names the one to use.
func (g *rig) wantRefused(advice string) {
	g.Helper()
	for range 2 {
		a := g.post("pay")
		assert.Equal(g, http.StatusInternalServerError, a.status)
		assert.Contains(g, fmt.Sprint(a.body, g.panicked.Load()), advice)
	}
	assert.Zero(g, g.runs.Load())
	_, err := g.store.Get(g.Context(), merchant, "pay")
	assert.ErrorIs(g, err, idemkv.ErrNotFound)
}
