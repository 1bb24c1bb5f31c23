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
		return c.Next()
	})
	router.Post(route, first, rest...)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(g, err)
	go func() { _ = router.Listener(listener, fiber.ListenConfig{DisableStartupMessage: true}) }()
	g.Cleanup(func() { assert.NoError(g, router.Shutdown()) })
	g.url = "http://" + listener.Addr().String()
}

func TestFiberAsDocumented(t *testing.T) {
	g := newRig(t)
	guarded := fiber.New()
	guarded.Post(route, g.fiberHandler)
	g.serveFiber(adaptor.HTTPHandler(g.idempotent(adaptor.FiberApp(guarded))))
	g.wantGuarded()
}

func TestFiberHTTPMiddlewareIsRefused(t *testing.T) {
	g := newRig(t)
	g.serveFiber(adaptor.HTTPMiddleware(g.idempotent), g.fiberHandler)
	g.wantRefused("adaptor.HTTPHandler")
}

func TestFiberWrapperAroundNextFails(t *testing.T) {
	g := newRig(t)
	g.serveFiber(func(c fiber.Ctx) error {
		next := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { _ = c.Next() })
		return adaptor.HTTPHandler(g.idempotent(next))(c)
	}, g.fiberHandler)
	assert.Contains(t, g.wantUnknown("decline"), "adaptor.HTTPHandler")
}
