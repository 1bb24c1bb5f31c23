package idemhttp_test

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func TestOuterInstanceDoesNotStoreAnInnerRefusalThatWillPass(t *testing.T) {
	g := newRig(t, 1)
	handler, open := g.gated()
	outer, err := idemhttp.New(g, idemhttp.Options{Scope: scopeOf})
	require.NoError(t, err)
	g.listen(outer(g.guard(idemhttp.Options{Key: fromField("order"), Wait: -1}, handler)))
	const body = `{"order":"o1"}`
	first := g.background(call{key: "a", body: body})
	g.await("o1", idemkv.StateInFlight)
	assert.Equal(t, http.StatusConflict, g.do(call{key: "b", body: body}).status)
	open()
	<-first
	assert.Equal(t, http.StatusCreated, g.do(call{key: "b", body: body}).status)
	g.wantRuns(1)
}

func TestInnerRefusalDoesNotReleaseAHandlerThatActed(t *testing.T) {
	for name, c := range map[string]struct {
		outcome idemkv.UpdateKind
		status  int
	}{"another status": {0, http.StatusCreated}, "its own outcome": {idemkv.Complete, http.StatusServiceUnavailable}} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, 1)
			var claims atomic.Int64
			g.beforeClaim = func() error {
				if claims.Add(1) == 2 {
					return idemkv.ErrUnavailable
				}
				return nil
			}
			receipts := g.guard(idemhttp.Options{}, func(http.ResponseWriter, *http.Request) {})
			g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
				idemhttp.AttemptFrom(r.Context()).SetOutcome(c.outcome)
				inner := httptest.NewRequestWithContext(r.Context(), http.MethodPost, "/receipts", nil)
				inner.Header.Set(idemhttp.HeaderKey, "receipt")
				receipts.ServeHTTP(httptest.NewRecorder(), inner)
				w.WriteHeader(c.status)
			})
			g.wantReplay(g.post("k"), g.post("k"))
			g.wantRuns(1)
		})
	}
}

func TestMiddlewareAppliedTwice(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, g.guard(idemhttp.Options{RequireKey: true, Wait: -1}, g.numbered).ServeHTTP)
		first := g.do(call{key: "k", body: "{}"})
		assert.Equal(g, http.StatusCreated, first.status)
		g.wantReplay(first, g.do(call{key: "k", body: "{}"}))
	})
}

func fixedKey(key string) idemhttp.Extractor {
	return func(*http.Request, []byte) (string, error) { return key, nil }
}

func TestInnerUnknownOutcomeOverrulesAnEarlierRelease(t *testing.T) {
	g := newRig(t, 1)
	silent := g.guard(idemhttp.Options{Key: fixedKey("inner"), MaxRunTime: time.Millisecond},
		func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
		idemhttp.AttemptFrom(r.Context()).SetOutcome(idemkv.Release)
		silent.ServeHTTP(w, r)
	})
	g.post("k")
	assert.Equal(t, idemkv.StateIndeterminate, g.record("k").State)
}

func TestRefusalPassesThroughTwoOuterInstances(t *testing.T) {
	g := newRig(t, 1)
	handler, open := g.gated()
	inner := g.guard(idemhttp.Options{Key: fixedKey("inner"), Wait: -1}, handler)
	middle := g.guard(idemhttp.Options{Key: func(r *http.Request, _ []byte) (string, error) {
		return "middle of " + r.Header.Get(idemhttp.HeaderKey), nil
	}}, inner.ServeHTTP)
	g.serve(idemhttp.Options{}, middle.ServeHTTP)
	first := g.background(call{key: "a"})
	g.await("inner", idemkv.StateInFlight)
	assert.Equal(t, http.StatusConflict, g.post("b").status)
	open()
	<-first
	assert.Equal(t, http.StatusCreated, g.post("b").status)
}

