package rpc

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// Options configures a server's interceptors. Only Scope is required. Code is the
// library's type for status codes.
type Options[Code ~uint32] struct {
	// Scope returns the authenticated principal that owns the call's key, such as a
	// merchant's ID; never a token that rotates. An empty scope gets PERMISSION_DENIED.
	Scope func(context.Context) string

	// Methods are the unary methods to guard, such as "/pay.v1.Payments/Charge". The default is all,
	// except those marked NO_SIDE_EFFECTS and gRPC's health, reflection and channelz services.
	Methods []string
	// RequireKey refuses a call to a guarded method without a key, which otherwise passes through.
	RequireKey bool
	// KeyOnly lets the key alone decide: a retry gets the first response whatever its
	// request. By default a different request with the same key is refused.
	KeyOnly bool
	// IgnoreFields are left out when requests are compared, wherever their message occurs.
	// Give full names, such as "pay.v1.ChargeRequest.sent_at". An unknown name is an error.
	IgnoreFields []string
	// Normalize changes a copy of the request before it is compared, for what IgnoreFields
	// cannot say, such as one entry of a map. The handler gets the original.
	Normalize func(method string, req proto.Message)
	// FingerprintMetadata names metadata that changes what a request means, such as an API version.
	FingerprintMetadata []string
	// Files has the descriptors of dynamic messages and services. Generated code needs none.
	Files *protoregistry.Files

	// Reference reads a business reference, such as an order number, which is stored with the
	// claim and can be looked up. Its error is shown to the client, with INVALID_ARGUMENT.
	Reference func(ctx context.Context, req proto.Message) (string, error)
	// RequestID returns the call's name in your logs. The default is its x-request-id. An
	// ID that is empty, over 256 bytes or not printable ASCII is replaced with a random one.
	RequestID func(context.Context) string

	// Wait is how long a duplicate waits for the first call before it gets UNAVAILABLE.
	// The default is 5 seconds; a negative value answers at once.
	Wait time.Duration
	// MaxRunTime ends the context of a handler or reconciler, which neither a
	// disconnect nor the client's deadline does. The default is 5 minutes.
	MaxRunTime time.Duration
	// Retention and Lease replace the store's, which default to 24 hours and 30 seconds.
	Retention, Lease time.Duration

	// Outcome says what an error's code means for the key. The default is DefaultOutcome.
	// Anything but Complete, Fail, Release and Void leaves the outcome unknown.
	Outcome func(Code) idem.UpdateKind
	// Reconcile is run by a retry that finds the outcome unknown. After Complete or
	// Fail the retry gets that result, and after Void it runs the handler.
	Reconcile idem.Investigator
	// ReconcileAfter is how long an outcome must have been unknown before a retry runs
	// Reconcile. A request that timed out can still reach the bank, and a prompt "not
	// found" there would charge twice. The default is 30 seconds; a negative value is none.
	ReconcileAfter time.Duration
	// SafeToRerun lets a retry that finds the outcome unknown run the handler again.
	// Set it only if the handler's effects deduplicate by themselves.
	SafeToRerun bool
	// Resume says that a handler which uses idem.Step has each of its effects in one. Once a step has started,
	// a retry that finds the outcome unknown runs that handler again, and it skips the steps that have ended.
	Resume bool

	// Logger is told why the store or the configuration refused a call, and when an outcome was not
	// stored or not reconciled. It is given no key, payload or result. By default nothing is printed.
	Logger *slog.Logger
}

// resolve checks the options and fills in defaults.
func (o *Options[Code]) resolve(store idem.Store) error {
	switch {
	case store == nil:
		return invalid("the store is nil")
	case o.Scope == nil:
		return invalid("Options.Scope is required, or one client could read another's responses")
	case o.SafeToRerun && o.Reconcile != nil:
		return invalid("set SafeToRerun or Reconcile, not both")
	case o.KeyOnly && (len(o.IgnoreFields) > 0 || len(o.FingerprintMetadata) > 0 || o.Normalize != nil):
		return invalid("KeyOnly compares nothing, so IgnoreFields, Normalize and FingerprintMetadata would have no effect")
	case o.KeyOnly && o.Resume:
		return invalid("under KeyOnly, Resume could take the remaining steps with another request")
	case o.MaxRunTime < 0:
		return invalid("MaxRunTime is negative")
	}
	rules := idem.Rules{Retention: o.Retention, Lease: o.Lease}
	if err := rules.Resolve(); err != nil {
		return fmt.Errorf("idemgrpc: %w", err)
	}
	var names []string
	for _, name := range o.FingerprintMetadata {
		if !isMetadataName(strings.ToLower(name)) {
			return invalid("FingerprintMetadata has %q, which is not a name of metadata", name)
		}
		names = append(names, strings.ToLower(name))
	}
	slices.Sort(names)
	o.FingerprintMetadata = slices.Compact(names)

	o.Wait = max(cmp.Or(o.Wait, frontend.DefaultWait), 0)
	o.ReconcileAfter = cmp.Or(o.ReconcileAfter, idem.DefaultQuietPeriod)
	o.MaxRunTime = cmp.Or(o.MaxRunTime, frontend.DefaultMaxRunTime)
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	if o.Outcome == nil {
		o.Outcome = DefaultOutcome[Code]
	}
	return nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("idemgrpc: %w: %s", idem.ErrInvalid, fmt.Sprintf(format, args...))
}
