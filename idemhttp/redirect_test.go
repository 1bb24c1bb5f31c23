package idemhttp_test

import (
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

// serveMoved guards a whole mux, which redirects /loans, and has /old moved.
func (g *rig) serveMoved(onArrival func(*http.Request)) (effects *atomic.Int64) {
	effects, mux := new(atomic.Int64), http.NewServeMux()
	mux.HandleFunc("POST /loans/", func(w http.ResponseWriter, r *http.Request) { effects.Add(1); g.numbered(w, r) })
	mux.Handle("POST /old", http.RedirectHandler("/loans/", http.StatusPermanentRedirect))
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) { onArrival(r); mux.ServeHTTP(w, r) })
	return effects
}

func TestRetryFollowsTheRoutersRedirect(t *testing.T) {
	overBoth(t, func(g *rig) {
		effects := g.serveMoved(func(*http.Request) {})
		g.client.CheckRedirect = nil
		for _, target := range []string{"/loans", "/loans?a=b", "//loans/", "/x/../loans"} {
			c := call{key: target, target: target, body: `{"amount":1}`}
			first := g.do(c)
			assert.Equal(g, http.StatusCreated, first.status)
			g.reopen()
			g.wantReplay(first, g.do(c))
			g.wantConflict(g.do(call{key: c.key, target: target, body: `{"amount":2}`}))
			g.wantConflict(g.do(call{key: c.key, target: "/loans?c=d", body: c.body}))
			g.wantConflict(g.do(call{key: c.key, target: "/refunds", body: c.body}))
		}
		assert.EqualValues(g, 4, effects.Load())
	})
}

func TestRetryOfAMovedRequestIsToldNotToChangeItsKey(t *testing.T) {
	g := newRig(t, 1)
	effects := g.serveMoved(func(*http.Request) {})
	g.client.CheckRedirect = nil
	c := call{key: "k", target: "/old", body: `{"amount":1}`}
	assert.Equal(t, http.StatusCreated, g.do(c).status)
	again := g.do(c)
	g.wantConflict(again)
	assert.Contains(t, again.body, "retry it there")
	assert.EqualValues(t, 1, effects.Load())
}

func TestRetryIsNeverSentToAPathThatNamesAHost(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, g.numbered)
	g.do(call{key: "k", target: "//loans"})
	g.wantConflict(g.do(call{key: "k", target: "/loans"}))
}

func TestDuplicateOnItsWayToARedirectIsNoConflict(t *testing.T) {
	g, gate := newRig(t, 1), make(chan struct{})
	effects := g.serveMoved(func(r *http.Request) {
		if r.URL.Path == "/loans" {
			<-gate
		}
	})
	moved := call{key: "k", target: "/loans/"}
	duplicate := g.background(call{key: "k", target: "/loans"})
	g.await("k", idemkv.StateInFlight)
	followed := g.do(moved)
	close(gate)
	<-duplicate
	g.wantProblem(followed, http.StatusConflict, idemhttp.CodeInFlight)
	assert.Equal(t, http.StatusCreated, g.do(moved).status)
	assert.EqualValues(t, 1, effects.Load())
}
