package idemhttp_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

// crowd sends n duplicates at once.
func (g *rig) crowd(n int, c call) (answers []answer) {
	var pending []<-chan answer
	for range n {
		pending = append(pending, g.background(c))
	}
	for _, done := range pending {
		answers = append(answers, <-done)
	}
	return answers
}

func TestDuplicatesWaitForOneRun(t *testing.T) {
	overBoth(t, func(g *rig) {
		const duplicates = 32
		gated, open := g.gated()
		var arrived atomic.Int64
		g.beforeClaim = func() error {
			if arrived.Add(1) == duplicates {
				open()
			}
			return nil
		}
		g.beforeUpdate = func(idemkv.Update) error { time.Sleep(20 * time.Millisecond); return nil }
		g.serve(idemhttp.Options{Wait: time.Minute}, gated)
		replays := 0
		for _, a := range g.crowd(duplicates, call{key: "k"}) {
			assert.Equal(g, "loan 1", a.body)
			if a.replayed {
				replays++
			}
		}
		assert.Equal(g, duplicates-1, replays)
		g.wantRuns(1)
	})
}

func TestHandlerOutlastsSeveralLeases(t *testing.T) {
	overBoth(t, func(g *rig) {
		const lease = 30 * time.Millisecond
		gated, open := g.gated()
		g.serve(idemhttp.Options{Lease: lease, Wait: time.Millisecond, SafeToRerun: true}, gated)
		running := g.background(call{key: "k"})
		g.await("k", idemkv.StateInFlight)
		for range 6 {
			until := g.record("k").LeaseUntil
			g.advance(lease * 2 / 3)
			require.Eventually(g, func() bool { return g.record("k").LeaseUntil.After(until) }, time.Minute, time.Millisecond)
			assert.True(g, g.wantProblem(g.post("k"), http.StatusConflict, idemhttp.CodeInFlight).Retryable)
		}
		open()
		g.wantReplay(<-running, g.post("k"))
		g.wantRuns(1)
	})
}

func TestZeroLeaseIsTheDefault(t *testing.T) {
	overBoth(t, func(g *rig) {
		gated, open := g.gated()
		g.serve(idemhttp.Options{Wait: -1, Retention: time.Second}, gated)
		running := g.background(call{key: "k"})
		g.await("k", idemkv.StateInFlight)
		g.advance(idemkv.DefaultLease - time.Microsecond)
		g.wantProblem(g.post("k"), http.StatusConflict, idemhttp.CodeInFlight)
		for range 2 {
			g.advance(time.Microsecond)
			g.wantUnknown(g.post("k"))
		}
		open()
		g.wantReplay(<-running, g.post("k"))
	})
}

func TestResponseIsSentAfterItIsStored(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.beforeUpdate = func(idemkv.Update) error { time.Sleep(50 * time.Millisecond); return nil }
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, _ *http.Request) {
			_, _ = w.Write(make([]byte, 1<<16))
			w.(http.Flusher).Flush()
		})
		resp, err := g.client.Do(g.request(call{key: "k"}))
		require.NoError(g, err)
		defer resp.Body.Close()
		assert.Equal(g, idemkv.StateCompleted, g.record("k").State)
	})
}

func TestClientHangsUp(t *testing.T) {
	overBoth(t, func(g *rig) {
		ctx, hangUp := context.WithCancel(g.Context())
		noticed := make(chan (<-chan struct{}), 2)
		guarded := g.guard(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
			hangUp()
			<-<-noticed
			if assert.NoError(g, r.Context().Err()) {
				g.numbered(w, r)
			}
		})
		g.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			noticed <- r.Context().Done()
			guarded.ServeHTTP(w, r)
		}))
		assert.ErrorIs(g, g.try(g.request(call{key: "k"}).WithContext(ctx)).err, context.Canceled)
		g.wantReplay(answer{status: http.StatusCreated, body: "loan 1"}, g.post("k"))
	})
}

func TestStoreDown(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{}, g.numbered)
		require.NoError(g, g.eng.Load().Close())
		for _, a := range g.crowd(4, call{key: "k"}) {
			assert.True(g, g.wantProblem(a, http.StatusServiceUnavailable, idemhttp.CodeStoreUnavailable).Retryable)
		}
		g.wantRuns(0)
		g.open()
		assert.Equal(g, "loan 1", g.post("k").body)
	})
}

