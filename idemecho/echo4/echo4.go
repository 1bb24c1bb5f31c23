// Package echo4 is idemhttp's Idempotency-Key middleware for Echo v4. For Echo v5, use
// the module idemecho.
//
// A handler finds its attempt in c.Request().Context().
package echo4

import (
	"fmt"
	"net/http"

	"github.com/labstack/echo/v4"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/frontend"
)

// New returns middleware that runs the handler at most once for each scope and key, and
// gives retries the first response. It goes after authentication and authorisation.
// scope returns the authenticated caller's ID, and takes the place of opts.Scope.
//
// A handler's error is rendered here by Echo's HTTPErrorHandler, so that the response can be
// stored. Outer middleware still gets the error, but can no longer change the response.
func New(store idem.Store, scope func(echo.Context) string, opts idemhttp.Options) (echo.MiddlewareFunc, error) {
	adapter, err := newAdapter(store, scope, opts)
	if err != nil {
		return nil, err
	}
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			rest := chain{c: c, scope: scope, next: next}
			adapter.Serve(c.Response(), c.Request(), &rest)
			if rest.rendered {
				c.Response().Writer = frontend.Answered{ResponseWriter: c.Response().Writer}
			}
			return rest.err
		}
	}, nil
}

// NewLookup is [idemhttp.NewLookup] with the scope from Echo's context.
func NewLookup(store idem.Store, scope func(echo.Context) string, opts idemhttp.Options) (echo.HandlerFunc, error) {
	adapter, err := newAdapter(store, scope, opts)
	if err != nil {
		return nil, err
	}
	return func(c echo.Context) error {
		adapter.ServeLookup(c.Response(), c.Request(), scope(c))
		return nil
	}, nil
}

func newAdapter(store idem.Store, scope func(echo.Context) string, opts idemhttp.Options) (*idemhttp.Adapter, error) {
	if scope == nil {
		return nil, fmt.Errorf("echo4: %w: scope is required, or one client could read another's responses", idem.ErrInvalid)
	}
	return idemhttp.NewAdapter(store, opts)
}

// A chain is one request and its handler.
type chain struct {
	c        echo.Context
	scope    func(echo.Context) string
	next     echo.HandlerFunc
	err      error // the handler's
	rendered bool  // err has had its response
}

func (ch *chain) Scope() string        { return ch.scope(ch.c) }
func (ch *chain) Body() ([]byte, bool) { return nil, false }

func (ch *chain) Pass(r *http.Request) {
	if original := ch.c.Request(); r != original {
		ch.c.SetRequest(r)
		defer ch.c.SetRequest(original)
	}
	ch.err = ch.next(ch.c)
}

func (ch *chain) Run(w http.ResponseWriter, r *http.Request) idemhttp.Answer {
	c := ch.c
	defer c.SetRequest(c.Request())
	defer c.SetResponse(c.Response())
	inner := echo.NewResponse(w, c.Echo())
	inner.Status = http.StatusOK // as in Echo's own
	c.SetRequest(r)
	c.SetResponse(inner)

	if ch.err = ch.next(c); ch.err != nil && !inner.Committed {
		idemhttp.AttemptFrom(r.Context()).NoteError(ch.err)
		c.Error(ch.err)
	}
	switch {
	case inner.Committed:
		ch.rendered = ch.err != nil
		return idemhttp.Written
	case ch.err != nil:
		return idemhttp.Deferred
	case c.Response() != inner: // after a timeout, middleware.Timeout gives c to another request
		return idemhttp.Unseen
	}
	return idemhttp.Silent
}
