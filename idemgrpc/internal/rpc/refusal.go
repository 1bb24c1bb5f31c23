package rpc

import (
	"errors"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idemkv/idemkv/idem"
)

// ErrorDomain is the domain of a refusal's google.rpc.ErrorInfo.
const ErrorDomain = "idemkv"

// A Reason names a refusal in its google.rpc.ErrorInfo. Reasons are stable; messages are not.
type Reason string

// The reasons. They are idemhttp's codes, in the upper case that ErrorInfo asks for.
const (
	ReasonKeyMissing        Reason = "IDEMPOTENCY_KEY_MISSING"
	ReasonKeyInvalid        Reason = "IDEMPOTENCY_KEY_INVALID"
	ReasonReferenceInvalid  Reason = "IDEMPOTENCY_REFERENCE_INVALID"
	ReasonRequestInvalid    Reason = "IDEMPOTENCY_REQUEST_INVALID"
	ReasonKeyReused         Reason = "IDEMPOTENCY_KEY_REUSED"
	ReasonScopeMissing      Reason = "IDEMPOTENCY_SCOPE_MISSING"
	ReasonStreamUnsupported Reason = "IDEMPOTENCY_STREAM_UNSUPPORTED"
	ReasonInFlight          Reason = "IDEMPOTENCY_IN_FLIGHT"
	ReasonStoreUnavailable  Reason = "IDEMPOTENCY_STORE_UNAVAILABLE"
	ReasonOutcomeUnknown    Reason = "IDEMPOTENCY_OUTCOME_UNKNOWN"
	ReasonResultUnavailable Reason = "IDEMPOTENCY_RESULT_UNAVAILABLE"
	ReasonMisconfigured     Reason = "IDEMPOTENCY_MISCONFIGURED"
)

// refusalCodes gives UNAVAILABLE to just those refusals that a retry can overcome, since retry
// policies list that code. ABORTED would ask the caller to start over, which mints a new key.
var refusalCodes = map[Reason]code.Code{
	ReasonKeyMissing:        code.Code_INVALID_ARGUMENT,
	ReasonKeyInvalid:        code.Code_INVALID_ARGUMENT,
	ReasonReferenceInvalid:  code.Code_INVALID_ARGUMENT,
	ReasonRequestInvalid:    code.Code_INVALID_ARGUMENT,
	ReasonKeyReused:         code.Code_INVALID_ARGUMENT,
	ReasonScopeMissing:      code.Code_PERMISSION_DENIED,
	ReasonStreamUnsupported: code.Code_UNIMPLEMENTED,
	ReasonInFlight:          code.Code_UNAVAILABLE,
	ReasonStoreUnavailable:  code.Code_UNAVAILABLE,
	ReasonOutcomeUnknown:    code.Code_UNKNOWN, // so that no service that relays it takes it for final
	ReasonResultUnavailable: code.Code_ALREADY_EXISTS,
	ReasonMisconfigured:     code.Code_INTERNAL,
}

const (
	retryDelay   = time.Second // idemhttp's Retry-After
	pushbackStop = "-1"
)

// A refusal is an answer of the interceptor's own.
type refusal struct {
	reason Reason
	code   code.Code
	text   string
	facts  map[string]string // the metadata of its ErrorInfo
	cause  error             // for the log, never for the client
}

func newRefusal(reason Reason, text string) *refusal {
	return &refusal{reason: reason, code: refusalCodes[reason], text: text, facts: map[string]string{}}
}

func (r *refusal) with(name, fact string) *refusal {
	if fact != "" {
		r.facts[name] = string([]rune(fact)) // made UTF-8, or the ErrorInfo would not marshal
	}
	return r
}

// about describes the first call to a retry of it.
func (r *refusal) about(rec *idem.Record) *refusal {
	return r.identifying(rec).with("reference", rec.Reference)
}

// identifying describes the first call to a call that is no retry of it. That may have passed another
// method's authorisation, so it learns nothing that came from the payload.
func (r *refusal) identifying(rec *idem.Record) *refusal {
	state := rec.State
	if state == idem.StateQuarantined { // the difference matters only to an operator
		state = idem.StateIndeterminate
	}
	return r.with("state", state.String()).with("original_request_id", rec.OriginalRequestID())
}

func (r *refusal) because(cause error) *refusal {
	r.cause = cause
	return r
}

func inFlight(rec *idem.Record) *refusal {
	return newRefusal(ReasonInFlight, "the first call with this key is still running; send this one again unchanged").about(rec)
}

func outcomeUnknown(rec *idem.Record) *refusal {
	const text = "the first call with this key may have taken effect, and must be reconciled; do not send it under a new key"
	return newRefusal(ReasonOutcomeUnknown, text).about(rec).with("state", idem.StateIndeterminate.String())
}

func resultUnavailable(rec *idem.Record) *refusal {
	r := newRefusal(ReasonResultUnavailable, "the first call with this key "+rec.State.String()+
		", but its response is not available; do not send it under a new key to get one").about(rec)
	if rec.State == idem.StateFailed { // clients take ALREADY_EXISTS for a success
		r.code = code.Code_FAILED_PRECONDITION
	}
	return r
}

// keyReused advises a new key only if the first call failed. The client may have
// meant this one as a retry, and under a new key it would take effect again.
func keyReused(holder *idem.Record) *refusal {
	fate := "may have taken effect, so do not repeat it under another key"
	if holder.State == idem.StateFailed {
		fate = "failed, so a corrected request needs a new key"
	}
	return newRefusal(ReasonKeyReused, "this key was used for a different method or request, which "+fate).identifying(holder)
}

func storeRefusal(err error) *refusal {
	if errors.Is(err, idem.ErrInvalid) || errors.Is(err, idem.ErrTooLarge) {
		return misconfigured(err)
	}
	return newRefusal(ReasonStoreUnavailable, "the idempotency store is unavailable; this call did nothing, so send it again unchanged").because(err)
}

func misconfigured(cause error) *refusal {
	return newRefusal(ReasonMisconfigured, "the server cannot protect this call, which did nothing; its log has the cause").because(cause)
}

func streamUnsupported() *refusal {
	return newRefusal(ReasonStreamUnsupported, "an idempotency key cannot protect a stream; this call did nothing")
}

func (r *refusal) answer() Answer {
	details := []proto.Message{&errdetails.ErrorInfo{Domain: ErrorDomain, Reason: string(r.reason), Metadata: r.facts}}
	pushback := pushbackStop
	if r.code == code.Code_UNAVAILABLE {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(retryDelay)})
		pushback = strconv.FormatInt(retryDelay.Milliseconds(), 10)
	}
	return Answer{Instead: &Response{Status: newStatus(r.code, r.text, details...)}, Marks: Metadata{metadataPushback: {pushback}}}
}

func newStatus(c code.Code, text string, details ...proto.Message) *spb.Status {
	st := &spb.Status{Code: int32(c), Message: text}
	for _, detail := range details {
		if packed, err := anypb.New(detail); err == nil {
			st.Details = append(st.Details, packed)
		}
	}
	return st
}

// ReasonOf returns the reason of a refusal, or "" for any other status.
func ReasonOf(st *spb.Status) Reason {
	for _, detail := range st.GetDetails() {
		var info errdetails.ErrorInfo
		if detail.UnmarshalTo(&info) == nil && info.Domain == ErrorDomain {
			return Reason(info.Reason)
		}
	}
	return ""
}
