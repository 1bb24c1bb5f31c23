package idemhttp_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func formCall(key, body string) call {
	return call{key: key, body: body, header: http.Header{"Content-Type": {"application/x-www-form-urlencoded"}}}
}

func TestRebuiltFormOrQueryReplays(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, g.numbered)
		first := g.do(formCall("form", "amount=900&meta[a]=1&meta[b]=2"))
		g.wantReplay(first, g.do(formCall("form", "meta%5Bb%5D=2&amount=900&meta%5Ba%5D=1")))
		first = g.do(call{key: "query", target: "/loans?to=7&amount=9"})
		g.wantReplay(first, g.do(call{key: "query", target: "/loans?amount=9&to=7"}))
		g.wantRuns(2)
	})
}

// claimAsVersion1 claims the call's key as an earlier release did.
func (g *rig) claimAsVersion1(c call) idemkv.Token {
	r := g.request(c)
	claim, err := g.eng.Load().Claim(g.Context(), idemkv.Request{
		Scope: merchant, Key: c.key, Operation: "POST " + r.URL.Path, Fingerprint: idemhttp.FormerFingerprint(r, []byte(c.body), nil),
	})
	require.NoError(g, err)
	return claim.Token
}

func (g *rig) settleWith(token idemkv.Token, kind idemkv.UpdateKind, resp idemhttp.Response) {
	update := idemkv.Update{Kind: kind}
	if kind != idemkv.Abandon {
		update.Result, _ = resp.Result()
	}
	_, err := g.eng.Load().Update(g.Context(), token, update)
	assert.NoError(g, err)
}

// conflictCounter counts the conflicts that a store's metrics and observer would see.
type conflictCounter struct {
	idemkv.Store
	claims, conflicts atomic.Int64
}

func (s *conflictCounter) Claim(ctx context.Context, req idemkv.Request) (idemkv.Claim, error) {
	s.claims.Add(1)
	claim, err := s.Store.Claim(ctx, req)
	if errors.Is(err, idemkv.ErrConflict) {
		s.conflicts.Add(1)
	}
	return claim, err
}

func TestRecordsOfVersion1StillWork(t *testing.T) {
	const part = "--x\r\nContent-Disposition: form-data; name="
	for name, sample := range map[string]call{
		"query":      {target: "/loans?to=7&amount=9", body: "{}"},
		"form":       formCall("", "to=7&amount=9"),
		"large form": formCall("", "to=7&note="+strings.Repeat("x", 1<<16)),
		"multipart": {
			body:   part + "to\r\n\r\n7\r\n" + part + "amount\r\n\r\n9\r\n--x--",
			header: http.Header{"Content-Type": {"multipart/form-data; boundary=x"}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			g, old := newRig(t, 1), idemhttp.Response{Body: []byte("old")}
			stored := func(key string, kind idemkv.UpdateKind) call {
				c := sample
				c.key = key
				g.settleWith(g.claimAsVersion1(c), kind, old)
				return c
			}

			g.serve(idemhttp.Options{Wait: -1}, g.numbered)
			for _, c := range []call{stored("completed", idemkv.Complete), stored("failed", idemkv.Fail)} {
				assert.Equal(t, "old", g.do(c).body)
				c.body += " 1"
				g.wantProblem(g.do(c), http.StatusUnprocessableEntity, idemhttp.CodeKeyReused)
			}
			unknown := stored("unknown", idemkv.Abandon)
			g.wantUnknown(g.do(unknown))

			running := sample
			running.key = "running"
			token := g.claimAsVersion1(running)
			g.wantProblem(g.do(running), http.StatusConflict, idemhttp.CodeInFlight)
			g.serve(idemhttp.Options{Wait: time.Minute}, g.numbered)
			waiting := g.background(running)
			g.settleWith(token, idemkv.Complete, old)
			assert.Equal(t, "old", (<-waiting).body)
			g.wantRuns(0)

			g.serve(idemhttp.Options{SafeToRerun: true, ReconcileAfter: -1}, g.numbered)
			rerun := g.do(unknown)
			assert.Equal(t, http.StatusCreated, rerun.status)
			g.wantReplay(rerun, g.do(unknown))

			found := func(context.Context, idemkv.Record) (idemkv.Update, error) {
				return idemkv.Update{Kind: idemkv.Complete, Result: idemkv.Result{Body: []byte("found")}}, nil
			}
			g.serve(idemhttp.Options{ReconcileAfter: -1, Reconcile: found}, g.numbered)
			assert.Equal(t, "found", g.do(stored("reconciled", idemkv.Abandon)).body)
			g.wantRuns(1)
		})
	}
}

func TestVersion1CostsNoExtraClaim(t *testing.T) {
	g := newRig(t, 1)
	store := &conflictCounter{Store: g}
	guard, err := idemhttp.New(store, idemhttp.Options{Scope: scopeOf})
	require.NoError(t, err)
	g.listen(guard(http.HandlerFunc(g.numbered)))

	old := formCall("old", "to=7&amount=9")
	g.settleWith(g.claimAsVersion1(old), idemkv.Complete, idemhttp.Response{})
	assert.True(t, g.do(old).replayed)
	g.do(formCall("small", "to=7&amount=9"))
	g.do(formCall("large", "to=7&note="+strings.Repeat("x", 1<<16)))
	assert.EqualValues(t, 3, store.claims.Load())
	assert.Zero(t, store.conflicts.Load())
}

func TestRecordOfVersion1IsFoundBehindARedirect(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, g.numbered)
	g.settleWith(g.claimAsVersion1(call{key: "k", target: "/loans/?b=1&a=2"}), idemkv.Complete, idemhttp.Response{})
	assert.Equal(t, "/loans/?b=1&a=2", g.do(call{key: "k", target: "/loans?b=1&a=2"}).header.Get("Location"))
}

func TestEitherHeaderCarriesTheKey(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, g.numbered)
	alias := http.Header{"X-Idempotency-Key": {`"k"`}}
	first := g.do(call{header: alias})
	for _, retry := range []call{{header: alias}, {key: "k"}, {key: "k", header: alias}} {
		g.wantReplay(first, g.do(retry))
	}
	g.wantProblem(g.do(call{key: "other", header: alias}), http.StatusBadRequest, idemhttp.CodeKeyInvalid)
	g.wantRuns(1)

	g.serveLookup(g.eng.Load())
	for _, a := range []answer{g.ask("", alias), g.ask("key=%22k%22", nil)} {
		assert.Equal(t, "k", g.wantFound(a).Requests[0].Key)
	}
}

func TestExtractorCanParseTheForm(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{Key: func(r *http.Request, _ []byte) (string, error) { return r.FormValue("id"), nil }},
		func(w http.ResponseWriter, r *http.Request) {
			assert.Equal(t, "9", r.FormValue("amount"))
			g.numbered(w, r)
		})
	c := formCall("", "id=1&amount=9")
	g.wantReplay(g.do(c), g.do(c))
	g.wantRuns(1)
}
