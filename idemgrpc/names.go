package idemgrpc

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc/internal/rpc"
)

// This file has the names that idemgrpc shares with idemconnect.

type (
	// Options configures the server's interceptors. Only Scope is required. See [rpc.Options] for the fields.
	Options = rpc.Options[codes.Code]
	// ClientOptions configures the client's interceptors. The zero value is ready. See [rpc.ClientOptions].
	ClientOptions = rpc.ClientOptions
	// A Response is what a retry gets. Its Result method returns the form in which
	// a reconciler or a transaction stores it. See [rpc.Response].
	Response = rpc.Response
	// A Call tells its caller the Key of an operation, and whether its answer was Replayed. See [rpc.Call].
	Call = rpc.Call
	// A Reason names a refusal in its google.rpc.ErrorInfo. Reasons are stable; messages are not.
	Reason = rpc.Reason
)

// The metadata of the protocol. An answer has it in its header, or in its trailer if it is an error.
const (
	// MetadataKey carries a call's key, bare or as a quoted string. x-idempotency-key is read in the same way.
	MetadataKey = rpc.MetadataKey
	// MetadataReplayed is "true" if the answer comes from the store and the handler did not run.
	MetadataReplayed = rpc.MetadataReplayed
	// MetadataOriginalRequestID comes with a replay, and names the first call.
	MetadataOriginalRequestID = rpc.MetadataOriginalRequestID
	// MetadataOriginalTime comes with a replay: when the first call claimed the key, in RFC 3339.
	MetadataOriginalTime = rpc.MetadataOriginalTime
	// MetadataExpires comes with a replay: when the key becomes free again, in RFC 3339.
	MetadataExpires = rpc.MetadataExpires
	// MetadataStored is "false" on a real answer that a retry may not get again.
	MetadataStored = rpc.MetadataStored
	// MetadataMayHaveActed is "true" on an error whose code suggests that nothing happened, when the server cannot vouch for that.
	MetadataMayHaveActed = rpc.MetadataMayHaveActed
)

// ResultType is the Type of the results that Response.Result returns.
const ResultType = rpc.ResultType

// ErrorDomain is the domain of a refusal's google.rpc.ErrorInfo.
const ErrorDomain = rpc.ErrorDomain

// The reasons, each with its code.
const (
	ReasonKeyMissing        = rpc.ReasonKeyMissing        // INVALID_ARGUMENT
	ReasonKeyInvalid        = rpc.ReasonKeyInvalid        // INVALID_ARGUMENT
	ReasonReferenceInvalid  = rpc.ReasonReferenceInvalid  // INVALID_ARGUMENT
	ReasonRequestInvalid    = rpc.ReasonRequestInvalid    // INVALID_ARGUMENT
	ReasonKeyReused         = rpc.ReasonKeyReused         // INVALID_ARGUMENT
	ReasonScopeMissing      = rpc.ReasonScopeMissing      // PERMISSION_DENIED
	ReasonStreamUnsupported = rpc.ReasonStreamUnsupported // UNIMPLEMENTED
	ReasonInFlight          = rpc.ReasonInFlight          // UNAVAILABLE
	ReasonStoreUnavailable  = rpc.ReasonStoreUnavailable  // UNAVAILABLE
	ReasonOutcomeUnknown    = rpc.ReasonOutcomeUnknown    // UNKNOWN
	ReasonResultUnavailable = rpc.ReasonResultUnavailable // ALREADY_EXISTS, or FAILED_PRECONDITION after a failure
	ReasonMisconfigured     = rpc.ReasonMisconfigured     // INTERNAL
)

// ReasonOf returns the reason of a refusal, or "" for any other error.
func ReasonOf(err error) Reason { return rpc.ReasonOf(statusOf(err)) }

// DefaultOutcome is what a code means unless Options.Outcome or the handler says otherwise.
// Once something may have acted, the interceptor overrules both it and Options.Outcome
// where they would free the key, or fail it for a code that can mean "not yet".
func DefaultOutcome(code codes.Code) idem.UpdateKind { return rpc.DefaultOutcome(code) }

// SetOutcome lets a handler say what its answer means, whatever the code: idem.Release for "nothing
// happened", Complete or Fail for "this is final", Abandon for "I do not know". The last call
// counts. A panic or an unknown step still leaves the outcome unknown. Without a key it does nothing.
func SetOutcome(ctx context.Context, kind idem.UpdateKind) { rpc.SetOutcome(ctx, kind) }

// ParseResult is the inverse of Response.Result. It decodes a message into reply, which must
// be of the stored type. A result of another Type is idem.ErrInvalid, or ErrNewerFormat if a
// later release wrote it, and one that does not parse is ErrDamaged.
func ParseResult(res idem.Result, reply proto.Message) (Response, error) {
	return rpc.ParseResult(res, reply)
}

// WithKey returns a context for one operation, with that key, or with a random one if key is
// empty. Call it above any retry loop of your own. The key belongs to the first method and request
// message that use the context, and the client's interceptor refuses to send it with any other.
func WithKey(ctx context.Context, key string) (context.Context, *Call) { return rpc.WithKey(ctx, key) }
