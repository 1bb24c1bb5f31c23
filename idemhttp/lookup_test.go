package idemhttp_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func (g *rig) serveLookup(store idemkv.Store) {
	lookup, err := idemhttp.NewLookup(store, idemhttp.Options{Scope: scopeOf})
	require.NoError(g, err)
	mux := http.NewServeMux()
	mux.Handle("/requests", lookup)
	mux.Handle("/loans", g.guard(idemhttp.Options{Reference: fromHeader("Order")}, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Location", "/loans/1")
		answerWithKey(w, r)
	}))
	g.listen(mux)
}

func (g *rig) ask(query string, header http.Header) answer {
	return g.do(call{method: http.MethodGet, target: "/requests?" + query, header: header})
}

func (g *rig) wantFound(a answer) (found idemhttp.Lookup) {
	require.Equal(g, http.StatusOK, a.status, a.body)
	require.NoError(g, json.Unmarshal([]byte(a.body), &found))
	assert.Equal(g, "no-store", a.header.Get("Cache-Control"))
	return found
}

func TestLookup(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serveLookup(g.eng.Load())
		for _, key := range []string{"201", "504"} {
			g.do(call{key: key, header: http.Header{"Order": {"o 1"}, "X-Request-Id": {"r" + key}}})
			g.advance(time.Second)
		}
		want := []idemhttp.RequestStatus{{
			Key: "201", State: idemkv.StateCompleted, Operation: "POST /loans", Reference: "o 1", OriginalRequestID: "r201",
			CreatedAt: epoch, ExpiresAt: epoch.Add(24 * time.Hour), Status: 201, Location: "/loans/1",
		}, {
			Key: "504", State: idemkv.StateIndeterminate, Operation: "POST /loans", Reference: "o 1", OriginalRequestID: "r504",
			CreatedAt: epoch.Add(time.Second),
		}}
		assert.Equal(g, want[:1], g.wantFound(g.ask("key=201", nil)).Requests)
		assert.Equal(g, want[1:], g.wantFound(g.ask("", http.Header{idemhttp.HeaderKey: {`"504"`}})).Requests)
		assert.Equal(g, want, g.wantFound(g.ask("reference=o+1", nil)).Requests)

		for _, query := range []string{"key=201", "reference=o+1"} {
			g.wantProblem(g.ask(query, http.Header{"Merchant": {"other"}}), http.StatusNotFound, idemhttp.CodeNotFound)
			g.wantProblem(g.ask(query, http.Header{"Merchant": {""}}), http.StatusForbidden, idemhttp.CodeScopeMissing)
		}
		for _, query := range []string{"", "key=", "reference=", "key=a&key=b", "key=a&reference=b", "key=%zz"} {
			g.wantProblem(g.ask(query, nil), http.StatusBadRequest, idemhttp.CodeLookupInvalid)
		}
		g.wantProblem(g.do(call{target: "/requests?key=201"}), http.StatusMethodNotAllowed, idemhttp.CodeMethodNotAllowed)
		g.wantProblem(g.ask("key=200", nil), http.StatusNotFound, idemhttp.CodeNotFound)
		assert.Equal(g, http.StatusOK, g.post("200").status, "asking claims nothing")

		require.NoError(g, g.eng.Load().Close())
		for _, query := range []string{"key=201", "reference=o+1"} {
			g.wantProblem(g.ask(query, nil), http.StatusServiceUnavailable, idemhttp.CodeStoreUnavailable)
		}
	})
}

func TestLookupLimits(t *testing.T) {
	g := newRig(t, 1)
	g.serveLookup(g.eng.Load())
	for i := range 101 {
		g.do(call{key: fmt.Sprint("201 ", i), header: http.Header{"Order": {"o"}}})
	}
	found := g.wantFound(g.ask("reference=o", nil))
	assert.Len(t, found.Requests, 100)
	assert.True(t, found.Truncated)

	g.serveLookup(g) // which is no Finder
	g.wantProblem(g.ask("reference=o", nil), http.StatusBadRequest, idemhttp.CodeLookupInvalid)
}
