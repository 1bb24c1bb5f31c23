package idemhttp_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

// serveMoved guards a whole mux, in which /loans and /old lead to /loans/.
func (g *rig) serveMoved(onOld func()) (effects *atomic.Int64) {
	effects, mux := new(atomic.Int64), http.NewServeMux()
	mux.HandleFunc("POST /loans/", func(w http.ResponseWriter, r *http.Request) { effects.Add(1); g.numbered(w, r) })
	mux.HandleFunc("POST /old", func(w http.ResponseWriter, r *http.Request) {
		onOld()
		http.Redirect(w, r, "/loans", http.StatusPermanentRedirect)
	})
	g.serve(idemhttp.Options{}, mux.ServeHTTP)
	return effects
}

func TestRetryFollowsARedirectInsideTheGuard(t *testing.T) {
	overBoth(t, func(g *rig) {
		effects := g.serveMoved(func() {})
		g.client.CheckRedirect = nil
		for _, target := range []string{"/loans", "/old"} {
			c := call{key: target, target: target, body: `{"amount":1}`}
			first := g.do(c)
			assert.Equal(g, http.StatusCreated, first.status)
			g.reopen()
			g.wantReplay(first, g.do(c))
			g.wantConflict(g.do(call{key: c.key, target: target, body: `{"amount":2}`}))
			g.wantConflict(g.do(call{key: c.key, target: "/refunds", body: c.body}))
		}
		assert.EqualValues(g, 2, effects.Load())
	})
}

func TestRedirectIsRepeatedOnlyIfItLeadsToTheHolder(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/loans" {
			http.Redirect(w, r, r.Header.Get("To"), http.StatusTemporaryRedirect)
		}
	})
	for to, want := range map[string]int{
		"/new?a=b":                       http.StatusTemporaryRedirect,
		g.url + "/new?a=b":               http.StatusTemporaryRedirect,
		"/new":                           http.StatusUnprocessableEntity,
		"/loans":                         http.StatusUnprocessableEntity,
		"http://another.invalid/new?a=b": http.StatusUnprocessableEntity,
	} {
		g.do(call{key: to, header: http.Header{"To": {to}}})
		g.do(call{key: to, target: "/new?a=b"})
		again := g.post(to)
		assert.Equal(t, want, again.status, to)
		assert.False(t, again.replayed, "only the answer at the end of the redirects knows")
	}
	g.wantRuns(10)
}

func TestRedirectIsStoredAsDocumented(t *testing.T) {
	g := newRig(t, 1)
	held := make(chan idemkv.Fingerprint, 1)
	g.serveMoved(func() { held <- g.record("k").Fingerprint })
	g.do(call{key: "k", target: "/old"})
	fingerprint := <-held
	note := g.record(fmt.Sprintf("idemhttp-redirect/1/%x", sha256.Sum256(append(fingerprint[:], "k"...))))
	assert.Equal(t, "idemhttp-redirect/1", note.Operation)
	assert.Equal(t, fingerprint, note.Fingerprint)
	assert.Equal(t, idemkv.StateCompleted, note.State)
}

func TestDuplicateOnItsWayToARedirectIsNoConflict(t *testing.T) {
	g, gate := newRig(t, 1), make(chan struct{}, 1)
	effects := g.serveMoved(func() { <-gate })
	old, moved := call{key: "k", target: "/old"}, call{key: "k", target: "/loans/"}
	gate <- struct{}{}
	g.do(old)
	duplicate := g.background(old)
	g.await("k", idemkv.StateInFlight)
	followed := g.do(moved)
	close(gate)
	<-duplicate
	g.wantProblem(followed, http.StatusConflict, idemhttp.CodeInFlight)
	assert.Equal(t, http.StatusCreated, g.do(moved).status)
	assert.EqualValues(t, 1, effects.Load())
}

func TestRedirectThatIsNotStoredIsStillSent(t *testing.T) {
	g := newRig(t, 1)
	g.beforeUpdate = func(u idemkv.Update) error {
		if u.Kind == idemkv.Complete {
			return errors.New("disk full")
		}
		return nil
	}
	g.serveMoved(func() {})
	assert.Equal(t, http.StatusTemporaryRedirect, g.post("k").status)
	assert.Equal(t, idemkv.StateFree, g.record("k").State)
}