func TestClaimThatCannotBeRenewedRunsNothing(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.beforeUpdate = func(idemkv.Update) error { return idemkv.ErrUnavailable }
		g.afterClaim = func() { time.Sleep(time.Millisecond) }
		g.serve(idemhttp.Options{Lease: time.Millisecond}, g.numbered)
		g.wantProblem(g.post("k"), http.StatusServiceUnavailable, idemhttp.CodeStoreUnavailable)
		g.wantRuns(0)
	})
}

func TestCompletionIsLost(t *testing.T) {
	overBoth(t, func(g *rig) {
		logFile, err := os.Create(filepath.Join(g.TempDir(), "log"))
		require.NoError(g, err)
		defer logFile.Close()
		g.beforeUpdate = func(idemkv.Update) error { return idemkv.ErrUnavailable }
		g.serve(idemhttp.Options{Wait: -1, Logger: slog.New(slog.NewTextHandler(logFile, nil))}, g.numbered)
		c := call{key: "private-key", body: `"private body"`}
		first := g.do(c)
		assert.Equal(g, "loan 1", first.body)
		assert.Equal(g, "false", first.header.Get(idemhttp.HeaderStored))
		g.wantProblem(g.do(c), http.StatusConflict, idemhttp.CodeInFlight)

		g.advance(30 * 24 * time.Hour)
		require.NoError(g, g.eng.Load().Compact(g.Context()))
		g.reopen()
		g.wantUnknown(g.do(c))
		g.wantRuns(1)

		logged, err := os.ReadFile(logFile.Name())
		require.NoError(g, err)
		assert.Contains(g, string(logged), first.header.Get(idemhttp.HeaderRequestID))
		assert.NotRegexp(g, "private|loan", string(logged))
	})
}

func TestUnknownOutcomes(t *testing.T) {
	handlers := map[string]http.HandlerFunc{
		"panic":          func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "half"); panic("boom") },
		"invalid-status": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(0) },
		"silence":        func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
		"hijack": func(w http.ResponseWriter, _ *http.Request) {
			conn, _, err := http.NewResponseController(w).Hijack()
			if err != nil { // HTTP/2
				panic(err)
			}
			_ = conn.Close()
		},
	}
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{MaxRunTime: 20 * time.Millisecond, Reference: fromHeader("Order")}, func(w http.ResponseWriter, r *http.Request) {
			idemhttp.AttemptFrom(r.Context()).SetOutcome(idemkv.Release) // no longer true after any of these
			handlers[r.Header.Get(idemhttp.HeaderKey)](w, r)
		})
		for name := range handlers {
			first := g.try(g.request(call{key: name, header: http.Header{"X-Request-Id": {"first"}, "Order": {"o-1"}}}))
			if first.err == nil {
				g.wantUnknown(first)
			}
			p := g.wantUnknown(g.post(name))
			assert.Equal(g, "first", p.OriginalRequestID, name)
			assert.Equal(g, "o-1", p.Reference, name)
		}
		g.wantRuns(len(handlers))
	})
}

func TestOutcomeOverrides(t *testing.T) {
	overBoth(t, func(g *rig) {
		opts := idemhttp.Options{Outcome: func(status int) idemkv.UpdateKind {
			return map[int]idemkv.UpdateKind{400: idemkv.Release, 201: idemkv.Renew}[status]
		}}
		g.serve(opts, func(w http.ResponseWriter, r *http.Request) {
			attempt := idemhttp.AttemptFrom(r.Context())
			var status int
			var kind idemkv.UpdateKind
			var checkpoint string
			_, _ = fmt.Sscan(attempt.Record().Key, &status, &kind, &checkpoint)
			if checkpoint != "" {
				assert.NoError(g, attempt.Checkpoint(r.Context(), []byte(checkpoint)))
			}
			attempt.SetOutcome(kind)
			w.WriteHeader(status)
		})
		for key, want := range map[string]idemkv.State{
			"400":                                 idemkv.StateFree,
			"200":                                 idemkv.StateIndeterminate,
			"201":                                 idemkv.StateIndeterminate,
			fmt.Sprintf("503 %d", idemkv.Release): idemkv.StateFree,
			fmt.Sprintf("503 %d sent", idemkv.Release): idemkv.StateIndeterminate,
			fmt.Sprintf("503 %d sent", idemkv.Void):    idemkv.StateFree,
			fmt.Sprintf("500 %d", idemkv.Fail):         idemkv.StateFailed,
			fmt.Sprintf("502 %d", idemkv.Complete):     idemkv.StateCompleted,
			fmt.Sprintf("400 %d", idemkv.Abandon):      idemkv.StateIndeterminate,
		} {
			assert.Empty(g, g.post(key).header.Get(idemhttp.HeaderStored))
			assert.Equal(g, want, g.record(key).State, key)
		}
	})
}

