package frameworktest

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/compress"
	"github.com/gofiber/fiber/v3/middleware/timeout"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idemfiber"
	"github.com/idemkv/idemkv/idemhttp"
)

// serveFiberApp serves outer, the guard and handler, in that order.
func (s *service) serveFiberApp(config fiber.Config, outer, handler fiber.Handler) {
	app := fiber.New(config)
	app.Use(outer, must(idemfiber.New(s.store, fixedScope, s.guards[0])))
	app.Post("/v1/loans/1", func(c fiber.Ctx) error { s.runs.Add(1); return handler(c) })
	s.url = listenFiber(s, app)
}

func fiberNext(c fiber.Ctx) error { return c.Next() }

func TestFiberErrorIsRenderedOnceAndCanBeLogged(t *testing.T) {
	s, logged := newService(t), make(chan error, 2)
	var renders atomic.Int64
	s.serveFiberApp(fiber.Config{ErrorHandler: func(c fiber.Ctx, _ error) error {
		renders.Add(1)
		return c.SendStatus(http.StatusPaymentRequired)
	}}, func(c fiber.Ctx) error {
		defer func() { logged <- idemfiber.RenderedError(c) }()
		return c.Next()
	}, func(fiber.Ctx) error { return io.EOF })
	s.wantOnce(request{}, http.StatusPaymentRequired)
	assert.EqualValues(t, 1, renders.Load())
	assert.ErrorIs(t, <-logged, io.EOF)
	assert.NoError(t, <-logged)
}

func TestFiberInnerTimeoutIsUnknown(t *testing.T) {
	s, proceed := newService(t), make(chan struct{})
	defer close(proceed)
	slow := timeout.New(func(fiber.Ctx) error { <-proceed; return nil }, timeout.Config{Timeout: time.Millisecond})
	s.serveFiberApp(fiber.Config{}, fiberNext, func(c fiber.Ctx) error {
		c.Status(http.StatusCreated) // which the client never gets
		return slow(c)
	})
	s.wantUnknown(http.StatusServiceUnavailable)
}

func TestFiberOuterTimeout(t *testing.T) {
	retryAfterTimeout := func(result error) response {
		s, proceed := newService(t), make(chan struct{})
		s.guards[0].Wait = time.Minute
		s.serveFiberApp(fiber.Config{}, timeout.New(fiberNext, timeout.Config{Timeout: 50 * time.Millisecond}), func(c fiber.Ctx) error {
			for <-proceed; !c.IsAbandoned(); {
				time.Sleep(time.Millisecond)
			}
			_ = c.Status(http.StatusCreated).SendString("loan")
			return result
		})
		s.timeOutWhileRunning()
		close(proceed)
		s.serveFiberApp(fiber.Config{}, fiberNext, fiberNext)
		defer s.wantRuns(1)
		return s.do(request{})
	}
	assert.Equal(t, "loan", retryAfterTimeout(nil).body)
	assert.Contains(t, retryAfterTimeout(io.EOF).body, idemhttp.CodeOutcomeUnknown, "Fiber no longer renders the error")
}

func TestFiberDropIsUnknown(t *testing.T) {
	s := newService(t)
	s.serveFiberApp(fiber.Config{}, fiberNext, func(c fiber.Ctx) error { return c.Drop() })
	_, err := s.try(request{})
	require.Error(t, err)
	s.wantProblem(request{}, idemhttp.CodeOutcomeUnknown)
}

func TestFiberRequestThatItCannotReadClaimsNothing(t *testing.T) {
	s := newService(t)
	s.serveFiberApp(fiber.Config{}, fiberNext, func(c fiber.Ctx) error { return c.SendStatus(http.StatusCreated) })
	for _, rest := range []string{"Transfer-Encoding: chunked\r\n\r\nnot a chunk\r\n", "Content-Length: 999999999\r\n\r\n"} {
		conn, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
		require.NoError(t, err)
		_, err = io.WriteString(conn, "POST /v1/loans/1 HTTP/1.1\r\nHost: a\r\nIdempotency-Key: k\r\n"+rest)
		require.NoError(t, err)
		resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
		require.NoError(t, err)
		assert.GreaterOrEqual(t, resp.StatusCode, http.StatusBadRequest)
		assert.NoError(t, resp.Body.Close())
		assert.NoError(t, conn.Close())
	}
	s.wantOnce(request{}, http.StatusCreated)
}

func TestFiberStreamWriterBehindCompression(t *testing.T) {
	for limit, check := range map[int]func(*service){0: onceWithBody(long), 50_000: tooLongToStore} {
		s := newService(t)
		s.guards[0].MaxResponseBytes = limit
		s.serveFiberApp(fiber.Config{}, compress.New(), func(c fiber.Ctx) error {
			return c.SendStreamWriter(func(w *bufio.Writer) { _, _ = w.WriteString(long) })
		})
		check(s)
	}
}

func TestFiberStreamOfTheWrongLengthIsUnknown(t *testing.T) {
	s := newService(t)
	s.serveFiberApp(fiber.Config{}, fiberNext, func(c fiber.Ctx) error { return c.SendStream(strings.NewReader("half"), 8) })
	s.wantUnknown(http.StatusInternalServerError)
}
