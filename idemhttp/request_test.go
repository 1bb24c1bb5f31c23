package idemhttp_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"mime/multipart"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func TestDifferentRequestConflictsInEveryState(t *testing.T) {
	const body = `{"amount":100}`
	others := []call{
		{body: `{"amount":101}`},
		{body: ""},
		{body: body, target: "/loans?dry=1"},
		{body: body, target: "/refunds"},
		{body: body, method: http.MethodPatch},
		{body: body, header: http.Header{"Content-Type": {"text/plain"}}},
		{body: body, header: http.Header{"Content-Encoding": {"br"}}},
		{body: body, header: http.Header{"Api-Version": {"2"}}},
	}
	overBoth(t, func(g *rig) {
		gated, open := g.gated()
		g.serve(idemhttp.Options{FingerprintHeaders: []string{"api-version"}}, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get(idemhttp.HeaderKey) == "running" {
				gated(w, r)
			} else {
				answerWithKey(w, r)
			}
		})
		for _, key := range []string{"201", "402", "500"} {
			g.do(call{key: key, body: body})
		}
		running := g.background(call{key: "running", body: body})
		g.await("running", idemkv.StateInFlight)
		check := func() {
			for _, key := range []string{"201", "402", "500", "running"} {
				before := g.record(key)
				for _, c := range others {
					c.key = key
					g.wantConflict(g.do(c))
				}
				assert.Equal(g, before, g.record(key))
			}
		}
		check()
		open()
		<-running
		g.reopen()
		check()
		g.wantRuns(4)
	})
}

func TestStrippedPrefixStillCounts(t *testing.T) {
	overBoth(t, func(g *rig) {
		mux, guarded := http.NewServeMux(), g.guard(idemhttp.Options{}, g.numbered)
		mux.Handle("/a/", http.StripPrefix("/a", guarded))
		mux.Handle("/b/", http.StripPrefix("/b", guarded))
		g.listen(mux)
		g.do(call{key: "k", target: "/a/pay"})
		g.wantConflict(g.do(call{key: "k", target: "/b/pay"}))
	})
}

func upload(t require.TestingT, key, boundary, content string) call {
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	require.NoError(t, form.SetBoundary(boundary))
	require.NoError(t, form.WriteField("purpose", "evidence"))
	file, err := form.CreateFormFile("file", "a.pdf")
	require.NoError(t, err)
	fmt.Fprint(file, content)
	require.NoError(t, form.Close())
	return call{key: key, body: body.String(), header: http.Header{"Content-Type": {form.FormDataContentType()}}}
}

func TestRebuiltRetryMatches(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
		pairs := [][2]call{
			{{key: "order", body: `{"a":{"x":1,"y":[{"p":1,"q":2}]},"b":"é"}`}, {
				key: "order", body: "{\r\n \"b\": \"\\u00e9\", \"a\": {\"y\": [{\"q\":2, \"p\":1}], \"x\": 1}}\n",
				header: http.Header{"Content-Type": {"Application/JSON; charset=UTF-8"}, "User-Agent": {"other"}},
			}},
			{{key: "invalid", body: `{"a":`}, {key: "invalid", body: `{"a":`}},
			{upload(g, "upload", "one", "%PDF"), upload(g, "upload", "another one", "%PDF")},
		}
		for _, pair := range pairs {
			first := g.do(pair[0])
			assert.Equal(g, pair[0].body, first.body, "the handler gets the bytes as sent")
			g.wantReplay(first, g.do(pair[1]))

			chunked := g.request(pair[0])
			chunked.Body, chunked.ContentLength = io.NopCloser(iotest.OneByteReader(chunked.Body)), -1
			g.wantReplay(first, g.try(chunked))
		}
		g.wantConflict(g.do(upload(g, "upload", "one", "%PDG")))
		g.wantRuns(len(pairs))
	})
}

func TestUploadLeavesNoTemporaryFiles(t *testing.T) {
	g, scratch := newRig(t, 1), t.TempDir()
	t.Setenv("TMPDIR", scratch)
	files := func() int { entries, _ := os.ReadDir(scratch); return len(entries) }
	g.serve(idemhttp.Options{}, func(_ http.ResponseWriter, r *http.Request) {
		assert.NoError(t, r.ParseMultipartForm(1))
		assert.Equal(t, 1, files())
	})
	g.do(upload(t, "k", "b", "more than one byte"))
	assert.Zero(t, files())
}

func TestKeyOnly(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{KeyOnly: true}, g.numbered)
		first := g.do(call{key: "k", body: "1"})
		g.advance(24*time.Hour - time.Microsecond)
		g.wantReplay(first, g.do(call{key: "k", body: "2", target: "/other"}))
		g.advance(time.Microsecond)
		second := g.do(call{key: "k", body: "3"})
		assert.Equal(g, "loan 2", second.body)
		g.wantReplay(second, g.post("k"))
	})
}

