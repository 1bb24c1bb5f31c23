package idemhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"
	"uuid"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

func (g *rig) use(transport idemhttp.Transport) {
	transport.Base = g.client.Transport
	if transport.MinBackoff == 0 {
		transport.MinBackoff, transport.MaxBackoff = time.Millisecond, 10*time.Millisecond
	}
	g.client = &http.Client{Transport: &transport}
}

// script serves without the middleware, and returns the key and body of each request so far.
func (g *rig) script(transport idemhttp.Transport, answer func(n int, w http.ResponseWriter, r *http.Request)) func() []string {
	var mu sync.Mutex
	var seen []string
	g.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		mu.Lock()
		seen = append(seen, strings.Join(r.Header[idemhttp.HeaderKey], "+")+" "+string(body))
		n := len(seen)
		mu.Unlock()
		answer(n, w, r)
	}))
	g.use(transport)
	return func() []string { mu.Lock(); defer mu.Unlock(); return seen }
}

func TestTransportSetsKeys(t *testing.T) {
	overBoth(t, func(g *rig) {
		seen := g.script(idemhttp.Transport{}, func(int, http.ResponseWriter, *http.Request) {})
		req := g.request(call{body: "a"})
		first, second := g.try(req), g.do(call{method: http.MethodPatch})
		assert.Equal(g, uuid.MustParse(first.key).String(), first.key)
		assert.NotEqual(g, first.key, second.key)
		assert.Empty(g, req.Header.Get(idemhttp.HeaderKey), "the caller's request is unchanged")

		assert.Equal(g, "mine", g.post("mine").key)
		assert.Equal(g, "odd", g.do(call{header: http.Header{"idempotency-key": {"odd"}}}).key)
		assert.Empty(g, g.do(call{method: http.MethodGet}).key)
		ensured := idemhttp.EnsureKey(req)
		assert.Equal(g, ensured, idemhttp.EnsureKey(req))
		assert.Equal(g, []string{first.key + " a", second.key + " ", "mine ", "odd ", " "}, seen())
	})
}

func TestTransportRetriesTheSameKeyAndBytes(t *testing.T) {
	statuses := []int{0, 408, 409, 425, 429, 500, 502, 503, 504, 201}
	overBoth(t, func(g *rig) {
		seen := g.script(idemhttp.Transport{MaxRetries: 20}, func(n int, w http.ResponseWriter, _ *http.Request) {
			if n == 1 {
				panic(http.ErrAbortHandler)
			}
			w.Header().Set("Retry-After", "0")
			http.Error(w, "text", statuses[n-1])
		})
		req := g.request(call{body: "read once"})
		req.GetBody, req.ContentLength = nil, -1
		a := g.try(req)
		assert.Equal(g, http.StatusCreated, a.status)
		require.Len(g, seen(), len(statuses))
		for _, request := range seen() {
			assert.Equal(g, a.key+" read once", request)
		}
	})
}

func TestTransportStops(t *testing.T) {
	overBoth(t, func(g *rig) {
		for name, c := range map[string]struct {
			status, attempts int
			header           http.Header
		}{
			"out of retries":     {503, 3, nil},
			"unknown outcome":    {409, 1, nil},
			"conflict":           {422, 1, nil},
			"replay":             {500, 1, http.Header{idemhttp.HeaderReplayed: {"true"}}},
			"over MaxRetryAfter": {429, 1, http.Header{"Retry-After": {"7200"}}},
			"past the deadline":  {429, 1, http.Header{"Retry-After": {"3000"}}},
		} {
			seen := g.script(idemhttp.Transport{MaxRetries: 2, MaxRetryAfter: time.Hour}, func(_ int, w http.ResponseWriter, _ *http.Request) {
				idemhttp.Response{Status: c.status, Header: c.header, Body: []byte(name)}.Send(w)
			})
			req := g.request(call{})
			if name == "past the deadline" {
				ctx, cancel := context.WithTimeout(g.Context(), time.Minute)
				g.Cleanup(cancel)
				req = req.WithContext(ctx)
			}
			assert.Equal(g, name, g.try(req).body)
			assert.Len(g, seen(), c.attempts, name)
		}
	})
}

func TestTransportWaitsForRetryAfterUntilCancelled(t *testing.T) {
	overBoth(t, func(g *rig) {
		ctx, cancel := context.WithCancel(g.Context())
		seen := g.script(idemhttp.Transport{MaxRetries: 5}, func(_ int, w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "59")
			w.WriteHeader(http.StatusTooManyRequests)
			time.AfterFunc(100*time.Millisecond, cancel)
		})
		assert.ErrorIs(g, g.try(g.request(call{}).WithContext(ctx)).err, context.Canceled)
		assert.Len(g, seen(), 1)
	})
}

