package idemhttp_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

// proxyTo returns a reverse proxy to a new server, which calls answer with the number of each request.
func (g *rig) proxyTo(transport idemhttp.Transport, answer func(n int, w http.ResponseWriter, r *http.Request)) *httputil.ReverseProxy {
	var requests atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { answer(int(requests.Add(1)), w, r) }))
	g.Cleanup(server.Close)
	target, err := url.Parse(server.URL)
	require.NoError(g, err)
	transport.Base, transport.MinBackoff = server.Client().Transport, 1
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport, proxy.ErrorLog = &transport, log.New(io.Discard, "", 0)
	return proxy
}

// lost stands for a response that never arrives.
const lost = 0

func inTurn(statuses ...int) func(int, http.ResponseWriter, *http.Request) {
	return func(n int, w http.ResponseWriter, _ *http.Request) {
		if statuses[n-1] == lost {
			panic(http.ErrAbortHandler)
		}
		w.WriteHeader(statuses[n-1])
	}
}

func TestRelayedStatusCountsEveryTry(t *testing.T) {
	for _, c := range []struct {
		bank []int
		want idemkv.State
	}{
		{[]int{lost, 409}, idemkv.StateIndeterminate},
		{[]int{lost, 429}, idemkv.StateIndeterminate},
		{[]int{lost, 404}, idemkv.StateIndeterminate},
		{[]int{504, 422}, idemkv.StateIndeterminate},
		{[]int{lost, 422}, idemkv.StateIndeterminate},
		{[]int{429, 422}, idemkv.StateFailed},
		{[]int{504, 400}, idemkv.StateFailed},
		{[]int{504, 401}, idemkv.StateIndeterminate},
		{[]int{409}, idemkv.StateIndeterminate},
		{[]int{410}, idemkv.StateIndeterminate},
		{[]int{lost, 402}, idemkv.StateFailed},
		{[]int{lost, 201}, idemkv.StateCompleted},
		{[]int{402}, idemkv.StateFailed},
		{[]int{404}, idemkv.StateFailed},
		{[]int{422}, idemkv.StateFailed},
		{[]int{429, 429}, idemkv.StateFree},
	} {
		g := newRig(t, 1)
		g.serve(idemhttp.Options{}, g.proxyTo(idemhttp.Transport{MaxRetries: 1}, inTurn(c.bank...)).ServeHTTP)
		assert.Equal(t, c.bank[len(c.bank)-1], g.do(call{key: "k", body: "{}"}).status)
		assert.Equal(t, c.want, g.record("k").State, c.bank)
	}
}

func TestRelayedRetryAfterIsNoRefusal(t *testing.T) {
	for _, status := range []int{http.StatusBadRequest, http.StatusConflict, http.StatusUnprocessableEntity} {
		g := newRig(t, 1)
		g.serve(idemhttp.Options{}, g.proxyTo(idemhttp.Transport{}, func(_ int, w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(status)
		}).ServeHTTP)
		g.post("k")
		g.wantUnknown(g.post("k"))
	}
}

func TestRequestThatNeverConnectedDidNothing(t *testing.T) {
	g := newRig(t, 1)
	missing := filepath.Join(t.TempDir(), "bank")
	base := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", missing) }}
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
		req, _ := http.NewRequestWithContext(r.Context(), http.MethodPost, "http://bank", nil)
		_, err := (&idemhttp.Transport{Base: base}).RoundTrip(req) //nolint:bodyclose // there is no response
		assert.Error(t, err)
		w.WriteHeader(http.StatusTooManyRequests)
	})
	g.post("k")
	assert.Equal(t, idemkv.StateFree, g.record("k").State)
}

func TestRerunOutlastsTheBanksNotYet(t *testing.T) {
	g, bank := newRig(t, 1), []int{504, 409, 422, 404, 429, 201}
	g.serve(idemhttp.Options{SafeToRerun: true}, g.proxyTo(idemhttp.Transport{}, inTurn(bank...)).ServeHTTP)
	for _, status := range bank {
		assert.Equal(t, status, g.post("k").status)
	}
	assert.Equal(t, idemkv.StateCompleted, g.record("k").State)
}

