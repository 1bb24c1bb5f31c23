// Package idemgin is idemhttp's Idempotency-Key middleware for Gin.
//
// A handler finds its attempt in c.Request.Context(), and in c itself.
package idemgin

import (
	"cmp"
	"fmt"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
)

// New returns middleware that runs the later handlers at most once for each scope and key,
// and gives retries the first response. It goes after authentication and authorisation.
// scope returns the authenticated caller's ID, and takes the place of opts.Scope.
//
// Middleware that renders c.Errors goes after this one, so that its response is stored.
// An error that is still unanswered when the later handlers end leaves the outcome unknown.
func New(store idem.Store, scope func(*gin.Context) string, opts idemhttp.Options) (gin.HandlerFunc, error) {
	adapter, err := newAdapter(store, scope, opts)
	if err != nil {
		return nil, err
	}
	return func(c *gin.Context) {
		rest := chain{c: c, scope: scope}
		// Gin runs the later handlers when this one ends, even after a recovered panic.
		defer func() {
			if !rest.finished {
				c.Abort()
			}
		}()
		adapter.Serve(c.Writer, c.Request, &rest)
		if !rest.leftOpen { // Gin holds back a status without a body, and outer middleware could change it
			c.Writer.WriteHeaderNow()
		}
	}, nil
}

// NewLookup is [idemhttp.NewLookup] with the scope from Gin's context.
func NewLookup(store idem.Store, scope func(*gin.Context) string, opts idemhttp.Options) (gin.HandlerFunc, error) {
	adapter, err := newAdapter(store, scope, opts)
	if err != nil {
		return nil, err
	}
	return func(c *gin.Context) { adapter.ServeLookup(c.Writer, c.Request, scope(c)) }, nil
}

func newAdapter(store idem.Store, scope func(*gin.Context) string, opts idemhttp.Options) (*idemhttp.Adapter, error) {
	if scope == nil {
		return nil, fmt.Errorf("idemgin: %w: scope is required, or one client could read another's responses", idem.ErrInvalid)
	}
	return idemhttp.NewAdapter(store, opts)
}

// A chain is one request and its later handlers.
type chain struct {
	c        *gin.Context
	scope    func(*gin.Context) string
	finished bool // the later handlers have run and returned
	leftOpen bool // outer middleware may still write the response
}

func (ch *chain) Scope() string { return ch.scope(ch.c) }

// Body returns what ShouldBindBodyWith has kept, if outer middleware called it.
func (ch *chain) Body() ([]byte, bool) {
	kept, _ := ch.c.Get(gin.BodyBytesKey)
	body, held := kept.([]byte)
	return body, held
}

func (ch *chain) Pass(r *http.Request) {
	ch.leftOpen = true
	ch.next(r)
}

func (ch *chain) next(r *http.Request) {
	c := ch.c
	if original := c.Request; r != original {
		c.Request = r
		defer func() { c.Request = original }()
		defer c.Set(idem.ContextKey, c.Value(idem.ContextKey))
		c.Set(idem.ContextKey, r.Context())
	}
	c.Next()
	ch.finished = true
}

func (ch *chain) Run(w http.ResponseWriter, r *http.Request) idemhttp.Answer {
	c := ch.c
	outer, earlierErrors := c.Writer, len(c.Errors)
	inner := &writer{ResponseWriter: w, outer: outer, size: notWritten}
	c.Writer = inner
	defer func() {
		c.Writer = outer
		if !ch.finished && !outer.Written() { // for some panics, Gin's Recovery sets no status
			outer.WriteHeader(http.StatusInternalServerError)
		}
	}()
	ch.next(r)

	switch {
	case inner.Written():
		return idemhttp.Written
	case outer.Written(): // through a writer that outer middleware has kept
		return idemhttp.Unseen
	case len(c.Errors) > earlierErrors:
		// If nobody renders the error, Gin sends this status. Its own choice would be 200.
		outer.WriteHeader(cmp.Or(inner.status, http.StatusInternalServerError))
		ch.leftOpen = true
		return idemhttp.Deferred
	case inner.status == 0 && inner.Status() == http.StatusOK:
		return idemhttp.Silent
	}
	inner.WriteHeaderNow()
	return idemhttp.Written
}
