package idemhttp

import (
	"errors"
	"net/http"
	"runtime"
	"strings"
)

// Frameworks have bridges that put net/http middleware into their own chain of
// handlers. Each breaks something that this middleware relies on:
//
//   - Gin goes on to the next handler when middleware returns, even after a replay.
//     Its handlers also write to Gin's own writer, past the recorder.
//   - Echo writes the response for a handler's error after middleware has returned.
//   - Fiber runs the whole handler after middleware has returned.
//
// Nothing in a request tells a bridge from a route that is mounted safely. But a
// bridge applies the middleware itself, mostly anew for each request, so it is on the
// call stack then. internal/frameworktest checks this against the real frameworks.

// A bridge is how a framework's chain of handlers reaches the middleware.
type bridge uint8

const (
	noBridge    bridge = iota
	ginBridge          // a gin.HandlerFunc that applies the middleware
	echoBridge         // echo.WrapMiddleware, or one like it
	fiberBridge        // adaptor.HTTPMiddleware
	fiberChain         // a fiber.Handler that applies the middleware
)

// callingBridge returns the bridge that is applying the middleware, if any.
func callingBridge() bridge {
	var callers [16]uintptr // enough to see past helpers that compose middleware
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		// The file names the framework, because an inlined function is named after its caller.
		in := func(module, function string) bool {
			return strings.Contains(frame.File, module) && strings.Contains(frame.Function, function)
		}
		switch {
		case in("/gin-gonic/gin", ".Wrap"), in("/labstack/echo", ".WrapHandler"):
			return noBridge // a whole net/http handler, with no chain behind it
		case in("/gin-gonic/gin", ".Next"), in("/gwatts/gin-adapter", ".Wrap"):
			return ginBridge
		case in("/labstack/echo", ""):
			return echoBridge
		case in("/gofiber/fiber", ".HTTPMiddleware"):
			return fiberBridge
		case in("/gofiber/fiber", ".next"), in("/gofiber/fiber", ".Next"):
			return fiberChain
		}
	}
	return noBridge
}

// checkMount refuses a request whose handler must not run at all.
func (g *guard) checkMount() *Problem {
	switch {
	case g.bypassed.Load():
		return ginBridge.refusal()
	case g.bridge == ginBridge, g.bridge == fiberBridge:
		return g.bridge.refusal()
	}
	return nil
}

// ginWriter is the part of gin.ResponseWriter that tells it from other writers.
type ginWriter interface {
	Written() bool
	WriteHeaderNow()
}

// bridgeThatHidAnswer returns the bridge to blame if rec may lack the handler's
// answer. In a framework's chain, silence does not mean 200.
func (x *exchange) bridgeThatHidAnswer(rec *recorder) bridge {
	gin, isGin := x.w.(ginWriter)
	switch {
	case rec.streaming, rec.hijacked:
		return noBridge
	case isGin && gin.Written():
		x.bypassed.Store(true)
		return ginBridge
	case rec.response.Status != 0:
		return noBridge
	case isGin:
		return ginBridge
	}
	return x.bridge
}

// refusal returns the problem that says how to mount the middleware. For Gin it
// panics instead, since nothing else keeps Gin from running the handler unguarded.
func (b bridge) refusal() *Problem {
	const cause = "idemhttp cannot see the handler's response from this place in the framework's chain; "
	const secondRouter = "put the route in a second router, and mount that with "
	var detail string
	switch b {
	case ginBridge:
		panic(cause + secondRouter + "gin.WrapH(idempotent(router)); a net/http handler there must write a status")
	case echoBridge:
		detail = cause + secondRouter + "echo.WrapHandler(idempotent(router))"
	default:
		detail = cause + "use guardFiber from idemkv's docs/http.md, which is built on adaptor.HTTPHandler"
	}
	// The client is told too, because the Logger is silent by default.
	return newProblem(CodeMisconfigured, detail).because(errors.New(detail))
}

// answerPanic answers for a handler that panicked behind Echo's bridge. Echo's Recover
// writes its 500 to the recorder, which would leave the client with an empty 200.
func (x *exchange) answerPanic() {
	if x.bridge == echoBridge {
		http.Error(x.w, http.StatusText(http.StatusInternalServerError), http.StatusInternalServerError)
	}
}
