package frameworktest

import (
	"io"
	"net/http"
	"testing"

	"github.com/labstack/echo/v4"
	"github.com/labstack/echo/v4/middleware"
	"github.com/stretchr/testify/assert"
)

func (g *rig) echo4Handler(c echo.Context) error {
	switch body := g.act(c.Request().Context(), c.Param("action")); c.Param("action") {
	case "pay":
		return c.JSON(http.StatusCreated, body)
	case "decline":
		return echo.NewHTTPError(http.StatusPaymentRequired, body)
	case "error":
		return io.EOF
	}
	return nil
}

func (g *rig) serveEcho4(handler echo.HandlerFunc, inner ...echo.MiddlewareFunc) {
	router := echo.New()
	router.Use(middleware.RecoverWithConfig(middleware.RecoverConfig{DisablePrintStack: true}))
	router.Use(func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			c.SetRequest(c.Request().WithContext(authenticated(c.Request().Context())))
			c.Response().Header().Set(echoed, c.Request().Header.Get(echoed))
			return next(c)
		}
	})
	router.POST(route, handler, inner...)
	g.listen(router)
}

func TestEcho4SecondRouter(t *testing.T) {
	g := newRig(t)
	guarded := echo.New()
	guarded.POST(route, g.echo4Handler)
	g.serveEcho4(echo.WrapHandler(g.idempotent(guarded)))
	g.wantGuarded()
}

func TestEcho4WrapMiddlewareStoresOnlyWhatItSees(t *testing.T) {
	g := newRig(t)
	g.serveEcho4(g.echo4Handler, echo.WrapMiddleware(g.idempotent))
	g.wantReplayed("pay", http.StatusCreated)
	for _, action := range []string{"decline", "error", "nothing"} {
		assert.Contains(t, g.wantUnknown(action), "idemecho.New")
	}
	g.wantUnknown("panic")
}
