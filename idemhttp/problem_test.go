package idemhttp_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func TestConflictTellsWhatBecameOfTheFirstRequest(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{Reference: fromHeader("Order")}, answerWithKey)
	for key, state := range map[string]idemkv.State{
		"201": idemkv.StateCompleted, "402": idemkv.StateFailed, "504": idemkv.StateIndeterminate, "running": idemkv.StateInFlight,
	} {
		if state == idemkv.StateInFlight {
			_, err := g.Claim(t.Context(), idemkv.Request{Scope: merchant, Key: key, Fingerprint: idemkv.KeyOnly, RequestID: "first " + key})
			assert.NoError(t, err)
		} else {
			g.do(call{key: key, body: `{"amount":"0.5"}`, header: http.Header{"X-Request-Id": {"first " + key}, "Order": {"o"}}})
		}
		p := g.wantProblem(g.do(call{key: key, body: `{"amount":"0.50"}`}), http.StatusUnprocessableEntity, idemhttp.CodeKeyReused)
		assert.Equal(t, state, p.State)
		assert.Equal(t, "first "+key, p.OriginalRequestID)
		assert.Empty(t, p.Reference)
		assert.Equal(t, state == idemkv.StateFailed, strings.Contains(p.Detail, "new key"), p.Detail)
	}
}

func TestProblemType(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{RequireKey: true}, g.numbered)
	assert.NotContains(t, g.post("").body, `"type"`)

	g.serve(idemhttp.Options{RequireKey: true, ProblemTypeBase: "https://docs.example.com/errors#"}, g.numbered)
	p := g.wantProblem(g.post(""), http.StatusBadRequest, idemhttp.CodeKeyMissing)
	assert.Equal(t, "https://docs.example.com/errors#idempotency_key_missing", p.Type)

	_, err := idemhttp.New(g, idemhttp.Options{Scope: scopeOf, ProblemTypeBase: "://"})
	assert.ErrorIs(t, err, idemkv.ErrInvalid)
}
