package idemhttp_test

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

func jsonOf(size int) string { return `"` + strings.Repeat("x", size-2) + `"` }

func keyed(key string, body io.Reader) *http.Request {
	r := httptest.NewRequest(http.MethodPost, "/loans", body)
	r.Header.Set(idemhttp.HeaderKey, key)
	return r
}

// stall declares a body, sends a part of it, and returns once that has been read or refused.
// end breaks the body off.
func (g *rig) stall(handler http.Handler, declared, sent int) (end func()) {
	body, sender := io.Pipe()
	r := keyed("stalled", body)
	r.ContentLength = int64(declared)
	var serving sync.WaitGroup
	serving.Go(func() { handler.ServeHTTP(httptest.NewRecorder(), r); _ = body.Close() })
	_, _ = sender.Write(make([]byte, sent))
	_, _ = sender.Write(nil) // which waits for the next read
	end = func() { sender.CloseWithError(io.ErrUnexpectedEOF); serving.Wait() }
	g.Cleanup(end)
	return end
}

// exhaust has stalled senders of one size take all that they can of a budget of 1 MiB.
func (g *rig) exhaust(budget *idemhttp.Budget, declared int) (end func()) {
	handler := g.guard(idemhttp.Options{Budget: budget}, g.numbered)
	var ends []func()
	if declared > mib {
		ends = append(ends, g.stall(handler, 32*mib, 8*mib)) // the one that comes on top
	}
	for range 200 {
		ends = append(ends, g.stall(handler, declared, 5*kib))
	}
	return func() {
		for _, end := range ends {
			end()
		}
	}
}

func (g *rig) wantOverloaded(a answer) {
	g.Helper()
	assert.True(g, g.wantProblem(a, http.StatusServiceUnavailable, idemhttp.CodeOverloaded).Retryable)
}

func TestMemoryFollowsTheBytesReceived(t *testing.T) {
	g, budget := newRig(t, 1), idemhttp.NewBudget(1<<30)
	handler := g.guard(idemhttp.Options{Budget: budget}, g.numbered)
	const connection = 32 * kib
	for _, c := range []struct{ declared, sent, want int }{
		{100, 99, 0},
		{-1, 4 * kib, 0},
		{-1, 4*kib + 1, 8 * kib},
		{32 * mib, 0, connection},
		{32 * mib, mib, connection + mib},
		{32 * mib, mib + 1, connection + 2*mib},
		{9 * mib, 8*mib + 1, connection + 9*mib},
	} {
		end := g.stall(handler, c.declared, c.sent)
		assert.EqualValues(t, c.want, budget.InUse(), "%+v", c)
		end()
		assert.Zero(t, budget.InUse())
	}
}

func TestBodySurvivesGrowing(t *testing.T) {
	g, random := newRig(t, 1), rand.NewChaCha8([32]byte{1})
	var got []byte
	handler := g.guard(idemhttp.Options{}, func(_ http.ResponseWriter, r *http.Request) { got, _ = io.ReadAll(r.Body) })
	for _, size := range []int{4*kib - 1, 4 * kib, 4*kib + 1, 8 * kib, 8*kib + 1, 4 * mib, 4*mib + 1, 9 * mib} {
		body := make([]byte, size)
		_, _ = random.Read(body)
		for _, declared := range []int{size, -1, size - 100} { // the last as behind a decompressor
			r := keyed(fmt.Sprint(size, ":", declared), iotest.DataErrReader(strings.NewReader(string(body))))
			r.ContentLength = int64(declared)
			handler.ServeHTTP(httptest.NewRecorder(), r)
			assert.True(t, string(body) == string(got), "%d bytes declared as %d", size, declared)
		}
	}
}

func TestLargeBodiesLeaveRoomForSmallOnes(t *testing.T) {
	overBoth(t, func(g *rig) {
		budget := idemhttp.NewBudget(mib)
		g.serve(idemhttp.Options{Budget: budget}, g.numbered)
		end := g.exhaust(budget, 32*mib)
		large := call{key: "large", body: jsonOf(65 * kib)}
		g.wantOverloaded(g.do(large))
		assert.Zero(g, g.record("large").State)
		assert.Equal(g, "loan 1", g.do(call{key: "small", body: jsonOf(32 * kib)}).body)
		end()
		assert.Equal(g, "loan 2", g.do(large).body)
	})
}

func TestNothingLocksOutATinyBody(t *testing.T) {
	g, budget := newRig(t, 1), idemhttp.NewBudget(mib)
	g.serve(idemhttp.Options{Budget: budget}, g.numbered)
	g.exhaust(budget, 8*kib)
	g.wantOverloaded(g.do(call{key: "small", body: jsonOf(4*kib + 1)}))
	tiny := call{key: "tiny", body: jsonOf(4 * kib)}
	g.wantReplay(g.do(tiny), g.do(tiny))
}

func TestFingerprintIsCountedUntilTheClaim(t *testing.T) {
	g, budget := newRig(t, 1), idemhttp.NewBudget(mib)
	g.beforeClaim = func() error { assert.EqualValues(t, 5*64*kib, budget.InUse()); return nil }
	g.serve(idemhttp.Options{Budget: budget}, func(http.ResponseWriter, *http.Request) { assert.EqualValues(t, 64*kib, budget.InUse()) })
	assert.Equal(t, http.StatusOK, g.do(call{key: "alone", body: jsonOf(64 * kib)}).status)

	g.exhaust(budget, 32*mib) // which leaves room for the body, but not for its fingerprint
	g.wantOverloaded(g.do(call{key: "crowded", body: jsonOf(64 * kib)}))
	g.wantRuns(1)
}