func TestScopesShareNothing(t *testing.T) {
	overBoth(t, func(g *rig) {
		gated, open := g.gated()
		g.serve(idemhttp.Options{Wait: -1}, func(w http.ResponseWriter, r *http.Request) {
			if scopeOf(r) == merchant {
				gated(w, r)
			}
		})
		running := g.background(call{key: "k", body: "1"})
		g.await("k", idemkv.StateInFlight)
		for i, body := range []string{"1", "2"} {
			other := g.do(call{key: "k", body: body, header: http.Header{"Merchant": {fmt.Sprint("other", i)}}})
			assert.Equal(g, http.StatusOK, other.status)
			assert.False(g, other.replayed)
		}
		open()
		assert.Equal(g, http.StatusCreated, (<-running).status)
		g.wantProblem(g.do(call{key: "k", header: http.Header{"Merchant": {""}}}), http.StatusForbidden, idemhttp.CodeScopeMissing)
		g.wantRuns(3)
	})
}

func TestUnguardedRequestsPassThrough(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{Methods: []string{"post", "DELETE"}}, func(w http.ResponseWriter, r *http.Request) {
			attempt := idemhttp.AttemptFrom(r.Context())
			assert.Equal(g, r.Method == http.MethodDelete, attempt != nil)
			assert.Equal(g, attempt == nil, attempt.Token().IsZero())
			assert.Equal(g, attempt == nil, attempt.Record().Key == "")
			assert.NoError(g, attempt.Checkpoint(r.Context(), []byte("c")))
			assert.NoError(g, attempt.SetReference(r.Context(), "r"))
			attempt.SetOutcome(idemkv.Complete)
			g.numbered(w, r)
		})
		for range 2 {
			g.post("")
			g.do(call{key: "k", method: http.MethodGet})
			g.do(call{key: "k", method: http.MethodPatch})
			g.do(call{key: "k", method: http.MethodDelete})
		}
		g.wantRuns(7)
	})
}

func TestBadRequestsClaimNothing(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.beforeClaim = func() error { g.Error("claimed"); return nil }
		g.serve(idemhttp.Options{RequireKey: true, MaxBodyBytes: 10, Reference: fromHeader("Order")}, g.numbered)
		g.wantProblem(g.post(""), http.StatusBadRequest, idemhttp.CodeKeyMissing)
		for _, lines := range [][]string{{""}, {`""`}, {`"open`}, {"a", "b"}, {"a, a"}, {"“curly”"}, {strings.Repeat("k", 256)}} {
			g.wantProblem(g.do(call{header: http.Header{idemhttp.HeaderKey: lines}}), http.StatusBadRequest, idemhttp.CodeKeyInvalid)
		}
		long := call{key: "k", header: http.Header{"Order": {strings.Repeat("r", 1025)}}}
		g.wantProblem(g.do(long), http.StatusBadRequest, idemhttp.CodeReferenceInvalid)
		for _, length := range []int64{11, -1} {
			req := g.request(call{key: "k", body: "12345678901"})
			req.ContentLength = length
			g.wantProblem(g.try(req), http.StatusRequestEntityTooLarge, idemhttp.CodeBodyTooLarge)
		}
		g.wantRuns(0)
	})
}

func TestIncompleteBodies(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, g.numbered)
	for length, want := range map[int]idemhttp.Code{100: idemhttp.CodeBodyUnreadable, 32<<20 + 1: idemhttp.CodeBodyTooLarge} {
		conn, err := net.Dial("tcp", strings.TrimPrefix(g.url, "http://"))
		require.NoError(t, err)
		fmt.Fprintf(conn, "POST /loans HTTP/1.1\r\nHost: a\r\nIdempotency-Key: k\r\nContent-Length: %d\r\n\r\nhalf", length)
		require.NoError(t, conn.(*net.TCPConn).CloseWrite())
		text, _ := io.ReadAll(conn)
		require.NoError(t, conn.Close())
		assert.Contains(t, string(text), want)
	}
	assert.Equal(t, "loan 1", g.do(call{key: "k", body: strings.Repeat("x", 32<<20)}).body)
}

func TestBodyEndsWithItsRequest(t *testing.T) {
	g, kept := newRig(t, 1), make(chan io.Reader, 2)
	g.serve(idemhttp.Options{}, func(_ http.ResponseWriter, r *http.Request) { kept <- r.Body })
	g.do(call{key: "1", body: "mine"})
	g.do(call{key: "2", body: "theirs"})
	_, err := io.ReadAll(<-kept)
	assert.ErrorIs(t, err, http.ErrBodyReadAfterClose)
}

