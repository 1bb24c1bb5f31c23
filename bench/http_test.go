package bench

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/workload"
)

const (
	httpConnections = 256
	httpTurns       = 6
)

var httpSizes = []struct {
	name            string
	bytes, requests int
}{{"100B", 100, 300_000}, {"10KiB", 10 << 10, 60_000}, {"1MiB", 1 << 20, httpTurns * httpConnections}}

type httpItem struct {
	ID, Customer, Currency, Status, Trace string
	Amount, Created                       int64
}

type httpOrder struct {
	Serial, Note string
	Items        []httpItem
}

// An httpBody is an order in JSON, whose members are not in sorted order, without
// the start that makes it unique.
type httpBody []byte

const httpBodyStart = `{"serial":"%012d",`

func newHTTPBody(size int) httpBody {
	size -= len(fmt.Sprintf(httpBodyStart, 0))
	const frame = `"note":"%s","items":[%s]}`
	room := size - len(fmt.Sprintf(frame, "", ""))
	items := results[:bytes.LastIndexByte(results[:room], '}')+1]
	return fmt.Appendf(nil, frame, bytes.Repeat([]byte("n"), room-len(items)), items)
}

// httpHandlers answer with a result of the usual size and have no effect, so they
// are cheaper than any handler worth protecting. The second does not even
// look at the body, which the middleware must.
var httpHandlers = []struct {
	name string
	read func(io.Reader) error
}{
	{"decodes", func(body io.Reader) error { return json.NewDecoder(body).Decode(new(httpOrder)) }},
	{"discards", func(body io.Reader) error { _, err := io.Copy(io.Discard, body); return err }},
}

func httpHandler(read func(io.Reader) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if err := read(r.Body); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusCreated)
		_, _ = w.Write(results.Result(0, workload.ResultSize))
	}
}

// An httpTarget is a server on loopback, and a client in the same process.
type httpTarget struct {
	url       string
	transport http.RoundTripper
	body      httpBody
}

func newHTTPTarget(b *testing.B, handler http.Handler, body httpBody) httpTarget {
	server := httptest.NewServer(handler)
	transport := &http.Transport{MaxConnsPerHost: httpConnections, MaxIdleConnsPerHost: httpConnections}
	b.Cleanup(func() { transport.CloseIdleConnections(); server.Close() })
	return httpTarget{server.URL + "/v1/orders", transport, body}
}

// post sends order number i, and checks whether it was replayed.
func (t httpTarget) post(ctx context.Context, i int, key string, wantReplay bool) error {
	start := fmt.Appendf(nil, httpBodyStart, i)
	var body io.Reader
	if len(t.body) < 64<<10 { // net/http sends a body that it knows to be in memory with the header
		body = bytes.NewReader(append(start, t.body...))
	} else {
		body = io.MultiReader(bytes.NewReader(start), bytes.NewReader(t.body))
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, t.url, body)
	if err != nil {
		return err
	}
	req.ContentLength = int64(len(start) + len(t.body))
	req.Header.Set("Content-Type", "application/json")
	if key != "" {
		req.Header.Set(idemhttp.HeaderKey, key)
	}
	resp, err := t.transport.RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	n, err := io.Copy(io.Discard, resp.Body)
	if resp.StatusCode != http.StatusCreated || n != workload.ResultSize || idemhttp.Replayed(resp) != wantReplay {
		return fmt.Errorf("request %d: %s with %d bytes, replayed=%t", i, resp.Status, n, idemhttp.Replayed(resp))
	}
	return err
}

func (t httpTarget) keyed(ctx context.Context, i int) error {
	return t.post(ctx, i, workload.Request(i).Key, false)
}

// againstBare reports op's figures, and its rate as a share of bare's.
func againstBare(b *testing.B, n int, bare, op workload.Op) {
	totals := inTurns(b, httpConnections, 0, n, max(httpTurns, n/15_000), bare, op)
	totals[1].Report(b)
	b.ReportMetric(totals[0].Rate(), "bare-req/s")
	b.ReportMetric(totals[1].Rate()/totals[0].Rate(), "x-bare")
}

