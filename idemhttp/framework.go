package idemhttp

import (
	"context"
	"errors"
	"net/http"
	"reflect"
	"runtime"
	"strings"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// Frameworks have bridges that put net/http middleware into their own chain of
// handlers. Each breaks something that this middleware relies on:
//
//   - Gin goes on to the next handler when middleware returns, even after a replay.
//     Its handlers also write to Gin's own writer, past the recorder.
//   - Echo writes the response for a handler's error after middleware has returned.
//   - Fiber runs the whole handler after middleware has returned.
//
// Nothing in a request tells a bridge from a route that is mounted safely, but the
// call stack does. A bridge is on it when the middleware is applied to a handler, or
// when it serves a request. internal/frameworktest checks this against the real frameworks.
// The frameworks' adapters need none of this, since they go through Adapter.

// A bridge is how a framework's chain of handlers reaches the middleware.
type bridge uint8

const (
	noBridge    bridge = iota
	ginBridge          // a gin.HandlerFunc that applies the middleware
	echoBridge         // echo.WrapMiddleware, or one like it
	fiberBridge        // adaptor.HTTPMiddleware
	fiberChain         // a fiber.Handler that applies the middleware
)

// callingBridge returns the bridge that is calling the middleware, if any.
func callingBridge() bridge {
	var callers [32]uintptr // enough to see past helpers that compose middleware
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		// The file names the framework, because an inlined function is named after its caller.
		in := func(module, function string) bool {
			return strings.Contains(frame.File, module) && strings.Contains(frame.Function, function)
		}
		switch {
		case in("/gin-gonic/gin", ".Wrap"), in("/labstack/echo", ".WrapHandler"), in("net/http", "ServeMux"):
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

// ginWriter is the part of gin.ResponseWriter that tells it from other writers.
type ginWriter interface {
	Status() int
	Written() bool
	WriteHeaderNow()
}

// ginWriterIn returns Gin's writer if w is one or wraps one, and otherwise nil. An adapter
// that aborts Gin's chain by itself avoids the checks below by passing a writer of its own.
func ginWriterIn(w http.ResponseWriter) ginWriter {
	for {
		switch writer := w.(type) {
		case ginWriter:
			return writer
		case interface{ Unwrap() http.ResponseWriter }:
			w = writer.Unwrap()
		default:
			return nil
		}
	}
}

// checkMount refuses a request whose handler must not run at all.
func (x *exchange) checkMount() *Problem {
	switch {
	case x.gin != nil && reflect.TypeOf(x.next).String() == "*gin.Engine": // a whole router, which never calls the outer c.Next
		return nil
	case x.bridge == ginBridge, x.bridge == fiberBridge:
		return x.bridge.refusal()
	case x.gin != nil && callingBridge() == ginBridge:
		return ginBridge.refusal()
	}
	return nil
}

// bridgeThatHidAnswer returns the bridge to blame if rec may lack the handler's
// answer. In a framework's chain, silence does not mean 200.
func (x *exchange) bridgeThatHidAnswer(rec *recorder) bridge {
	status := rec.response.Status
	switch {
	case rec.streaming, rec.hijacked:
		return noBridge
	case status == 0 && x.gin == nil:
		return x.bridge
	case status == 0:
		return ginBridge
	case x.gin != nil && status == http.StatusOK && len(rec.response.Body) == 0 && x.gin.Written() && frontend.IsFinal(DefaultOutcome(x.gin.Status())):
		// The handler answered on the outer c.Writer, and its own router filled in the
		// 200. A timeout writes there too, but its status is never a final one.
		return ginBridge
	}
	return noBridge
}

// unansweredInGin is the checkpoint of a record whose handler gave no answer behind Gin.
// It tells every replica to stop the retries; see stopGinIfUnsafe.
const unansweredInGin = "idemhttp: the handler gave no answer behind Gin"

// noteGinRun remembers whether the handler answered.
func (x *exchange) noteGinRun(ctx context.Context, a *Attempt, answered bool) {
	if answered {
		x.everAnswered.Store(true)
		return
	}
	x.everSilent.Store(true)
	if !a.mayHaveActed() { // or else this is the real handler, whose own checkpoint must stay
		_ = a.core.Checkpoint(ctx, []byte(unansweredInGin)) // failing that, only this replica knows
	}
}

// stopGinIfUnsafe is called before a replay or a refusal, with what is known of the key's
// record. A handler that has never answered may be a stand-in, as in
// Use(gin.WrapH(idempotent(noop))), and Gin would go on to run the real one.
func (x *exchange) stopGinIfUnsafe(rec idem.Record) {
	if x.gin == nil || x.everAnswered.Load() {
		return
	}
	if rec.State != idem.StateFree && rec.Checkpoint == nil { // a conflict hides it
		rec, _ = x.store.Get(x.r.Context(), rec.Scope, rec.Key)
	}
	resp, _, _ := storedResponse(&rec)
	answered := resp.Status > http.StatusOK || len(resp.Body) > 0 // which no stand-in does
	if string(rec.Checkpoint) == unansweredInGin || x.everSilent.Load() && !answered {
		x.everSilent.Store(true)
		panic(ginAdvice)
	}
}

const (
	mountAdvice = "idemhttp cannot see the handler's response from this place in the framework's chain; "
	ginAdvice   = mountAdvice + "use idemgin.New, from github.com/idemkv/idemkv/idemgin"
	echoAdvice  = mountAdvice + "use idemecho.New, from github.com/idemkv/idemkv/idemecho, or for Echo v4 from idemecho/echo4"
	fiberAdvice = mountAdvice + "use idemfiber.New, from github.com/idemkv/idemkv/idemfiber"
)

// refusal returns the problem that says how to mount the middleware. For Gin it
// panics instead, since nothing else keeps Gin from running the handler unguarded.
func (b bridge) refusal() *Problem {
	detail := fiberAdvice
	switch b {
	case ginBridge:
		panic(ginAdvice)
	case echoBridge:
		detail = echoAdvice
	}
	// The client is told too, because the Logger is silent by default.
	return newProblem(CodeMisconfigured, detail).because(errors.New(detail))
}