func TestHandlerSettlesByToken(t *testing.T) {
	overBoth(t, func(g *rig) {
		stored := idemhttp.Response{Status: http.StatusCreated, Header: http.Header{"Location": {"/loans/1"}}, Body: []byte("loan")}
		g.serve(idemhttp.Options{}, func(w http.ResponseWriter, r *http.Request) {
			res, err := stored.Result()
			assert.NoError(g, err)
			_, err = g.Update(r.Context(), idemhttp.AttemptFrom(r.Context()).Token(), idemkv.Update{Kind: idemkv.Complete, Result: res})
			assert.NoError(g, err)
			if r.Header.Get(idemhttp.HeaderKey) == "same" {
				stored.Send(w)
			} else {
				answerWithKey(w, r)
			}
		})
		keys := []string{"same", "200", "402", "429", "500"}
		for _, key := range keys {
			first, retry := g.post(key), g.post(key)
			assert.Empty(g, first.header.Get(idemhttp.HeaderStored), key)
			assert.Equal(g, key == "same", first.body == "loan")
			g.wantReplay(answer{status: http.StatusCreated, body: "loan"}, retry)
			assert.Equal(g, "/loans/1", retry.header.Get("Location"))
		}
		g.wantRuns(len(keys))
	})
}

func TestLateOwnerLoses(t *testing.T) {
	overBoth(t, func(g *rig) {
		gated, open := g.gated()
		g.serve(idemhttp.Options{SafeToRerun: true}, func(w http.ResponseWriter, r *http.Request) {
			if idemhttp.AttemptFrom(r.Context()).Record().Attempt == 1 {
				gated(w, r)
			} else {
				fmt.Fprint(w, "second attempt")
			}
		})
		late := g.background(call{key: "k"})
		g.await("k", idemkv.StateInFlight)
		g.advance(time.Hour)
		g.reopen()
		g.wantConflict(g.do(call{key: "k", body: "other"}))
		second := g.post("k")
		open()
		assert.Equal(g, "false", (<-late).header.Get(idemhttp.HeaderStored))
		assert.Equal(g, "second attempt", second.body)
		g.wantReplay(second, g.post("k"))
	})
}

// failsOnce leaves its first run's outcome unknown.
func (g *rig) failsOnce(w http.ResponseWriter, r *http.Request) {
	if g.runs.Load() > 1 {
		g.numbered(w, r)
		return
	}
	assert.NoError(g, idemhttp.AttemptFrom(r.Context()).Checkpoint(r.Context(), []byte("payout-1")))
	w.WriteHeader(http.StatusGatewayTimeout)
}

func TestRetryReconciles(t *testing.T) {
	envelope, err := idemhttp.Response{Status: http.StatusCreated, Body: []byte("found")}.Result()
	require.NoError(t, err)
	complete := func(kind, body string) idemkv.Update {
		return idemkv.Update{Kind: idemkv.Complete, Result: idemkv.Result{Type: kind, Body: []byte(body)}}
	}
	for name, c := range map[string]struct {
		update          idemkv.Update
		status          int
		body, mediaType string
	}{
		"envelope": {idemkv.Update{Kind: idemkv.Complete, Result: envelope}, 201, "found", "text/plain; charset=utf-8"},
		"void":     {idemkv.Update{Kind: idemkv.Void}, 201, "loan 2", "text/plain; charset=utf-8"},
		"json":     {complete("", `{"id":1}`), 200, `{"id":1}`, "application/json"},
		"typed":    {complete("text/csv", "a,b"), 200, "a,b", "text/csv"},
		"bytes":    {complete("mine", "<html>"), 200, "<html>", "application/octet-stream"},
		"failed":   {idemkv.Update{Kind: idemkv.Fail}, 400, "", ""},
		"newer":    {complete("idemhttp/2", "?"), 410, "result_unavailable", "application/problem+json"},
		"damaged":  {complete(idemhttp.ResultType, "?"), 410, "result_unavailable", "application/problem+json"},
	} {
		t.Run(name, func(t *testing.T) {
			overBoth(t, func(g *rig) {
				var asked atomic.Int64
				g.serve(idemhttp.Options{Wait: time.Minute, ReconcileAfter: -1, Reconcile: func(_ context.Context, rec idemkv.Record) (idemkv.Update, error) {
					assert.Equal(g, "payout-1", string(rec.Checkpoint))
					if asked.Add(1) == 1 {
						return idemkv.Update{}, errors.New("the bank is down")
					}
					return c.update, nil
				}}, g.failsOnce)
				assert.Equal(g, http.StatusGatewayTimeout, g.post("k").status)
				g.wantConflict(g.do(call{key: "k", body: "other"}))
				g.wantUnknown(g.post("k"))
				for _, a := range g.crowd(8, call{key: "k"}) {
					assert.Equal(g, c.status, a.status)
					assert.Contains(g, a.body, c.body)
					assert.Equal(g, c.mediaType, a.header.Get("Content-Type"))
				}
				assert.EqualValues(g, 2, asked.Load())
				assert.Equal(g, name == "void", g.runs.Load() == 2)
			})
		})
	}
}

