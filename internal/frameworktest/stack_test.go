package frameworktest

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/gofiber/fiber/v3"
	fiberrecover "github.com/gofiber/fiber/v3/middleware/recover"
	echov4 "github.com/labstack/echo/v4"
	middlewarev4 "github.com/labstack/echo/v4/middleware"
	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemecho"
	"github.com/idemkv/idemkv/idemecho/echo4"
	"github.com/idemkv/idemkv/idemfiber"
	"github.com/idemkv/idemkv/idemgin"
	"github.com/idemkv/idemkv/idemhttp"
)

// A stack builds the same service in one framework. From the outside in, it has the
// framework's recovery, authentication that also sets a header, the service's guards,
// and the handler at /v1/loans/{id}. It has a lookup at /requests.
type stack struct {
	name  string
	serve func(*service) (url string)
}

var stacks = []stack{
	{"net-http", serveNetHTTP},
	{"gin", serveGin},
	{"echo5", serveEcho5},
	{"echo4", serveEcho4},
	{"fiber", fiberWith(fiber.Config{})},
	{"fiber-streaming", fiberWith(fiber.Config{StreamRequestBody: true, DisableHeaderNormalizing: true})},
}

// A mount says where the guards go.
type mount int

const (
	onRouter mount = iota
	onGroup
	onRoute
)

// at returns the guards if the service has them at place.
func at[T any](s *service, place mount, guards []T) []T {
	if s.mount != place {
		return nil
	}
	return guards
}

// guardsOf builds middleware for each of the service's options.
func guardsOf[T any](s *service, build func(idemhttp.Options) (T, error)) (guards []T) {
	for _, opts := range s.guards {
		guards = append(guards, must(build(opts)))
	}
	return guards
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A call is what a handler can do, each in its framework's usual way.
type call struct {
	ctx       context.Context
	own       context.Context // the framework's own context, if that is one; otherwise ctx
	body      func() []byte
	setHeader func(name, value string)
	addHeader func(name, value string)
	status    func(status int) error
	send      func(status int, body string) error
	fail      func(status int) error // an error for the framework to render
	stream    func(io.Reader) error
	file      func(path string) error
	hijack    func() error
}

const hijackedAnswer = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nraw"

// callOn returns a call that uses net/http, for a stack to change where it has its own way.
func callOn(w http.ResponseWriter, r *http.Request) call {
	return call{
		ctx:       r.Context(),
		own:       r.Context(),
		body:      func() []byte { return must(io.ReadAll(r.Body)) },
		setHeader: w.Header().Set,
		addHeader: w.Header().Add,
		status:    func(status int) error { w.WriteHeader(status); return nil },
		send: func(status int, body string) error {
			w.WriteHeader(status)
			_, err := io.WriteString(w, body)
			return err
		},
		fail: func(status int) error { http.Error(w, "refused", status); return nil },
		stream: func(body io.Reader) error {
			_ = http.NewResponseController(w).Flush()
			if _, err := io.Copy(w, body); err != nil {
				panic(http.ErrAbortHandler)
			}
			return nil
		},
		file: func(path string) error { http.ServeFile(w, r, path); return nil },
		hijack: func() error {
			conn, _, err := http.NewResponseController(w).Hijack()
			if err != nil {
				return err
			}
			_, err = io.WriteString(conn, hijackedAnswer)
			return errors.Join(err, conn.Close())
		},
	}
}

func listen(t testing.TB, handler http.Handler) string {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}

func listenFiber(t testing.TB, app *fiber.App) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = app.Listener(listener, fiber.ListenConfig{DisableStartupMessage: true}) }()
	t.Cleanup(func() { assert.NoError(t, app.Shutdown()) })
	return "http://" + listener.Addr().String()
}

func serveNetHTTP(s *service) string {
	scope := func(r *http.Request) string { return r.Header.Get(headerMerchant) }
	guards := guardsOf(s, func(opts idemhttp.Options) (func(http.Handler) http.Handler, error) {
		opts.Scope = scope
		return idemhttp.New(s.store, opts)
	})
	wrap := func(place mount, h http.Handler) http.Handler {
		for i := len(at(s, place, guards)) - 1; i >= 0; i-- {
			h = guards[i](h)
		}
		return h
	}
	group, mux := http.NewServeMux(), http.NewServeMux()
	group.Handle("/v1/loans/{id}", wrap(onRoute, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := s.run(callOn(w, r)); idem.HasVerdict(err) {
			idemhttp.AttemptFrom(r.Context()).NoteError(err)
			http.Error(w, "failed", http.StatusInternalServerError)
		}
	})))
	mux.Handle("/v1/", wrap(onGroup, group))
	mux.Handle("GET /requests", must(idemhttp.NewLookup(s.store, idemhttp.Options{Scope: scope})))
	router := wrap(onRouter, mux)
	return listen(s, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() {
			if recover() != nil {
				w.WriteHeader(http.StatusInternalServerError)
			}
		}()
		w.Header().Set(echoed, r.Header.Get(echoed))
		router.ServeHTTP(w, r)
	}))
}

func ginScope(c *gin.Context) string { return c.GetString("merchant") }

// A statusError is an error that renderGinErrors answers with that status.
type statusError int

func (e statusError) Error() string { return http.StatusText(int(e)) }

func renderGinErrors(c *gin.Context) {
	c.Next()
	if last := c.Errors.Last(); last != nil {
		idemhttp.AttemptFrom(c).NoteError(last.Err)
		status, _ := errors.AsType[statusError](last.Err)
		c.JSON(cmp.Or(int(status), http.StatusInternalServerError), gin.H{"error": last.Error()})
	}
}