// BenchmarkHTTP compares a handler behind the middleware, with default options and
// both syncs, with the same handler alone. Every key has a body of its own.
func BenchmarkHTTP(b *testing.B) {
	for _, handler := range httpHandlers {
		for _, size := range httpSizes {
			b.Run(handler.name+"/"+size.name, func(b *testing.B) {
				eng := openEngine(b, idemkv.Options{}).Engine
				idempotent, err := idemhttp.New(eng, idemhttp.Options{
					Scope: func(*http.Request) string { return "merchant-42" },
				})
				require.NoError(b, err)
				body, n := newHTTPBody(size.bytes), workload.Scale(size.requests)
				bare := newHTTPTarget(b, httpHandler(handler.read), body)
				guarded := newHTTPTarget(b, idempotent(httpHandler(handler.read)), body)

				// This opens the connections, and stores the keys that are replayed.
				const firstStored = 1 << 30
				stored := max(n/10, min(n, httpConnections))
				for _, target := range []httpTarget{bare, guarded} {
					_, err = workload.Run(httpConnections, firstStored, stored, target.keyed)
					require.NoError(b, err)
				}
				b.Run("first-time", func(b *testing.B) {
					againstBare(b, n, bare.keyed, guarded.keyed)
					stats, err := eng.Stats(b.Context())
					require.NoError(b, err)
					b.ReportMetric(float64(stats.Writes)/float64(stats.SyncLatency.Count()), "writes/sync")
				})
				b.Run("replay", func(b *testing.B) {
					againstBare(b, n, bare.keyed, func(ctx context.Context, i int) error {
						i = firstStored + int(workload.Mix(uint64(i))%uint64(stored))
						return guarded.post(ctx, i, workload.Request(i).Key, true)
					})
				})
			})
		}
	}
}

// BenchmarkHTTPFloor compares a handler that only reads its body and takes one SHA-256
// with the one that discards it. Any safe comparison of bodies costs that much.
func BenchmarkHTTPFloor(b *testing.B) {
	buffers := sync.Pool{New: func() any { return new(bytes.Buffer) }}
	hash := func(body io.Reader) error {
		buf := buffers.Get().(*bytes.Buffer)
		defer buffers.Put(buf)
		buf.Reset()
		_, err := buf.ReadFrom(body)
		sum := sha256.Sum256(buf.Bytes())
		buf.Write(sum[:]) // so that the hash is used
		return err
	}
	for _, size := range httpSizes {
		b.Run(size.name, func(b *testing.B) {
			body, n := newHTTPBody(size.bytes), workload.Scale(size.requests)
			bare, hashing := newHTTPTarget(b, httpHandler(httpHandlers[1].read), body), newHTTPTarget(b, httpHandler(hash), body)
			for _, target := range []httpTarget{bare, hashing} {
				run(b, httpConnections, 0, max(n/10, min(n, httpConnections)), target.keyed)
			}
			againstBare(b, n, bare.keyed, hashing.keyed)
		})
	}
}

// BenchmarkHTTPTransport compares Transport, which mints each key and is ready to
// retry, with the http.Transport under it, which sends no key.
func BenchmarkHTTPTransport(b *testing.B) {
	for _, kib := range []int{1, 10} {
		b.Run(strconv.Itoa(kib)+"KiB", func(b *testing.B) {
			bare := newHTTPTarget(b, httpHandler(httpHandlers[1].read), newHTTPBody(kib<<10))
			retrying := bare
			retrying.transport = &idemhttp.Transport{Base: bare.transport, MaxRetries: 3}
			unkeyed := func(t httpTarget) workload.Op {
				return func(ctx context.Context, i int) error { return t.post(ctx, i, "", false) }
			}
			_, err := workload.Run(httpConnections, 0, workload.Scale(10_000), unkeyed(bare))
			require.NoError(b, err)
			againstBare(b, workload.Scale(90_000), unkeyed(bare), unkeyed(retrying))
		})
	}
}