func TestOuterKeyKnowsWhatTheInnerHandlerDid(t *testing.T) {
	for name, c := range map[string]struct {
		act    func(*http.Request)
		status int
		want   idemkv.State
	}{
		"nothing": {func(*http.Request) {}, http.StatusTooManyRequests, idemkv.StateFree},
		"a checkpoint": {func(r *http.Request) {
			assert.NoError(t, idemhttp.AttemptFrom(r.Context()).Checkpoint(r.Context(), []byte("c")))
		}, http.StatusTooManyRequests, idemkv.StateIndeterminate},
		"it does not know": {func(r *http.Request) {
			idemhttp.AttemptFrom(r.Context()).SetOutcome(idemkv.Abandon)
		}, http.StatusBadRequest, idemkv.StateIndeterminate},
	} {
		g := newRig(t, 1)
		inner := g.guard(idemhttp.Options{Key: fixedKey("inner")}, func(w http.ResponseWriter, r *http.Request) {
			c.act(r)
			w.WriteHeader(c.status)
		})
		g.serve(idemhttp.Options{}, inner.ServeHTTP)
		g.post("k")
		assert.Equal(t, c.want, g.record("k").State, name)
	}
}

func TestInnerRefusalDoesNotReleaseAfterARequestUpstream(t *testing.T) {
	g := newRig(t, 1)
	var claims atomic.Int64
	g.beforeClaim = func() error {
		if claims.Add(1) == 2 {
			return idemkv.ErrUnavailable
		}
		return nil
	}
	bank, inner := g.proxyTo(idemhttp.Transport{}, inTurn(201)), g.guard(idemhttp.Options{Key: fixedKey("inner")}, g.numbered)
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
		bank.ServeHTTP(httptest.NewRecorder(), r)
		r.Body = http.NoBody
		inner.ServeHTTP(w, r)
	})
	assert.Equal(t, http.StatusServiceUnavailable, g.post("k").status)
	g.wantUnknown(g.post("k"))
}

func TestARefusalAfterAnEffectUpstreamDoesNotFreeTheCallersKey(t *testing.T) {
	bank := newRig(t, 1)
	bank.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("acts") {
			assert.NoError(t, idemhttp.AttemptFrom(r.Context()).Checkpoint(r.Context(), []byte("charging")))
		} else if r.URL.Query().Has("late") {
			w.WriteHeader(http.StatusRequestTimeout)
		}
		w.WriteHeader(http.StatusTooManyRequests)
	})
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
		req := bank.request(call{target: r.RequestURI}).WithContext(r.Context())
		resp, err := (&idemhttp.Transport{Base: bank.client.Transport}).RoundTrip(req)
		if assert.NoError(t, err) {
			w.WriteHeader(resp.StatusCode)
			assert.NoError(t, resp.Body.Close())
		}
	})
	assert.Empty(t, g.post("idle").header.Get(idemhttp.HeaderMayHaveActed))
	assert.Equal(t, idemkv.StateFree, g.record("idle").State)

	acting := call{key: "acts", target: "/loans?acts"}
	assert.Equal(t, "true", g.do(acting).header.Get(idemhttp.HeaderMayHaveActed))
	g.wantUnknown(g.do(acting))
	bank.wantRuns(2)

	g.do(call{key: "late", target: "/loans?late"})
	assert.Equal(t, idemkv.StateIndeterminate, g.record("late").State)
}

// The inner record has failed after its charge, so the outer key must not be freed.
func TestAnInnerReplayWithACompletedStepMayHaveActed(t *testing.T) {
	g := newRig(t, 1)
	var charges atomic.Int64
	inner := g.guard(idemhttp.Options{Key: fixedKey("inner")}, takeSteps(&charges))
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Ledger", "closed")
		inner.ServeHTTP(httptest.NewRecorder(), r)
		w.WriteHeader(http.StatusTooManyRequests)
	})
	for _, key := range []string{"runs it", "replays it"} {
		g.post(key)
		assert.Equal(t, idemkv.StateFailed, g.record("inner").State)
		assert.Equal(t, idemkv.StateIndeterminate, g.record(key).State, key)
	}
	assert.EqualValues(t, 1, charges.Load())
}