func TestOneRetryRunsAgain(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.serve(idemhttp.Options{SafeToRerun: true, Wait: time.Minute}, g.failsOnce)
		assert.Equal(g, http.StatusGatewayTimeout, g.post("k").status)
		for _, a := range g.crowd(16, call{key: "k"}) {
			assert.Equal(g, "loan 2", a.body)
		}
		g.wantRuns(2)
	})
}

func TestKeyOnlyRouteLeavesAnothersUnknownOutcome(t *testing.T) {
	void := func(context.Context, idemkv.Record) (idemkv.Update, error) {
		return idemkv.Update{Kind: idemkv.Void}, nil
	}
	overBoth(t, func(g *rig) {
		mux := http.NewServeMux()
		mux.Handle("/loans", g.guard(idemhttp.Options{KeyOnly: true}, g.failsOnce))
		mux.Handle("/reruns", g.guard(idemhttp.Options{KeyOnly: true, SafeToRerun: true}, g.numbered))
		mux.Handle("/reconciles", g.guard(idemhttp.Options{KeyOnly: true, ReconcileAfter: -1, Reconcile: void}, g.numbered))
		g.listen(mux)
		g.post("k")
		g.wantUnknown(g.do(call{key: "k", target: "/reruns"}))
		g.wantUnknown(g.do(call{key: "k", target: "/reconciles"}))
		g.wantRuns(1)
	})
}

func TestFailedStoreNeverLeavesAnEmptyReplay(t *testing.T) {
	overBoth(t, func(g *rig) {
		g.beforeUpdate = func(u idemkv.Update) error {
			if u.NoResult {
				return idemkv.ErrUnavailable
			}
			return nil
		}
		g.serve(idemhttp.Options{MaxResponseBytes: 1}, g.numbered)
		assert.Equal(g, "loan 1", g.post("k").body)
		g.wantUnknown(g.post("k"))
	})
}

func TestRetryReconcilesOnlyAfterAQuietPeriod(t *testing.T) {
	void := func(context.Context, idemkv.Record) (idemkv.Update, error) {
		return idemkv.Update{Kind: idemkv.Void}, nil
	}
	g := newRig(t, 1)
	g.serve(idemhttp.Options{Reconcile: void}, g.failsOnce)
	g.post("k")
	g.wantUnknown(g.post("k"))
	g.advance(idemhttp.DefaultReconcileAfter - time.Second)
	g.wantUnknown(g.post("k"))
	g.advance(time.Second)
	assert.Equal(t, http.StatusCreated, g.post("k").status)
	g.wantRuns(2)
}

func TestAnswerToBeingCutOffProvesNothing(t *testing.T) {
	for _, status := range []int{http.StatusRequestTimeout, 499} {
		g := newRig(t, 1)
		g.serve(idemhttp.Options{MaxRunTime: time.Millisecond}, func(w http.ResponseWriter, r *http.Request) {
			<-r.Context().Done() // the charge was sent
			w.WriteHeader(status)
		})
		assert.Equal(t, status, g.post("k").status)
		g.wantUnknown(g.post("k"))
		g.wantRuns(1)
	}
}
