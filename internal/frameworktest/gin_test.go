package frameworktest

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/gin-gonic/gin"
	adapter "github.com/gwatts/gin-adapter"
	"github.com/stretchr/testify/assert"

	"github.com/idemkv/idemkv"
)

func init() { gin.SetMode(gin.TestMode) }

func (g *rig) ginHandler(c *gin.Context) {
	switch body := g.act(c.Request.Context(), c.Param("action")); c.Param("action") {
	case "pay":
		c.JSON(http.StatusCreated, body)
	case "decline":
		c.AbortWithStatus(http.StatusPaymentRequired)
	case "error":
		_ = c.AbortWithError(http.StatusInternalServerError, io.EOF)
	}
}

func (g *rig) serveGin(handlers ...gin.HandlerFunc) {
	router := gin.New()
	router.Use(gin.CustomRecoveryWithWriter(io.Discard, func(c *gin.Context, value any) {
		g.panicked.Store(fmt.Sprint(value))
		c.AbortWithStatus(http.StatusInternalServerError)
	}))
	router.Use(func(c *gin.Context) {
		c.Request = c.Request.WithContext(authenticated(c.Request.Context()))
		c.Header(echoed, c.GetHeader(echoed))
	})
	router.POST(route, handlers...)
	g.listen(router)
}

func TestGinAsDocumented(t *testing.T) {
	g := newRig(t)
	guarded := gin.New()
	guarded.POST(route, g.ginHandler)
	g.serveGin(gin.WrapH(g.idempotent(guarded)))
	g.wantGuarded()
}

func TestGinWrapperAroundNextIsRefused(t *testing.T) {
	g := newRig(t)
	g.serveGin(func(c *gin.Context) {
		g.idempotent(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			c.Request = r
			c.Next()
		})).ServeHTTP(c.Writer, c.Request)
	}, g.ginHandler)
	g.wantRefused("gin.WrapH")
}

// Behind this adapter, AbortWithStatus(402) sends a 200.
func TestGinAdapterIsRefused(t *testing.T) {
	g := newRig(t)
	g.serveGin(adapter.Wrap(g.idempotent), g.ginHandler)
	g.wantRefused("gin.WrapH")
}

func TestGinWrapperThatIsBuiltOnceRunsOnce(t *testing.T) {
	type ginKey struct{}
	g := newRig(t)
	guarded := g.idempotent(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		r.Context().Value(ginKey{}).(*gin.Context).Next()
	}))
	g.serveGin(func(c *gin.Context) {
		guarded.ServeHTTP(c.Writer, c.Request.WithContext(context.WithValue(c.Request.Context(), ginKey{}, c)))
	}, g.ginHandler)
	g.post("pay")
	assert.Contains(t, g.panicked.Load(), "gin.WrapH")
	assert.Equal(t, http.StatusInternalServerError, g.post("pay").status)
	assert.EqualValues(t, 1, g.runs.Load())
	rec, _ := g.store.Get(t.Context(), merchant, "pay")
	assert.Equal(t, idemkv.StateIndeterminate, rec.State)
}

func TestGinMiddlewareAroundNothingFails(t *testing.T) {
	g := newRig(t)
	g.serveGin(gin.WrapH(g.idempotent(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))), g.ginHandler)
	assert.Equal(t, http.StatusInternalServerError, g.post("pay").status)
	assert.Contains(t, g.panicked.Load(), "gin.WrapH")
	assert.Zero(t, g.runs.Load())
}

func TestGinWrapFCanApplyTheMiddleware(t *testing.T) {
	g := newRig(t)
	guarded := gin.New()
	guarded.POST(route, g.ginHandler)
	g.serveGin(gin.WrapF(func(w http.ResponseWriter, r *http.Request) { g.idempotent(guarded).ServeHTTP(w, r) }))
	g.wantGuarded()
}
