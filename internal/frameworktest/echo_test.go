package frameworktest

import (
	"io"
	"net/http"
	"testing"
	"time"

	echov4 "github.com/labstack/echo/v4"
	middlewarev4 "github.com/labstack/echo/v4/middleware"
	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/assert"

	"github.com/idemkv/idemkv/idemecho"
	"github.com/idemkv/idemkv/idemecho/echo4"
	"github.com/idemkv/idemkv/idemhttp"
)

// The error handlers here do not check Committed, as many services' do not.

func TestEcho5ErrorIsRenderedOnceAndLogged(t *testing.T) {
	s, router, logged := newService(t), echo.New(), make(chan error, 2)
	router.HTTPErrorHandler = func(c *echo.Context, err error) { _ = c.String(http.StatusPaymentRequired, err.Error()) }
	router.Use(middleware.RequestLoggerWithConfig(middleware.RequestLoggerConfig{
		HandleError:   true,
		LogValuesFunc: func(_ *echo.Context, v middleware.RequestLoggerValues) error { logged <- v.Error; return nil },
	}), must(idemecho.New(s.store, fixedScope, idemhttp.Options{})))
	router.POST("/v1/loans/1", func(*echo.Context) error { s.runs.Add(1); return io.EOF })
	s.url = listen(t, router)
	assert.Equal(t, "EOF", s.wantOnce(request{}, http.StatusPaymentRequired).body)
	assert.ErrorIs(t, <-logged, io.EOF)
}

func TestEcho4ErrorIsRenderedOnceAndLogged(t *testing.T) {
	s, router, logged := newService(t), echov4.New(), make(chan error, 2)
	router.HTTPErrorHandler = func(err error, c echov4.Context) { _ = c.String(http.StatusPaymentRequired, err.Error()) }
	router.Use(middlewarev4.RequestLoggerWithConfig(middlewarev4.RequestLoggerConfig{
		HandleError: true, LogError: true,
		LogValuesFunc: func(_ echov4.Context, v middlewarev4.RequestLoggerValues) error { logged <- v.Error; return nil },
	}), must(echo4.New(s.store, fixedScope, idemhttp.Options{})))
	router.POST("/v1/loans/1", func(echov4.Context) error { s.runs.Add(1); return io.EOF })
	s.url = listen(t, router)
	assert.Equal(t, "EOF", s.wantOnce(request{}, http.StatusPaymentRequired).body)
	assert.ErrorIs(t, <-logged, io.EOF)
}

func TestEchoErrorWithoutAResponseIsUnknown(t *testing.T) {
	s, router := newService(t), echo.New()
	router.HTTPErrorHandler = func(*echo.Context, error) {}
	router.POST("/v1/loans/1", func(*echo.Context) error { s.runs.Add(1); return io.EOF }, must(idemecho.New(s.store, fixedScope, idemhttp.Options{})))
	s.url = listen(t, router)
	s.wantUnknown(http.StatusOK)
}

func TestEchoOuterTimeoutKeepsTheResponse(t *testing.T) {
	s, router, proceed := newService(t), echo.New(), make(chan struct{})
	guard := must(idemecho.New(s.store, fixedScope, idemhttp.Options{Wait: time.Minute}))
	router.POST("/v1/loans/1", func(c *echo.Context) error {
		s.runs.Add(1)
		<-proceed
		if err := c.Request().Context().Err(); err != nil {
			return err
		}
		return c.String(http.StatusCreated, "loan")
	}, guard)
	s.url = listen(t, http.TimeoutHandler(router, 50*time.Millisecond, ""))
	s.timeOutWhileRunning()
	close(proceed)
	s.url = listen(t, router)
	assert.Equal(t, "loan", s.do(request{}).body)
	s.wantRuns(1)
}

func TestEchoOuterGzipCompressesEachRetry(t *testing.T) {
	s, router := newService(t), echov4.New()
	router.Use(middlewarev4.Gzip(), must(echo4.New(s.store, fixedScope, idemhttp.Options{})))
	router.POST("/v1/loans/1", func(echov4.Context) error { s.runs.Add(1); return echov4.ErrPaymentRequired })
	s.url = listen(t, router)
	assert.JSONEq(t, `{"message":"Payment Required"}`, s.wantOnce(request{}, http.StatusPaymentRequired).body)
}
