// Package idemfiber is idemhttp's Idempotency-Key middleware for Fiber v3.
//
// A handler finds its attempt in c.Context(), and in c itself.
package idemfiber

import (
	"context"
	"fmt"
	"io"
	"net/http"

	"github.com/gofiber/fiber/v3"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
)

// New returns middleware that runs the later handlers at most once for each scope and key,
// and gives retries the first response. It goes after authentication and authorisation.
// scope returns the authenticated caller's ID, and takes the place of opts.Scope.
//
// A handler's error is rendered here by the app's ErrorHandler, so that the response can be
// stored. It is not returned, since Fiber would render it again; see [RenderedError].
func New(store idem.Store, scope func(fiber.Ctx) string, opts idemhttp.Options) (fiber.Handler, error) {
	adapter, err := newAdapter(store, scope, opts)
	if err != nil {
		return nil, err
	}
	return func(c fiber.Ctx) error {
		if adapter.Ignores(c.Method(), func(name string) bool { return hasHeader(c.Request(), name) }) {
			return c.Next()
		}
		// Fiber also runs middleware for a request that it could not read, with the error's
		// status already set. Claiming the key for that would spoil it for the retry.
		if c.Response().StatusCode() >= http.StatusBadRequest {
			return nil
		}
		rest := chain{c: c, scope: scope, client: newClient(c.Response())}
		adapter.Serve(&rest.client, newRequest(c), &rest)
		if !rest.leftAlone {
			rest.client.send()
		}
		return rest.err
	}, nil
}

// NewLookup is [idemhttp.NewLookup] with the scope from Fiber's context.
func NewLookup(store idem.Store, scope func(fiber.Ctx) string, opts idemhttp.Options) (fiber.Handler, error) {
	adapter, err := newAdapter(store, scope, opts)
	if err != nil {
		return nil, err
	}
	return func(c fiber.Ctx) error {
		w := newClient(c.Response())
		adapter.ServeLookup(&w, newRequest(c), scope(c))
		w.send()
		return nil
	}, nil
}

func newAdapter(store idem.Store, scope func(fiber.Ctx) string, opts idemhttp.Options) (*idemhttp.Adapter, error) {
	if scope == nil {
		return nil, fmt.Errorf("idemfiber: %w: scope is required, or one client could read another's responses", idem.ErrInvalid)
	}
	return idemhttp.NewAdapter(store, opts)
}

type renderedErrorKey struct{}

// RenderedError returns the handler's error that the middleware has turned into this
// request's response, or nil. It is for outer middleware that logs errors.
func RenderedError(c fiber.Ctx) error {
	err, _ := c.Locals(renderedErrorKey{}).(error)
	return err
}

// A chain is one request and its later handlers.
type chain struct {
	c         fiber.Ctx
	scope     func(fiber.Ctx) string
	client    client
	leftAlone bool  // the response is not the middleware's to write
	err       error // for Fiber to render
}

func (ch *chain) Scope() string        { return ch.scope(ch.c) }
func (ch *chain) Body() ([]byte, bool) { return heldBody(ch.c) }

func (ch *chain) Pass(r *http.Request) {
	ch.leftAlone = true
	ch.client.addHeader()
	defer ch.leave(ch.enter(r))
	ch.err = ch.c.Next()
}

// enter gives the handlers r's context and body, and returns the context that they had.
func (ch *chain) enter(r *http.Request) (outer context.Context) {
	c := ch.c
	if c.Request().IsBodyStream() { // which idemhttp has read to its end
		body, _ := io.ReadAll(r.Body) // from memory
		c.Request().SetBodyRaw(body)
	}
	outer = c.Context()
	c.SetContext(r.Context())
	c.Locals(idem.ContextKey, r.Context())
	return outer
}

func (ch *chain) leave(outer context.Context) {
	if !ch.c.IsAbandoned() { // or a handler that has timed out may still be using c
		ch.c.SetContext(outer)
		ch.c.Locals(idem.ContextKey, outer)
	}
}

func (ch *chain) Run(w http.ResponseWriter, r *http.Request) idemhttp.Answer {
	ch.client.addHeader()
	outer := ch.enter(r)
	defer ch.leave(outer)
	answer := ch.record(outer, w, r)
	ch.leftAlone = answer == idemhttp.Unseen
	return answer
}

// record runs the handlers, and copies their response to w.
func (ch *chain) record(outer context.Context, w http.ResponseWriter, r *http.Request) idemhttp.Answer {
	c, resp := ch.c, ch.c.Response()
	err := c.Next()
	if err != nil && c.App().ErrorHandler(c, err) != nil {
		_ = c.SendStatus(http.StatusInternalServerError) // as Fiber does
	}
	// After a timeout further in, the handler is still running. After one further out it has
	// ended, and its response is worth storing, but Fiber no longer renders its error.
	if (err != nil || outer.Err() == nil) && c.RequestCtx().LastTimeoutErrorResponse() != nil {
		ch.err = err
		return idemhttp.Unseen
	}
	if err != nil {
		c.Locals(renderedErrorKey{}, err)
		idemhttp.AttemptFrom(r.Context()).NoteError(err)
	}

	silent := resp.StatusCode() == http.StatusOK && ch.client.isEmpty()
	if c.RequestCtx().Hijacked() || silent && (c.IsAbandoned() || isClosed(c.RequestCtx().Conn())) {
		return idemhttp.Unseen
	}
	ch.client.copyHeaderTo(w.Header())
	if silent {
		return idemhttp.Silent
	}
	w.WriteHeader(resp.StatusCode())
	if ch.err = ch.client.copyBodyTo(w); ch.err != nil {
		return idemhttp.Unseen
	}
	return idemhttp.Written
}
