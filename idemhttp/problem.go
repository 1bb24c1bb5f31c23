package idemhttp

import (
	"encoding/json"
	"errors"
	"net/http"

	"github.com/idemkv/idemkv/idem"
)

// A Code names a Problem. Codes are stable; titles and details are not.
type Code string

// The codes, each with its status.
const (
	CodeKeyMissing        Code = "idempotency_key_missing"        // 400
	CodeKeyInvalid        Code = "idempotency_key_invalid"        // 400
	CodeReferenceInvalid  Code = "idempotency_reference_invalid"  // 400
	CodeBodyUnreadable    Code = "idempotency_body_unreadable"    // 400
	CodeLookupInvalid     Code = "idempotency_lookup_invalid"     // 400
	CodeScopeMissing      Code = "idempotency_scope_missing"      // 403
	CodeNotFound          Code = "idempotency_not_found"          // 404
	CodeMethodNotAllowed  Code = "idempotency_method_not_allowed" // 405
	CodeInFlight          Code = "idempotency_in_flight"          // 409
	CodeOutcomeUnknown    Code = "idempotency_outcome_unknown"    // 409
	CodeResultUnavailable Code = "idempotency_result_unavailable" // 410
	CodeBodyTooLarge      Code = "idempotency_body_too_large"     // 413
	CodeKeyReused         Code = "idempotency_key_reused"         // 422
	CodeMisconfigured     Code = "idempotency_misconfigured"      // 500
	CodeStoreUnavailable  Code = "idempotency_store_unavailable"  // 503
	CodeOverloaded        Code = "idempotency_overloaded"         // 503
)

var problemKinds = map[Code]struct {
	status    int
	retryable bool
	title     string
}{
	CodeKeyMissing:        {http.StatusBadRequest, false, "An idempotency key is required"},
	CodeKeyInvalid:        {http.StatusBadRequest, false, "The idempotency key is malformed"},
	CodeReferenceInvalid:  {http.StatusBadRequest, false, "The reference is malformed"},
	CodeBodyUnreadable:    {http.StatusBadRequest, true, "The request body did not arrive whole"},
	CodeLookupInvalid:     {http.StatusBadRequest, false, "The lookup is malformed"},
	CodeScopeMissing:      {http.StatusForbidden, false, "The caller is not identified"},
	CodeNotFound:          {http.StatusNotFound, false, "No such request is on record"},
	CodeMethodNotAllowed:  {http.StatusMethodNotAllowed, false, "The method is not allowed"},
	CodeInFlight:          {http.StatusConflict, true, "The first request with this key is still running"},
	CodeOutcomeUnknown:    {http.StatusConflict, false, "The outcome of the first request is unknown"},
	CodeResultUnavailable: {http.StatusGone, false, "The operation has finished, but its response is not kept"},
	CodeBodyTooLarge:      {http.StatusRequestEntityTooLarge, false, "The request body is too large"},
	CodeKeyReused:         {http.StatusUnprocessableEntity, false, "The idempotency key was used for a different request"},
	CodeMisconfigured:     {http.StatusInternalServerError, false, "The server cannot protect this request"},
	CodeStoreUnavailable:  {http.StatusServiceUnavailable, true, "The idempotency store is unavailable"},
	CodeOverloaded:        {http.StatusServiceUnavailable, true, "The server has no memory for this request now"},
}

// A Problem is an answer of the middleware's own, as RFC 9457 problem details.
type Problem struct {
	// Type is empty unless Options.ProblemTypeBase is set.
	Type   string `json:"type,omitempty"`
	Title  string `json:"title"`
	Status int    `json:"status"`
	Detail string `json:"detail"`
	Code   Code   `json:"code"`
	// Retryable says whether sending the same request with the same key can help.
	Retryable bool   `json:"retryable"`
	RequestID string `json:"request_id"`

	// State, OriginalRequestID and Reference describe the first request. They come
	// with CodeInFlight, CodeOutcomeUnknown and CodeResultUnavailable. The first two
	// also come with CodeKeyReused.
	State             idem.State `json:"state,omitempty"`
	OriginalRequestID string     `json:"original_request_id,omitempty"`
	Reference         string     `json:"reference,omitempty"`

	cause error // for the log, never for the client
}

