package frameworktest

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/idempotency"
	echov4 "github.com/labstack/echo/v4"
	"github.com/labstack/echo/v5"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemecho"
	"github.com/idemkv/idemkv/idemecho/echo4"
	"github.com/idemkv/idemkv/idemfiber"
	"github.com/idemkv/idemkv/idemgin"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/workload"
)

const (
	connections = 256
	turns       = 8
	jsonType    = "application/json"

	// Each server has the same handler at these paths.
	barePath    = "/bare"
	guardedPath = "/guarded"
	ownPath     = "/own" // behind Fiber's own middleware, which keeps responses in memory
)

type order struct {
	Serial, Note string
	Items        []struct {
		ID, Customer, Currency, Status, Trace string
		Amount, Created                       int64
	}
}

// The handlers decode an order and answer with a result of the usual size. They have no
// effect, so they are cheaper than any handler worth protecting.
var benchStacks = []struct {
	name  string
	paths []string
	serve func(b *testing.B, store idem.Store, result []byte) (url string)
}{
	{"net-http", []string{barePath, guardedPath}, func(b *testing.B, store idem.Store, result []byte) string {
		handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if json.NewDecoder(r.Body).Decode(new(order)) == nil {
				w.Header().Set("Content-Type", jsonType)
				w.WriteHeader(http.StatusCreated)
				_, _ = w.Write(result)
			}
		})
		mux := http.NewServeMux()
		mux.Handle(barePath, handler)
		mux.Handle(guardedPath, must(idemhttp.New(store, idemhttp.Options{Scope: fixedScope[*http.Request]}))(handler))
		return listen(b, mux)
	}},
	{"gin", []string{barePath, guardedPath}, func(b *testing.B, store idem.Store, result []byte) string {
		handler := func(c *gin.Context) {
			if c.BindJSON(new(order)) == nil {
				c.Data(http.StatusCreated, jsonType, result)
			}
		}
		router := gin.New()
		router.POST(barePath, handler)
		router.POST(guardedPath, must(idemgin.New(store, fixedScope, idemhttp.Options{})), handler)
		return listen(b, router)
	}},
	{"echo5", []string{barePath, guardedPath}, func(b *testing.B, store idem.Store, result []byte) string {
		handler := func(c *echo.Context) error {
			if err := c.Bind(new(order)); err != nil {
				return err
			}
			return c.Blob(http.StatusCreated, jsonType, result)
		}
		router := echo.New()
		router.POST(barePath, handler)
		router.POST(guardedPath, handler, must(idemecho.New(store, fixedScope, idemhttp.Options{})))
		return listen(b, router)
	}},
	{"echo4", []string{barePath, guardedPath}, func(b *testing.B, store idem.Store, result []byte) string {
		handler := func(c echov4.Context) error {
			if err := c.Bind(new(order)); err != nil {
				return err
			}
			return c.Blob(http.StatusCreated, jsonType, result)
		}
		router := echov4.New()
		router.POST(barePath, handler)
		router.POST(guardedPath, handler, must(echo4.New(store, fixedScope, idemhttp.Options{})))
		return listen(b, router)
	}},
	{"fiber", []string{barePath, guardedPath, ownPath}, func(b *testing.B, store idem.Store, result []byte) string {
		handler := func(c fiber.Ctx) error {
			if err := c.Bind().JSON(new(order)); err != nil {
				return err
			}
			c.Set("Content-Type", jsonType)
			return c.Status(http.StatusCreated).Send(result)
		}
		app := fiber.New()
		app.Post(barePath, handler)
		app.Post(guardedPath, must(idemfiber.New(store, fixedScope, idemhttp.Options{})), handler)
		app.Post(ownPath, idempotency.New(idempotency.Config{
			KeyHeader: idemhttp.HeaderKey, KeyHeaderValidate: func(string) error { return nil },
		}), handler)
		return listenFiber(b, app)
	}},
}

// orderStart makes each request's body its own.
const orderStart = `{"serial":"%012d",`

// orderRest returns what follows orderStart in an order of size bytes.
func orderRest(supply workload.Bytes, size int) []byte {
	const frame = `"note":"%s","items":[%s]}`
	room := size - len(fmt.Sprintf(orderStart+frame, 0, "", ""))
	items := supply[:bytes.LastIndexByte(supply[:room], '}')+1]
	return fmt.Appendf(nil, frame, bytes.Repeat([]byte("n"), room-len(items)), items)
}

// postOrders returns the op that sends order number first+i under a key of its own.
func postOrders(transport http.RoundTripper, url string, rest []byte, first int) workload.Op {
	return func(ctx context.Context, i int) error {
		start := fmt.Appendf(nil, orderStart, first+i)
		body := io.MultiReader(bytes.NewReader(start), bytes.NewReader(rest))
		if len(rest) < 4<<10 { // net/http sends a body that it knows to be in memory with the header
			body = bytes.NewReader(append(start, rest...))
		}
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, body)
		if err != nil {
			return err
		}
		req.ContentLength = int64(len(start) + len(rest))
		req.Header.Set("Content-Type", jsonType)
		req.Header.Set(idemhttp.HeaderKey, workload.Request(first+i).Key)
		resp, err := transport.RoundTrip(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		n, err := io.Copy(io.Discard, resp.Body)
		if resp.StatusCode != http.StatusCreated || n != workload.ResultSize || idemhttp.Replayed(resp) {
			return fmt.Errorf("request %d: %s with %d bytes, replayed=%t", first+i, resp.Status, n, idemhttp.Replayed(resp))
		}
		return err
	}
}

// BenchmarkAdapters compares first-time requests behind each adapter, with default options
// and both syncs, with the same handler alone. The client is in the same process.
func BenchmarkAdapters(b *testing.B) {
	supply := workload.JSON()
	for _, stack := range benchStacks {
		for _, size := range []struct {
			name            string
			bytes, requests int
		}{{"100B", 100, 120_000}, {"64KiB", 64 << 10, 8_000}} {
			b.Run(stack.name+"/"+size.name, func(b *testing.B) {
				url := stack.serve(b, openEngine(b), supply.Result(0, workload.ResultSize))
				transport := &http.Transport{MaxConnsPerHost: connections, MaxIdleConnsPerHost: connections}
				b.Cleanup(transport.CloseIdleConnections)
				rest, first := orderRest(supply, size.bytes), 0
				measure := func(n, turns int) []workload.Sample {
					var ops []workload.Op
					for _, path := range stack.paths {
						ops = append(ops, postOrders(transport, url+path, rest, first))
					}
					samples, err := workload.Alternate(connections, n, turns, ops...)
					require.NoError(b, err)
					first += n * len(ops)
					return samples
				}

				n := workload.Scale(size.requests)
				measure(n/10, 1) // opens the connections
				totals := make([]workload.Sample, len(stack.paths))
				for b.Loop() {
					for i, sample := range measure(n, turns) {
						totals[i].Add(sample)
					}
				}
				bare, guarded := totals[0], totals[1]
				guarded.Report(b)
				b.ReportMetric(bare.Rate(), "bare-req/s")
				b.ReportMetric(guarded.Rate()/bare.Rate(), "x-bare")
				for _, own := range totals[2:] {
					b.ReportMetric(own.Rate(), "own-req/s")
					b.ReportMetric(own.Rate()/bare.Rate(), "own-x-bare")
				}
			})
		}
	}
}
