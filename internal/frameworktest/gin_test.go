package frameworktest

import (
	"io"
	"net/http"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/assert"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgin"
	"github.com/idemkv/idemkv/idemhttp"
)

// fixedScope is a scope for any framework.
func fixedScope[C any](C) string { return merchant }

// ginService serves outer, the guard and handler, in that order.
func ginService(t *testing.T, outer, handler gin.HandlerFunc) *service {
	s, router := newService(t), gin.New()
	guard := must(idemgin.New(s.store, fixedScope, idemhttp.Options{}))
	router.POST("/v1/loans/:id", outer, guard, func(*gin.Context) { s.runs.Add(1) }, handler)
	s.url = listen(t, router)
	return s
}

func ginDeclines(c *gin.Context) { _ = c.Error(statusError(http.StatusPaymentRequired)) }

func TestGinErrorRenderedOutsideIsUnknown(t *testing.T) {
	first := ginService(t, renderGinErrors, ginDeclines).wantUnknown(http.StatusPaymentRequired)
	assert.JSONEq(t, `{"error":"Payment Required"}`, first.body)
	assert.Equal(t, "false", first.header.Get(idemhttp.HeaderStored))
}

func TestGinErrorThatNobodyRendersIs500(t *testing.T) {
	ginService(t, func(*gin.Context) {}, ginDeclines).wantUnknown(http.StatusInternalServerError)
}

func TestGinErrorRenderedOutsideTakesAStatedOutcome(t *testing.T) {
	stating := func(outcome idem.UpdateKind) *service {
		return ginService(t, renderGinErrors, func(c *gin.Context) {
			idemhttp.AttemptFrom(c.Request.Context()).SetOutcome(outcome)
			ginDeclines(c)
		})
	}
	released(http.StatusPaymentRequired)(stating(idem.Release))
	s := stating(idem.Fail)
	assert.Equal(t, http.StatusPaymentRequired, s.do(request{}).status)
	s.wantProblem(request{}, idemhttp.CodeResultUnavailable)
}

func TestGinOuterMiddlewareCannotChangeAStoredStatus(t *testing.T) {
	s := ginService(t, renderGinErrors, func(c *gin.Context) {
		_ = c.AbortWithError(http.StatusBadRequest, statusError(http.StatusBadGateway))
	})
	assert.Equal(t, http.StatusBadRequest, s.do(request{}).status)
	assert.Equal(t, http.StatusBadRequest, s.do(request{}).status)
	s.wantRuns(1)
}

func TestGinOuterMiddlewareMayBindTheBody(t *testing.T) {
	bind := func(c *gin.Context) { assert.NoError(t, c.ShouldBindBodyWithJSON(new(any))) }
	replaysAndRefuses(ginService(t, bind, func(c *gin.Context) { bind(c); c.Status(http.StatusCreated) }))

	drain := func(c *gin.Context) { assert.NoError(t, c.ShouldBindJSON(new(any))) }
	ginService(t, drain, func(*gin.Context) {}).wantProblem(request{}, idemhttp.CodeMisconfigured)
}

func TestGinAnswerPastTheGuardIsUnknown(t *testing.T) {
	keep := func(c *gin.Context) { c.Set("writer", c.Writer) }
	ginService(t, keep, func(c *gin.Context) {
		c.Writer = c.MustGet("writer").(gin.ResponseWriter)
		c.String(http.StatusPaymentRequired, "declined")
	}).wantUnknown(http.StatusPaymentRequired)
}

func TestGin408IsUnknown(t *testing.T) {
	timedOut := func(c *gin.Context) { c.AbortWithStatus(http.StatusRequestTimeout) }
	ginService(t, func(*gin.Context) {}, timedOut).wantUnknown(http.StatusRequestTimeout)
}

func TestGinRecoveryThatDoesNotAbortRunsNoHandler(t *testing.T) {
	s, router := newService(t), gin.New()
	guard := must(idemgin.New(s.store, func(c *gin.Context) string { return c.MustGet("missing").(string) }, idemhttp.Options{}))
	recovery := gin.CustomRecoveryWithWriter(io.Discard, func(c *gin.Context, _ any) { c.Status(http.StatusInternalServerError) })
	router.POST("/v1/loans/1", recovery, guard, func(*gin.Context) { s.runs.Add(1) })
	s.url = listen(t, router)
	assert.Equal(t, http.StatusInternalServerError, s.do(request{}).status)
	s.wantRuns(0)
}

func TestAdaptersNeedExactlyOneScope(t *testing.T) {
	store := openEngine(t)
	_, err := idemgin.New(store, nil, idemhttp.Options{})
	assert.ErrorIs(t, err, idem.ErrInvalid)
	_, err = idemgin.New(store, fixedScope, idemhttp.Options{Scope: fixedScope[*http.Request]})
	assert.ErrorIs(t, err, idem.ErrInvalid)
}

func TestGinVerdictCountsOnlyWhenNoted(t *testing.T) {
	releasing := func(noted bool) *service {
		return ginService(t, renderGinErrors, func(c *gin.Context) {
			err := idem.AttemptFrom(c).Release(statusError(http.StatusBadGateway))
			if _ = c.Error(err); noted {
				idemhttp.AttemptFrom(c).NoteError(err)
			}
		})
	}
	released(http.StatusBadGateway)(releasing(true))
	releasing(false).wantUnknown(http.StatusBadGateway)
}
