package frameworktest

import (
	"io"
	"net"
	"net/http"
	"testing"

	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/adaptor"
	"github.com/gofiber/fiber/v3/middleware/recover"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/valyala/fasthttp"
)

func (g *rig) fiberHandler(c fiber.Ctx) error {
	switch body := g.act(c.Context(), c.Params("action")); c.Params("action") {
	case "pay":
		return c.Status(http.StatusCreated).JSON(body)
	case "decline":
		return fiber.NewError(http.StatusPaymentRequired, body)
	case "error":
		return io.EOF
	}
	return nil
}

func (g *rig) serveFiber(first fiber.Handler, rest ...any) {
	router := fiber.New()
	router.Use(recover.New())
	router.Use(func(c fiber.Ctx) error {
		c.Locals(merchantKey{}, merchant)
		c.Set(echoed, c.Get(echoed))
		return c.Next()
	})
	router.Post(route, first, rest...)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(g, err)
	go func() { _ = router.Listener(listener, fiber.ListenConfig{DisableStartupMessage: true}) }()
	g.Cleanup(func() { assert.NoError(g, router.Shutdown()) })
	g.url = "http://" + listener.Addr().String()
}

// guardFiber is the mount that the manual showed before idemfiber. Services have copies of it.
func guardFiber(idempotent func(http.Handler) http.Handler) fiber.Handler {
	return func(c fiber.Ctx) error {
		rest := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			resp, ctx, outer := c.Response(), c.Context(), new(fasthttp.Response)
			resp.CopyTo(outer) // set aside, so that outer middleware's headers are not stored
			defer func() { outer.CopyTo(resp); c.SetContext(ctx) }()
			resp.Reset()
			c.SetContext(r.Context())
			if err := c.Next(); err != nil && c.App().ErrorHandler(c, err) != nil {
				c.Status(http.StatusInternalServerError)
			}
			for name, value := range resp.Header.All() {
				w.Header().Add(string(name), string(value))
			}
			w.WriteHeader(resp.StatusCode())
			_, _ = w.Write(resp.Body())
		})
		return adaptor.HTTPHandler(idempotent(rest))(c)
	}
}

func TestFiberThroughHTTPHandler(t *testing.T) {
	g := newRig(t)
	g.serveFiber(guardFiber(g.idempotent), g.fiberHandler)
	g.wantGuarded()
}

func TestFiberHTTPMiddlewareIsRefused(t *testing.T) {
	g := newRig(t)
	g.serveFiber(adaptor.HTTPMiddleware(g.idempotent), g.fiberHandler)
	g.wantRefused("idemfiber.New")
}

func TestFiberWrapperAroundNextFails(t *testing.T) {
	g := newRig(t)
	g.serveFiber(func(c fiber.Ctx) error {
		next := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { _ = c.Next() })
		return adaptor.HTTPHandler(g.idempotent(next))(c)
	}, g.fiberHandler)
	assert.Contains(t, g.wantUnknown("decline"), "idemfiber.New")
}
