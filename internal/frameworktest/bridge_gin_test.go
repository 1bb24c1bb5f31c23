package frameworktest

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idemhttp"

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

// guardedGin is a second router, for the net/http middleware to wrap.
func guardedGin() *gin.Engine {
	guarded := gin.New()
	guarded.Use(func(c *gin.Context) {
		c.Next()
		if len(c.Errors) > 0 && !c.Writer.Written() && c.Writer.Status() == http.StatusOK {
			c.AbortWithStatus(http.StatusInternalServerError)
		}
	})
	return guarded
}

func TestGinSecondRouter(t *testing.T) {
	g := newRig(t)
	guarded := guardedGin()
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
	g.wantRefused("idemgin.New")
}

// Behind this adapter, AbortWithStatus(402) sends a 200.
func TestGinAdapterIsRefused(t *testing.T) {
	g := newRig(t)
	g.serveGin(adapter.Wrap(g.idempotent), g.ginHandler)
	g.wantRefused("idemgin.New")
}

func TestGinWrapperThatIsBuiltOnceIsRefused(t *testing.T) {
	type ginKey struct{}
	for _, wrap := range []func(http.ResponseWriter) http.ResponseWriter{
		func(w http.ResponseWriter) http.ResponseWriter { return w },
		func(w http.ResponseWriter) http.ResponseWriter { return wrappedWriter{w} },
	} {
		g := newRig(t)
		for range 2 { // the second is a restart, or another replica
			guarded := g.idempotent(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				r.Context().Value(ginKey{}).(*gin.Context).Next()
			}))
			g.serveGin(func(c *gin.Context) {
				guarded.ServeHTTP(wrap(c.Writer), c.Request.WithContext(context.WithValue(c.Request.Context(), ginKey{}, c)))
			}, g.ginHandler)
			g.wantRefused("idemgin.New")
		}
	}
}

// wrappedWriter is what net/http middleware, such as a logger, makes of Gin's writer.
type wrappedWriter struct{ http.ResponseWriter }

func (w wrappedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func TestGinMiddlewareAroundNothingNeverRunsTheHandler(t *testing.T) {
	g := newRig(t)
	wantStopped := func() {
		t.Helper()
		g.panicked.Store("")
		assert.Equal(t, http.StatusInternalServerError, g.post("pay").status)
		assert.Contains(t, g.panicked.Load(), "idemgin.New")
		assert.Zero(t, g.runs.Load())
	}
	for range 2 { // the second is a restart, or another replica
		g.serveGin(gin.WrapH(g.idempotent(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))), g.ginHandler)
		wantStopped()
		wantStopped()
	}
	require.NoError(t, g.store.Close())
	wantStopped()
}

func TestGinSilenceSpoilsOnlyItsOwnKey(t *testing.T) {
	g := newRig(t)
	g.serveGin(gin.WrapH(g.idempotent(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		action := path.Base(r.URL.Path)
		g.act(r.Context(), action)
		if status, err := strconv.Atoi(action); err == nil {
			w.WriteHeader(status)
		}
	}))))
	g.post("nothing")
	g.post("nothing")
	assert.EqualValues(t, 1, g.runs.Load())
	g.wantReplayed("201", http.StatusCreated)
	g.wantUnknown("500")
}

func TestGinOuterTimeoutKeepsTheResponse(t *testing.T) {
	for action, status := range map[string]int{"pay": http.StatusCreated, "nothing": http.StatusOK} {
		g := newRig(t)
		var timeOut func()
		var once sync.Once
		guarded := guardedGin()
		guarded.POST(route, func(*gin.Context) { once.Do(timeOut) }, g.ginHandler)
		g.serveGin(func(c *gin.Context) {
			timeOut = func() { c.Status(http.StatusGatewayTimeout); c.Writer.WriteHeaderNow() }
		}, gin.WrapH(g.idempotent(guarded)))

		assert.Equal(t, http.StatusGatewayTimeout, g.post(action).status)
		retry := g.post(action)
		assert.Equal(t, status, retry.status)
		assert.True(t, retry.replayed)
		g.wantReplayed("decline", http.StatusPaymentRequired)
		assert.Nil(t, g.panicked.Load())
	}
}

func TestGinAnswerOnTheOuterWriterIsUnknown(t *testing.T) {
	g := newRig(t)
	var outer *gin.Context
	guarded := guardedGin()
	guarded.POST(route, func(*gin.Context) { outer.AbortWithStatus(http.StatusPaymentRequired) })
	g.serveGin(func(c *gin.Context) { outer = c }, gin.WrapH(g.idempotent(guarded)))
	g.post("pay")
	rec, _ := g.store.Get(t.Context(), merchant, "pay")
	assert.Equal(t, idemkv.StateIndeterminate, rec.State)
}

func TestGinErrorThatNobodyAnswersIsUnknown(t *testing.T) {
	g := newRig(t)
	guarded := guardedGin()
	guarded.POST(route, g.ginHandler, func(c *gin.Context) { _ = c.Error(io.EOF) })
	g.serveGin(gin.WrapH(g.idempotent(guarded)))
	g.wantUnknown("nothing")
	g.wantReplayed("pay", http.StatusCreated)
}

func TestGinHandlerCanCallAGuardedRouter(t *testing.T) {
	g := newRig(t)
	router := guardedGin()
	router.POST(route, g.ginHandler)
	guarded := g.idempotent(router)
	g.serveGin(func(c *gin.Context) { guarded.ServeHTTP(c.Writer, c.Request) })
	g.wantGuarded()
}

func TestGinWrapFCanApplyTheMiddleware(t *testing.T) {
	g := newRig(t)
	guarded := gin.New()
	guarded.POST(route, g.ginHandler)
	g.serveGin(gin.WrapF(func(w http.ResponseWriter, r *http.Request) { g.idempotent(guarded).ServeHTTP(w, r) }))
	g.wantGuarded()
}

func TestGinStandInStopsAConflictAfterARestart(t *testing.T) {
	g := newRig(t)
	start := func() {
		g.serveGin(gin.WrapH(g.idempotent(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))), g.ginHandler)
	}
	start()
	g.post("pay")
	start()
	changed, err := http.NewRequestWithContext(t.Context(), http.MethodPost, g.url+"/loans/pay", strings.NewReader(`{"a":1}`))
	require.NoError(t, err)
	changed.Header.Set(idemhttp.HeaderKey, "pay")
	resp, err := http.DefaultClient.Do(changed)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	assert.Zero(t, g.runs.Load())
}

func TestGinReplaysAnswersAfterARestartBesideASilentKey(t *testing.T) {
	g := newRig(t)
	for range 2 {
		g.serveGin(gin.WrapH(g.idempotent(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasSuffix(r.URL.Path, "/pay") {
				w.WriteHeader(http.StatusCreated)
			}
		}))))
		g.post("nothing")
		assert.Equal(t, http.StatusCreated, g.post("pay").status)
	}
}