func TestKeyAndReferenceFromTheBody(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{Key: fromField("id"), Reference: fromField("order")}, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(w, r.Body)
		})
		c := call{body: `{"id":"événement","order":"o-1"}`}
		g.wantReplay(g.do(c), g.do(c))
		assert.Equal(g, "o-1", g.record("événement").Reference)
		assert.Equal(g, `{"a":"b"}`, g.do(call{body: `{"a":"b"}`}).body)
		g.wantProblem(g.do(call{body: `{`}), http.StatusBadRequest, idemhttp.CodeKeyInvalid)
		g.wantRuns(2)
	})
}

func TestWriteProblem(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{
		RequireKey: true,
		RequestID:  func(*http.Request) string { return "trace-1" },
		WriteProblem: func(w http.ResponseWriter, _ *http.Request, p idemhttp.Problem) {
			http.Error(w, string(p.Code)+" "+p.RequestID, http.StatusTeapot)
		},
	}, g.numbered)
	a := g.post("")
	assert.Equal(t, http.StatusTeapot, a.status)
	assert.Equal(t, "idempotency_key_missing trace-1\n", a.body)
}

func TestBadOptions(t *testing.T) {
	g := newRig(t, 1)
	investigate := func(context.Context, idemkv.Record) (idemkv.Update, error) { return idemkv.Update{}, nil }
	for field, opts := range map[string]idemhttp.Options{
		"Scope":              {},
		"SafeToRerun":        {Scope: scopeOf, SafeToRerun: true, Reconcile: investigate},
		"KeyOnly":            {Scope: scopeOf, KeyOnly: true, FingerprintHeaders: []string{"A"}},
		"Methods":            {Scope: scopeOf, Methods: []string{"POST, PUT"}},
		"FingerprintHeaders": {Scope: scopeOf, FingerprintHeaders: []string{"Api-Version:"}},
		"MaxRunTime":         {Scope: scopeOf, MaxRunTime: -1},
		"MaxBodyBytes":       {Scope: scopeOf, MaxBodyBytes: 2 << 30},
		"MaxResponseBytes":   {Scope: scopeOf, MaxResponseBytes: -1},
		"Budget":             {Scope: scopeOf, Budget: idemhttp.NewBudget(0)},
		"Lease":              {Scope: scopeOf, Lease: -1},
	} {
		_, err := idemhttp.New(g, opts)
		assert.ErrorIs(t, err, idemkv.ErrInvalid)
		assert.ErrorContains(t, err, field)
	}
	_, err := idemhttp.NewLookup(nil, idemhttp.Options{Scope: scopeOf})
	assert.ErrorContains(t, err, "store")
}

func TestOversizedScopeIsTheServersFault(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, g.numbered)
	a := g.do(call{key: "k", header: http.Header{"Merchant": {strings.Repeat("m", idemkv.MaxScopeBytes+1)}}})
	g.wantProblem(a, http.StatusInternalServerError, idemhttp.CodeMisconfigured)
	g.wantRuns(0)
}

func TestHostCountsOnlyIfNamed(t *testing.T) {
	overBoth(t, func(g *rig) {
		for key, want := range map[string]int{"Host": http.StatusUnprocessableEntity, "Other": http.StatusCreated} {
			g.serve(idemhttp.Options{FingerprintHeaders: []string{key}}, g.numbered)
			g.post(key)
			retry := g.request(call{key: key})
			retry.Host = "localhost"
			assert.Equal(g, want, g.try(retry).status)
		}
		g.wantRuns(2)
	})
}

// Servers built on fasthttp hand out strings whose bytes they reuse for the next request.
func TestRecordKeepsItsOwnStrings(t *testing.T) {
	g, names := newRig(t, 1), []string{idemhttp.HeaderKey, "Merchant", "Order", "X-Request-Id"}
	var buffers [][]byte
	g.before(func(r *http.Request) {
		for _, name := range names {
			buffer := []byte(r.Header.Get(name))
			r.Header.Set(name, unsafe.String(&buffer[0], len(buffer)))
			buffers = append(buffers, buffer)
		}
	})
	g.serve(idemhttp.Options{Reference: fromHeader("Order")}, func(http.ResponseWriter, *http.Request) {
		for _, buffer := range buffers {
			buffer[0] = 'X'
		}
	})
	g.do(call{key: "k", header: http.Header{"Merchant": {merchant}, "Order": {"o-1"}, "X-Request-Id": {"first"}}})
	rec := g.record("k")
	assert.Equal(t, idemkv.StateCompleted, rec.State)
	assert.Equal(t, "o-1", rec.Reference)
	assert.Equal(t, []string{"first"}, rec.RequestIDs)
}