func TestNoSilentResend(t *testing.T) {
	overBoth(t, func(g *rig) {
		for _, body := range []string{"", "pay"} {
			seen := g.script(idemhttp.Transport{}, func(n int, _ http.ResponseWriter, r *http.Request) {
				assert.EqualValues(g, len(body), r.ContentLength)
				if n == 2 { // on the connection that the first request left open
					panic(http.ErrAbortHandler)
				}
			})
			g.do(call{body: body})
			err := g.try(g.request(call{body: body})).err
			failure, ok := errors.AsType[*idemhttp.SendError](err)
			require.True(g, ok, "resent behind our back")
			assert.Equal(g, []string{failure.Key + " " + body}, seen()[1:])
			assert.NotContains(g, err.Error(), failure.Key)
		}
	})
}

func TestKeySurvivesRedirects(t *testing.T) {
	overBoth(t, func(g *rig) {
		seen := g.script(idemhttp.Transport{}, func(n int, w http.ResponseWriter, r *http.Request) {
			switch n {
			case 1:
				http.Redirect(w, r, "/moved", http.StatusTemporaryRedirect)
			case 2:
				w.Header().Set(idemhttp.HeaderReplayed, "true")
				http.Redirect(w, r, "/loans/1", http.StatusSeeOther)
			}
		})
		a := g.do(call{body: "pay"})
		assert.Equal(g, []string{a.key + " pay", a.key + " pay", " "}, seen())
		assert.True(g, a.replayed)
	})
}

func TestTransportErrors(t *testing.T) {
	g := newRig(t, 1)
	seen := g.script(idemhttp.Transport{MaxRetries: 1, MaxBodyBytes: 3}, func(_ int, _ http.ResponseWriter, r *http.Request) {
		<-r.Context().Done()
	})
	req := g.request(call{body: "four"})
	req.GetBody = nil
	assert.ErrorIs(t, g.try(req).err, idemkv.ErrTooLarge)
	assert.Empty(t, seen())

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	assert.True(t, os.IsTimeout(g.try(g.request(call{}).WithContext(ctx)).err))

	untrusted := httptest.NewUnstartedServer(http.NotFoundHandler())
	untrusted.Config.ErrorLog = log.New(io.Discard, "", 0)
	untrusted.StartTLS()
	defer untrusted.Close()
	g.url = untrusted.URL
	assert.Contains(t, fmt.Sprint(g.try(g.request(call{})).err), "after attempt 1")

	g.use(idemhttp.Transport{MaxRetries: -1})
	assert.ErrorIs(t, g.try(g.request(call{})).err, idemkv.ErrInvalid)
}

func TestErrorAfterASeeOtherStillHasTheKey(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			panic(http.ErrAbortHandler)
		}
		http.Redirect(w, r, "/loans/1", http.StatusSeeOther)
	})
	client := &http.Client{Transport: &idemhttp.Transport{Base: g.client.Transport}}
	_, err := client.Post(g.url+"/loans", "application/json", strings.NewReader("{}")) //nolint:bodyclose // there is no response
	var sendErr *idemhttp.SendError
	require.ErrorAs(t, err, &sendErr)
	assert.Equal(t, idemkv.StateCompleted, g.record(sendErr.Key).State)
}

func TestClientKnowsTheOtherKeyHeader(t *testing.T) {
	overBoth(t, func(g *rig) {
		seen := g.script(idemhttp.Transport{}, func(int, http.ResponseWriter, *http.Request) {})
		for _, name := range []string{"X-Idempotency-Key", "x-idempotency-key"} {
			c := call{body: "a", header: http.Header{name: {"mine"}}}
			assert.Equal(g, "mine", g.do(c).key)
			req := g.request(c)
			assert.Equal(g, "mine", idemhttp.EnsureKey(req))
			g.try(req)
		}
		assert.Equal(g, []string{" a", " a", " a", " a"}, seen(), "no Idempotency-Key is added")
	})
}

func TestTransportQuotesKeys(t *testing.T) {
	overBoth(t, func(g *rig) {
		seen := g.script(idemhttp.Transport{QuoteKey: true}, func(n int, w http.ResponseWriter, r *http.Request) {
			if n == 1 {
				http.Redirect(w, r, "/moved", http.StatusTemporaryRedirect)
			}
		})
		minted := g.post("").key
		assert.Equal(g, uuid.MustParse(minted).String(), minted)
		assert.Equal(g, `a"b`, g.post(`a"b`).key)
		g.post(`"quoted"`)
		err := g.try(g.request(call{key: "privé"})).err
		assert.ErrorIs(g, err, idemkv.ErrInvalid)
		assert.NotContains(g, fmt.Sprint(err), "priv")
		assert.Equal(g, []string{`"` + minted + `" `, `"` + minted + `" `, `"a\"b" `, `"quoted" `}, seen())
	})
}

func TestTransportGivesAnEmptyBodyItsLength(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, g.numbered)
		g.use(idemhttp.Transport{MaxRetries: 1})
		assert.Equal(g, http.StatusCreated, g.send("k", "", "", true).status)
	})
}
