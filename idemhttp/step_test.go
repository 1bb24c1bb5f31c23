package idemhttp_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
)

// takeSteps charges and posts. The Ledger header says how the post ends.
func takeSteps(charges *atomic.Int64) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		a := idemkv.AttemptFrom(r.Context())
		_, err := idemkv.Step(r.Context(), a, "charge", func(context.Context) (int64, error) { return charges.Add(1), nil })
		if err == nil {
			_, err = idemkv.Step(r.Context(), a, "post", func(context.Context) (bool, error) {
				switch r.Header.Get("Ledger") {
				case "busy":
					return false, a.Release(nil)
				case "closed":
					return false, a.Fail(nil)
				case "silent":
					return false, io.ErrUnexpectedEOF
				}
				return true, nil
			})
		}
		switch {
		case err == nil:
			w.WriteHeader(http.StatusCreated)
		case r.Header.Get("Ledger") == "busy":
			w.WriteHeader(http.StatusTooManyRequests)
		case errors.Is(err, idemkv.ErrFailed):
			w.WriteHeader(http.StatusUnprocessableEntity)
		default:
			w.WriteHeader(http.StatusPaymentRequired)
		}
	}
}

func TestStepsInAHandler(t *testing.T) {
	g := newRig(t, 1)
	var charges atomic.Int64
	g.serve(idemhttp.Options{Resume: true}, takeSteps(&charges))
	ledger := func(key, mood string) answer { return g.do(call{key: key, header: http.Header{"Ledger": {mood}}}) }

	assert.Equal(t, http.StatusTooManyRequests, ledger("resumed", "busy").status)
	g.reopen()
	first := g.post("resumed")
	assert.Equal(t, http.StatusCreated, first.status)
	g.wantReplay(first, g.post("resumed"))
	assert.EqualValues(t, 1, charges.Load())

	g.wantUnknown(ledger("unknown", "silent")) // and not the handler's 402, after which the client would pay again
	g.wantUnknown(g.post("unknown"))
	assert.EqualValues(t, 2, charges.Load())
	g.wantRuns(3)

	ledger("refused", "busy")
	g.wantReplay(ledger("refused", "closed"), g.post("refused"))

	assert.Equal(t, http.StatusCreated, g.post("").status, "a request without a key takes its steps too")
}

func TestResumeRerunsNoHandlerWithoutSteps(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{Resume: true}, answerWithKey)
	g.post("504")
	g.wantUnknown(g.post("504"))
	g.wantRuns(1)
}

func TestSafeToRerunWaitsForAnUnknownStep(t *testing.T) {
	g := newRig(t, 1)
	g.serve(idemhttp.Options{SafeToRerun: true}, takeSteps(new(atomic.Int64)))
	g.wantUnknown(g.do(call{key: "k", header: http.Header{"Ledger": {"silent"}}}))
	g.wantUnknown(g.post("k"))
	assert.Equal(t, 1, g.record("k").Attempt)
}