func serveGin(s *service) string {
	guards := guardsOf(s, func(opts idemhttp.Options) (gin.HandlerFunc, error) { return idemgin.New(s.store, ginScope, opts) })
	router := gin.New()
	router.Use(gin.RecoveryWithWriter(io.Discard), func(c *gin.Context) {
		c.Set("merchant", c.GetHeader(headerMerchant))
		c.Header(echoed, c.GetHeader(echoed))
	})
	router.Use(at(s, onRouter, guards)...)
	router.GET("/requests", must(idemgin.NewLookup(s.store, ginScope, idemhttp.Options{})))
	router.Group("/v1", at(s, onGroup, guards)...).Any("/loans/:id", append(at(s, onRoute, guards), renderGinErrors, func(c *gin.Context) {
		h := callOn(c.Writer, c.Request)
		h.own = c
		h.status = func(status int) error { c.Status(status); return nil }
		h.send = func(status int, body string) error { c.String(status, "%s", body); return nil }
		h.fail = func(status int) error { return statusError(status) }
		h.file = func(path string) error { c.File(path); return nil }
		if err := s.run(h); err != nil {
			_ = c.Error(err)
		}
	})...)
	return listen(s, router)
}

func echo5Scope(c *echo.Context) string { return c.Get("merchant").(string) }

func serveEcho5(s *service) string {
	guards := guardsOf(s, func(opts idemhttp.Options) (echo.MiddlewareFunc, error) {
		return idemecho.New(s.store, echo5Scope, opts)
	})
	router := echo.New()
	router.Logger = slog.New(slog.DiscardHandler)
	router.Use(middleware.Recover(), func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			c.Set("merchant", c.Request().Header.Get(headerMerchant))
			c.Response().Header().Set(echoed, c.Request().Header.Get(echoed))
			return next(c)
		}
	})
	router.Use(at(s, onRouter, guards)...)
	router.GET("/requests", must(idemecho.NewLookup(s.store, echo5Scope, idemhttp.Options{})))
	router.Group("/v1", at(s, onGroup, guards)...).Any("/loans/:id", func(c *echo.Context) error {
		h := callOn(c.Response(), c.Request())
		h.status, h.send = c.NoContent, c.String
		h.fail = func(status int) error { return echo.NewHTTPError(status, "refused") }
		return s.run(h)
	}, at(s, onRoute, guards)...)
	return listen(s, router)
}

func echo4Scope(c echov4.Context) string { return c.Get("merchant").(string) }

func serveEcho4(s *service) string {
	guards := guardsOf(s, func(opts idemhttp.Options) (echov4.MiddlewareFunc, error) {
		return echo4.New(s.store, echo4Scope, opts)
	})
	router := echov4.New()
	router.Logger.SetOutput(io.Discard)
	router.Use(middlewarev4.Recover(), func(next echov4.HandlerFunc) echov4.HandlerFunc {
		return func(c echov4.Context) error {
			c.Set("merchant", c.Request().Header.Get(headerMerchant))
			c.Response().Header().Set(echoed, c.Request().Header.Get(echoed))
			return next(c)
		}
	})
	router.Use(at(s, onRouter, guards)...)
	router.GET("/requests", must(echo4.NewLookup(s.store, echo4Scope, idemhttp.Options{})))
	router.Group("/v1", at(s, onGroup, guards)...).Any("/loans/:id", func(c echov4.Context) error {
		h := callOn(c.Response(), c.Request())
		h.status, h.send, h.file = c.NoContent, c.String, c.File
		h.fail = func(status int) error { return echov4.NewHTTPError(status, "refused") }
		return s.run(h)
	}, at(s, onRoute, guards)...)
	return listen(s, router)
}

// fiberScope returns a string in fasthttp's own memory, as services do.
func fiberScope(c fiber.Ctx) string { return fiber.Locals[string](c, "merchant") }

func fiberWith(config fiber.Config) func(*service) string {
	return func(s *service) string {
		guards := guardsOf(s, func(opts idemhttp.Options) (any, error) { return idemfiber.New(s.store, fiberScope, opts) })
		app := fiber.New(config)
		app.Use(fiberrecover.New(), func(c fiber.Ctx) error {
			c.Locals("merchant", c.Get(headerMerchant))
			c.Set(echoed, c.Get(echoed))
			return c.Next()
		})
		for _, guard := range at(s, onRouter, guards) {
			app.Use(guard)
		}
		app.Get("/requests", must(idemfiber.NewLookup(s.store, fiberScope, idemhttp.Options{})))
		handlers := append(at(s, onRoute, guards), func(c fiber.Ctx) error { return s.run(fiberCall(c)) })
		app.Group("/v1", at(s, onGroup, guards)...).All("/loans/:id", handlers[0], handlers[1:]...)
		return listenFiber(s, app)
	}
}

func fiberCall(c fiber.Ctx) call {
	return call{
		ctx:       c.Context(),
		own:       c,
		body:      c.Body,
		setHeader: c.Set,
		addHeader: c.Response().Header.Add,
		status:    func(status int) error { c.Status(status); return nil },
		send:      func(status int, body string) error { return c.Status(status).SendString(body) },
		fail:      func(status int) error { return fiber.NewError(status, "refused") },
		stream:    func(body io.Reader) error { return c.SendStream(body) },
		file:      func(path string) error { return c.SendFile(path) },
		hijack: func() error {
			c.RequestCtx().HijackSetNoResponse(true)
			c.RequestCtx().Hijack(func(conn net.Conn) { _, _ = io.WriteString(conn, hijackedAnswer) })
			return nil
		},
	}
}