func newProblem(code Code, detail string) *Problem {
	kind := problemKinds[code]
	return &Problem{Title: kind.title, Status: kind.status, Detail: detail, Code: code, Retryable: kind.retryable}
}

// about describes the first request to a retry of it.
func (p *Problem) about(rec *idem.Record) *Problem {
	p.Reference = rec.Reference
	return p.identifying(rec)
}

// identifying describes the first request to a different one. That may have passed
// another route's authorisation, so it learns nothing that came from the payload.
func (p *Problem) identifying(rec *idem.Record) *Problem {
	p.State, p.OriginalRequestID = clientState(rec), rec.OriginalRequestID()
	return p
}

// clientState shows a quarantined record as indeterminate. The difference matters only to an operator.
func clientState(rec *idem.Record) idem.State {
	if rec.State == idem.StateQuarantined {
		return idem.StateIndeterminate
	}
	return rec.State
}

func (p *Problem) because(cause error) *Problem {
	p.cause = cause
	return p
}

func inFlight() *Problem {
	return newProblem(CodeInFlight, "send this request again unchanged to get its response")
}

func outcomeUnknown(rec *idem.Record) *Problem {
	p := newProblem(CodeOutcomeUnknown, "it may have taken effect, and must be reconciled; do not send it under a new key").about(rec)
	p.State = idem.StateIndeterminate
	return p
}

// keyReused advises a new key only if the first request failed. The client may have
// meant this one as a retry, and under a new key it would take effect again.
func keyReused(holder *idem.Record, hint string) *Problem {
	fate := "may have taken effect, so do not repeat it under another key"
	switch holder.State {
	case idem.StateFailed:
		fate = "failed, so a corrected request needs a new key"
	case idem.StateCompleted:
		fate = "completed, so do not repeat it under another key"
	case idem.StateInFlight:
		fate = "is still running, so do not repeat it under another key"
	}
	return newProblem(CodeKeyReused, "the first request with this key "+fate+"; "+hint).identifying(holder)
}

func storeUnavailable(cause error) *Problem {
	return newProblem(CodeStoreUnavailable, "this request did nothing; send it again unchanged").because(cause)
}

var errOverBudget = errors.New("other requests hold the memory of Options.Budget")

func overloaded() *Problem {
	return newProblem(CodeOverloaded, "this request did nothing; send it again unchanged").because(errOverBudget)
}

func storeProblem(err error) *Problem {
	if errors.Is(err, idem.ErrInvalid) || errors.Is(err, idem.ErrTooLarge) {
		return misconfigured(err)
	}
	return storeUnavailable(err)
}

func misconfigured(cause error) *Problem {
	return newProblem(CodeMisconfigured, "this request did nothing; the server's log has the cause").because(cause)
}

// refuse sends p, and logs its cause unless the client is gone.
func (o *Options) refuse(w http.ResponseWriter, r *http.Request, requestID string, p *Problem) {
	p.RequestID = requestID
	if o.ProblemTypeBase != "" {
		p.Type = o.ProblemTypeBase + string(p.Code)
	}
	if p.cause != nil && r.Context().Err() == nil {
		o.Logger.ErrorContext(r.Context(), "idemhttp: request refused", "code", p.Code, "request_id", requestID, "error", p.cause)
	}
	if p.Retryable {
		w.Header().Set("Retry-After", "1")
	}
	w.Header().Set("Cache-Control", "no-store")
	o.WriteProblem(w, r, *p)
}

func writeProblem(w http.ResponseWriter, _ *http.Request, p Problem) {
	writeJSON(w, p.Status, "application/problem+json", p)
}

func writeJSON[T Problem | Lookup](w http.ResponseWriter, status int, mediaType string, body T) {
	w.Header().Set("Content-Type", mediaType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // fails only if the client is gone
}