func TestRefusalDoesNotWaitForTheBody(t *testing.T) {
	g, budget := newRig(t, 1), idemhttp.NewBudget(mib)
	g.serve(idemhttp.Options{Budget: budget}, g.numbered)
	g.exhaust(budget, 32*mib)
	conn, err := net.Dial("tcp", strings.TrimPrefix(g.url, "http://"))
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	fmt.Fprint(conn, "POST /loans HTTP/1.1\r\nHost: test\r\nIdempotency-Key: k\r\nContent-Length: 100000\r\n\r\n")
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	require.NoError(t, err)
	defer resp.Body.Close()
	assert.Equal(t, http.StatusServiceUnavailable, resp.StatusCode)
}

func TestOneOfCompetingUploadsFinishes(t *testing.T) {
	g, budget := newRig(t, 1), idemhttp.NewBudget(256*kib)
	handler := g.guard(idemhttp.Options{Budget: budget}, g.numbered)
	random, chunk := rand.New(rand.NewPCG(1, 2)), make([]byte, 64*kib)
	for round := range 20 {
		var serving sync.WaitGroup
		var senders []*io.PipeWriter
		var turns []int
		for i := range 3 {
			body, sender := io.Pipe()
			senders = append(senders, sender)
			serving.Go(func() {
				handler.ServeHTTP(httptest.NewRecorder(), keyed(fmt.Sprint(round, ":", i), body))
				_ = body.Close()
			})
			for range mib / len(chunk) {
				turns = append(turns, i)
			}
		}
		random.Shuffle(len(turns), func(i, j int) { turns[i], turns[j] = turns[j], turns[i] })
		for _, i := range turns {
			_, _ = senders[i].Write(chunk)
		}
		for _, sender := range senders {
			_ = sender.Close()
		}
		serving.Wait()
		g.wantRuns(round + 1)
		assert.Zero(t, budget.InUse())
	}
}

func TestLargestBodyIsServedAloneEvenWhenNested(t *testing.T) {
	g := newRig(t, 1)
	opts := idemhttp.Options{Budget: idemhttp.NewBudget(1), MaxBodyBytes: mib}
	g.serve(opts, g.guard(opts, g.numbered).ServeHTTP)
	c := call{key: "k", body: jsonOf(mib)}
	first := g.do(c)
	assert.Equal(t, http.StatusCreated, first.status)
	g.wantReplay(first, g.do(c))
}

func TestPanicGivesTheBudgetBack(t *testing.T) {
	g, budget := newRig(t, 1), idemhttp.NewBudget(mib)
	handler := g.guard(idemhttp.Options{Budget: budget}, func(http.ResponseWriter, *http.Request) { panic("broken") })
	assert.Panics(t, func() { handler.ServeHTTP(httptest.NewRecorder(), keyed("k", strings.NewReader(jsonOf(mib)))) })
	assert.Zero(t, budget.InUse())
}

func TestReplaysAreCounted(t *testing.T) {
	for coding, response := range map[string]string{"identity": jsonOf(mib), "zstd": compressed(t, "zstd", "loan")} {
		g, budget := newRig(t, 1), idemhttp.NewBudget(mib)
		g.serve(idemhttp.Options{Budget: budget}, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", coding)
			fmt.Fprint(w, response)
		})
		end := g.exhaust(budget, 8*kib)
		assert.True(t, response == g.post("k").body, "the handler has acted, so its response is never refused")
		refused := g.post("k")
		g.wantOverloaded(refused)
		assert.False(t, refused.replayed, "or Transport would not retry it")
		assert.Empty(t, refused.header.Get("Content-Encoding"))
		end()
		assert.True(t, g.post("k").replayed)
		g.wantRuns(1)
	}
}

func TestInnerOverloadReleasesTheOuterKey(t *testing.T) {
	g, budget := newRig(t, 1), idemhttp.NewBudget(mib)
	inner := g.guard(idemhttp.Options{Key: fromHeader("Order"), Budget: budget, KeyOnly: true}, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, jsonOf(mib))
	})
	g.serve(idemhttp.Options{}, inner.ServeHTTP)
	order := http.Header{"Order": {"o1"}}
	g.do(call{key: "first", header: order})
	end := g.exhaust(budget, 32*mib)
	calls := []call{{key: "for its body", header: order, body: jsonOf(65 * kib)}, {key: "for its replay", header: order}}
	for _, c := range calls {
		g.wantOverloaded(g.do(c))
	}
	end()
	for _, c := range calls {
		assert.Equal(t, http.StatusOK, g.do(c).status, c.key)
		assert.Equal(t, idemkv.StateCompleted, g.record(c.key).State)
	}
}

func TestTransportRetriesAnOverload(t *testing.T) {
	overBoth(t, func(g *rig) {
		budget := idemhttp.NewBudget(mib)
		body := jsonOf(4 * mib) // the refusal comes while the client is still sending
		g.serve(idemhttp.Options{Budget: budget}, func(w http.ResponseWriter, r *http.Request) {
			got, _ := io.ReadAll(r.Body)
			assert.True(g, body == string(got))
			g.numbered(w, r)
		})
		end, tries := g.exhaust(budget, 32*mib), 0
		g.use(idemhttp.Transport{MaxRetries: 1, ShouldRetry: func(resp *http.Response, err error) bool {
			tries++
			end()
			return idemhttp.DefaultShouldRetry(resp, err)
		}})
		assert.Equal(g, "loan 1", g.do(call{body: body}).body)
		assert.Equal(g, 1, tries)
	})
}