func TestStatusDoesNotFreeAKeyAfterAnEffect(t *testing.T) {
	g := newRig(t, 1)
	bank := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status, _ := strconv.Atoi(r.URL.Path[1:])
		w.WriteHeader(status)
	}))
	defer bank.Close()
	client := &http.Client{Transport: &idemhttp.Transport{Base: bank.Client().Transport}}
	outcome := func(status int) idemkv.UpdateKind {
		if status == http.StatusTeapot {
			return idemkv.Void
		}
		return idemhttp.DefaultOutcome(status)
	}
	g.serve(idemhttp.Options{Outcome: outcome}, func(w http.ResponseWriter, r *http.Request) {
		var step, banks string
		var own int
		_, _ = fmt.Sscan(r.Header.Get(idemhttp.HeaderKey), &step, &banks, &own)
		if step == "checkpoint" {
			assert.NoError(t, idemhttp.AttemptFrom(r.Context()).Checkpoint(r.Context(), []byte("c")))
		} else {
			req, _ := http.NewRequestWithContext(r.Context(), step, bank.URL+"/"+banks, nil)
			if resp, err := client.Do(req); assert.NoError(t, err) {
				assert.NoError(t, resp.Body.Close())
			}
		}
		w.WriteHeader(own)
	})
	for key, want := range map[string]idemkv.State{
		"POST 201 429":     idemkv.StateIndeterminate,
		"POST 201 307":     idemkv.StateIndeterminate,
		"POST 201 409":     idemkv.StateIndeterminate,
		"POST 504 422":     idemkv.StateIndeterminate,
		"POST 201 418":     idemkv.StateIndeterminate,
		"POST 500 403":     idemkv.StateIndeterminate,
		"PUT 200 429":      idemkv.StateIndeterminate,
		"checkpoint - 409": idemkv.StateIndeterminate,
		"checkpoint - 418": idemkv.StateIndeterminate,
		"checkpoint - 402": idemkv.StateFailed,
		"checkpoint - 422": idemkv.StateFailed,
		"POST 200 402":     idemkv.StateFailed,
		"POST 402 429":     idemkv.StateFree,
		"PUT 403 429":      idemkv.StateFree,
		"GET 200 429":      idemkv.StateFree,
	} {
		g.post(key)
		assert.Equal(t, want, g.record(key).State, key)
	}
}

func TestAnswersThatInviteARetryRelease(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
			switch r.Header.Get("If-Match") {
			case "busy":
				w.Header().Set("Retry-After", "1")
				w.WriteHeader(http.StatusConflict)
			case "old":
				w.WriteHeader(http.StatusPreconditionFailed)
			default:
				g.numbered(w, r)
			}
		})
		for i, tag := range []string{"busy", "old", "new"} {
			assert.Equal(g, []int{409, 412, 201}[i], g.do(call{key: "k", header: http.Header{"If-Match": {tag}}}).status)
		}
	})
}

func TestRPCErrorsAreNotSuccesses(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
			var code, place string
			_, _ = fmt.Sscan(r.Header.Get(idemhttp.HeaderKey), &code, &place)
			switch place {
			case "connect":
				w.WriteHeader(499)
			case "header":
				w.Header().Set("Grpc-Status", code)
			case "declared":
				w.Header().Set("Trailer", "Grpc-Status")
				fmt.Fprint(w, "message")
				w.Header().Set("Grpc-Status", code)
			default:
				fmt.Fprint(w, "message")
				w.Header().Set(http.TrailerPrefix+"grpc-status", code)
			}
		})
		g.post("1 connect")
		g.wantUnknown(g.post("1 connect"))
		for code, want := range map[string]idemkv.State{
			"0": idemkv.StateCompleted, "3": idemkv.StateFailed, "16": idemkv.StateFree,
			"4": idemkv.StateIndeterminate, "8": idemkv.StateIndeterminate, "14": idemkv.StateIndeterminate,
		} {
			for _, key := range []string{code + " header", code + " declared", code + " undeclared"} {
				g.post(key)
				assert.Equal(g, want, g.record(key).State, key)
			}
		}
	})
}

func TestBodyOfTheWrongLengthIsNotReplayed(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", r.Header.Get(idemhttp.HeaderKey))
			fmt.Fprint(w, "ten bytes.")
		})
		for _, declared := range []string{"100", "5"} {
			g.try(g.request(call{key: declared}))
			g.await(declared, idemkv.StateCompleted)
			g.wantProblem(g.post(declared), http.StatusGone, idemhttp.CodeResultUnavailable)
		}
		g.wantReplay(g.post("10"), g.post("10"))
		g.wantRuns(3)
	})
}

func TestProxiedContinueKeepsOuterHeaders(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.outer = func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Access-Control-Allow-Origin", r.Header.Get("Origin"))
				w.Header().Set("Vary", "Origin")
				next.ServeHTTP(w, r)
			})
		}
		g.serve(idemhttp.Options{}, g.proxyTo(idemhttp.Transport{}, func(_ int, w http.ResponseWriter, r *http.Request) {
			drain(r) // which sends the 100
			w.Header().Set("Vary", "Accept")
		}).ServeHTTP)
		for _, origin := range []string{"first", "second"} {
			h := g.do(call{key: "k", body: "{}", header: http.Header{"Origin": {origin}, "Expect": {"100-continue"}}}).header
			assert.Equal(g, origin, h.Get("Access-Control-Allow-Origin"))
			assert.Equal(g, []string{"Origin", "Accept"}, h["Vary"])
		}
		g.wantRuns(1)
	})
}
