package rpc

import (
	"context"
	"slices"
	"sync/atomic"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idemkv/idemkv/idem"
)

// DefaultOutcome is what a code means unless Options.Outcome or the handler says otherwise.
func DefaultOutcome[Code ~uint32](c Code) idem.UpdateKind {
	switch code.Code(c) {
	case code.Code_OK:
		return idem.Complete
	case code.Code_INVALID_ARGUMENT, code.Code_NOT_FOUND, code.Code_ALREADY_EXISTS, code.Code_FAILED_PRECONDITION, code.Code_OUT_OF_RANGE:
		return idem.Fail
	case code.Code_PERMISSION_DENIED, code.Code_UNAUTHENTICATED:
		return idem.Release
	}
	// That includes RESOURCE_EXHAUSTED, which a bank's reply also gets if it is too large.
	return idem.Abandon
}

func defaultOutcomeOf(st *spb.Status) idem.UpdateKind { return DefaultOutcome(uint32(st.GetCode())) }

type statedKey struct{}

// SetOutcome says what the handler's answer means, whatever its code. The last
// call counts. It does nothing in a call that is not guarded.
func SetOutcome(ctx context.Context, kind idem.UpdateKind) {
	if stated, ok := ctx.Value(statedKey{}).(*atomic.Uint32); ok {
		stated.Store(uint32(kind))
	}
}

// judge returns what the handler's status proves about its attempt.
func (g *Guard[Code]) judge(ctx context.Context, a *idem.Attempt, st *spb.Status) idem.UpdateKind {
	if st.GetCode() == 0 {
		return idem.Complete
	}
	outcome := g.Outcome(Code(st.Code))
	switch {
	case outcome == idem.Complete:
		return outcome
	case ctx.Err() != nil: // an answer to being cut off proves nothing
		return idem.Abandon
	case outcome == idem.Fail && a.RefusedByStep(): // a step has failed for good, so the code cannot mean "not yet"
	case a.MayHaveActed():
		if outcome != idem.Fail || canMeanNotYet(st) {
			return idem.Abandon
		}
	case outcome == idem.Fail && invitesRetry(st):
		return idem.Release
	}
	return outcome
}

func hasRetryInfo(st *spb.Status) bool {
	return slices.ContainsFunc(st.GetDetails(), func(detail *anypb.Any) bool { return detail.MessageIs((*errdetails.RetryInfo)(nil)) })
}

// invitesRetry reports whether a code that is otherwise final asks for the same call again.
// These are the codes that idemhttp reads as 400 or 409.
func invitesRetry(st *spb.Status) bool {
	return defaultOutcomeOf(st) == idem.Fail && st.Code != int32(code.Code_NOT_FOUND) && hasRetryInfo(st)
}

// canMeanNotYet reports whether a refusal could turn into a success with time.
func canMeanNotYet(st *spb.Status) bool {
	return defaultOutcomeOf(st) != idem.Fail || st.Code == int32(code.Code_NOT_FOUND) || pointsToAnotherCall(st)
}

// pointsToAnotherCall reports whether a server may give this status because an
// earlier call with the same key is running, or has finished.
func pointsToAnotherCall(st *spb.Status) bool {
	return st.GetCode() == int32(code.Code_ALREADY_EXISTS) || hasRetryInfo(st) || ReasonOf(st) == ReasonKeyReused || ReasonOf(st) == ReasonResultUnavailable
}

// cleanlyRefused reports whether the status of one try proves that the server did nothing.
func cleanlyRefused(st *spb.Status) bool {
	outcome := defaultOutcomeOf(st)
	return outcome == idem.Release || outcome == idem.Fail && !pointsToAnotherCall(st)
}
