package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/frontend"
)

// A Guard runs a server's handlers at most once for each scope and key.
type Guard[Code ~uint32] struct {
	Options[Code]
	store   idem.Store
	schema  schema
	methods methodSet
	plans   *planner
}

// NewGuard checks opts, and returns the guard that they describe.
func NewGuard[Code ~uint32](store idem.Store, opts Options[Code]) (g *Guard[Code], err error) {
	if err := opts.resolve(store); err != nil {
		return nil, err
	}
	g = &Guard[Code]{Options: opts, store: store, schema: schema{opts.Files}}
	if g.methods, err = g.schema.methodSet(opts.Methods); err != nil {
		return nil, err
	}
	if g.plans, err = newPlanner(g.schema, opts.IgnoreFields); err != nil {
		return nil, err
	}
	return g, nil
}

// An Incoming is a call as the server's library has received it.
type Incoming struct {
	Method   string                        // such as "/pay.v1.Payments/Charge"
	Schema   protoreflect.MethodDescriptor // nil if the library does not know it
	Metadata Lookup
	Request  any
}

// A Handler runs a unary call's handler, and keeps what that returned for the library.
type Handler interface {
	// Pass runs it as if there were no interceptor.
	Pass(ctx context.Context)
	// Record runs it, lets nothing reach the client yet, and returns its answer and its error.
	Record(ctx context.Context) (Response, error)
}

// An Answer says what to send to the client.
type Answer struct {
	// Instead is a replay or a refusal. If it is nil, send what the handler returned.
	Instead *Response
	// Marks is the protocol's metadata. It goes in the header of a success, and in the
	// trailer of an error, since a client does not retry once it has a header.
	Marks Metadata
}

func (a *Answer) mark(name, value string) {
	if a.Marks == nil {
		a.Marks = Metadata{}
	}
	a.Marks[name] = []string{value}
}

// An exchange is one guarded call on its way through the interceptor.
type exchange[Code ~uint32] struct {
	*Guard[Code]
	ctx    context.Context // the client's
	method protoreflect.MethodDescriptor
	req    idem.Request
}

// Stream returns the refusal of a stream that has a key. Serving it would let
// its client believe that a retry is safe.
func (g *Guard[Code]) Stream(in Incoming) Answer {
	if len(in.Metadata.keyValues()) == 0 || onlyReads(in.Method, g.schema.describe(in.Method, in.Schema)) {
		return Answer{}
	}
	return streamUnsupported().answer()
}

// Unary serves a unary call. It runs h once or not at all.
func (g *Guard[Code]) Unary(ctx context.Context, in Incoming, h Handler) Answer {
	x := exchange[Code]{Guard: g, ctx: ctx, method: g.schema.describe(in.Method, in.Schema)}
	if !g.methods.has(in.Method, x.method) {
		h.Pass(ctx)
		return Answer{}
	}
	values := in.Metadata.keyValues()
	if len(values) == 0 && !g.RequireKey {
		if g.Resume {
			ctx = idem.WithoutKey(ctx)
		}
		h.Pass(ctx)
		return Answer{}
	}
	x.req.RequestID = g.requestID(ctx, in.Metadata)
	if r := x.identify(values); r != nil {
		return x.refuse(r)
	}
	// Something further out holds this very key. Claiming it again would wait for ourselves.
	if idem.RunningAttempt(ctx, x.req.Scope, x.req.Key) != nil {
		h.Pass(ctx)
		return Answer{}
	}
	if r := x.describe(&in); r != nil {
		return x.refuse(r)
	}
	// To an enclosing attempt with another key, this call is one that may act.
	idem.AttemptFrom(ctx).CountCall(1)

	switch claim, err := x.claim(); {
	case err == nil:
		return x.run(&claim, h)
	case errors.Is(err, idem.ErrCompleted), errors.Is(err, idem.ErrFailed):
		return x.replay(&claim.Record)
	case errors.Is(err, idem.ErrConflict):
		return x.refuse(keyReused(&claim.Record))
	case errors.Is(err, idem.ErrInFlight):
		return x.refuse(inFlight(&claim.Record))
	case errors.Is(err, idem.ErrIndeterminate):
		return x.refuse(outcomeUnknown(&claim.Record))
	case errors.Is(err, idem.ErrQuarantined):
		return x.refuse(outcomeUnknown(&claim.Record).because(err))
	default:
		return x.refuse(storeRefusal(err))
	}
}

func (g *Guard[Code]) requestID(ctx context.Context, md Lookup) (id string) {
	if g.RequestID != nil {
		id = g.RequestID(ctx)
	} else if sent := md(MetadataRequestID); len(sent) > 0 {
		id = sent[0]
	}
	return frontend.RequestID(id)
}

// identify sets the record's scope and key.
func (x *exchange[Code]) identify(values []string) *refusal {
	key, err := frontend.ParseKey(values)
	switch {
	case err != nil:
		return newRefusal(ReasonKeyInvalid, err.Error())
	case key == "":
		return newRefusal(ReasonKeyMissing, "send idempotency-key in the metadata, with a new value such as a UUID for each operation")
	}
	if x.req.Key, x.req.Scope = key, x.Scope(x.ctx); x.req.Scope == "" {
		return newRefusal(ReasonScopeMissing, "idempotency keys belong to an authenticated caller")
	}
	return nil
}

// describe fills in the rest of the claim.
func (x *exchange[Code]) describe(in *Incoming) *refusal {
	message, ok := in.Request.(proto.Message)
	switch {
	case !ok:
		return misconfigured(fmt.Errorf("the request of %s is a %T, not a proto.Message", in.Method, in.Request))
	case x.method == nil: // refused now, and not at the first retry
		return misconfigured(fmt.Errorf("%s has no descriptor, so its response could not be replayed; set Options.Files", in.Method))
	}
	req := &x.req
	var err error
	if x.Reference != nil {
		if req.Reference, err = x.Reference(x.ctx, message); err != nil {
			return newRefusal(ReasonReferenceInvalid, err.Error())
		} else if len(req.Reference) > idem.MaxReferenceBytes {
			return newRefusal(ReasonReferenceInvalid, fmt.Sprintf("the reference has more than %d bytes", idem.MaxReferenceBytes))
		}
	}
	req.Operation, req.Fingerprint = in.Method, idem.KeyOnly
	req.Wait, req.Retention, req.Lease = x.Wait, x.Retention, x.Lease
	req.Resume, req.OnlyAfterStep = x.Resume, true // one guard serves many methods, and some may take no steps
	if x.KeyOnly {
		return nil
	}
	if x.Normalize != nil {
		message = proto.Clone(message)
		x.Normalize(in.Method, message)
	}
	if req.Fingerprint, err = x.plans.fingerprint(message, x.FingerprintMetadata, in.Metadata); err != nil {
		return newRefusal(ReasonRequestInvalid, "the request cannot be compared with a retry: "+err.Error())
	}
	return nil
}

// claim asks for the key. If its outcome is unknown, it tries Reconcile or SafeToRerun once.
func (x *exchange[Code]) claim() (idem.Claim, error) {
	claim, err := x.store.Claim(x.ctx, x.req)
	if !errors.Is(err, idem.ErrIndeterminate) {
		return claim, err
	}
	return frontend.Recovery{
		Store: x.store, Reconcile: x.Reconcile, ReconcileAfter: x.ReconcileAfter, MaxRunTime: x.MaxRunTime, SafeToRerun: x.SafeToRerun,
		Log: func(err error) {
			x.Logger.ErrorContext(x.ctx, "idemgrpc: outcome not reconciled", "request_id", x.req.RequestID, "error", err)
		},
	}.Retry(x.ctx, x.req, claim, func() (idem.Claim, error) { return x.store.Claim(x.ctx, x.req) })
}

// An ending is what one run of the handler came to.
type ending struct {
	attempt   *idem.Attempt   // nil unless the handler ran
	suggested idem.UpdateKind // what the handler's code means by default
	stated    atomic.Uint32   // by SetOutcome
	final     bool            // the outcome is Complete or Fail
	unfounded bool            // the answer sounds certain, but a step is unknown
	notStored error           // why there is nothing to replay

	foreignFailure bool // the handler's error is a failure, but not this attempt's
}

// run calls the handler for a claim that was acquired, and stores its answer before that is sent.
func (x *exchange[Code]) run(claim *idem.Claim, h Handler) Answer {
	ctx, cancel := frontend.Detach(x.ctx, x.MaxRunTime)
	defer cancel()
	var end ending
	_, err := idem.Run(ctx, x.store, *claim, func(ctx context.Context, a *idem.Attempt) (idem.Result, error) {
		end.attempt = a
		resp, err := h.Record(context.WithValue(ctx, statedKey{}, &end.stated))
		return x.conclude(ctx, a, resp, err, &end)
	})
	if end.attempt == nil { // the claim took so long that it had to be renewed, and could not be
		return x.refuse(storeRefusal(err))
	}
	// ErrSettled is no loss: the handler has stored an outcome itself, by its token.
	if errors.Is(err, idem.ErrNotStored) && !errors.Is(err, idem.ErrSettled) {
		end.notStored = cmp.Or(end.notStored, errStoreRefused(err))
	}
	if end.notStored != nil {
		x.Logger.ErrorContext(ctx, "idemgrpc: outcome not stored", "request_id", x.req.RequestID, "error", end.notStored)
	}
	var answer Answer
	state, steps := end.attempt.Final()
	switch {
	case end.unfounded, end.foreignFailure && state == idem.StateIndeterminate:
		return x.refuse(outcomeUnknown(&claim.Record))
	case end.final && end.notStored != nil:
		answer.mark(MetadataStored, "false")
	case end.final && errors.Is(err, idem.ErrIndeterminate): // a step started after conclude had looked
		return x.refuse(outcomeUnknown(&claim.Record))
	}
	if frontend.Misleads(state, steps, end.suggested) {
		answer.mark(MetadataMayHaveActed, "true")
	}
	return answer
}

// errStoreRefused returns the store's part of an error of idem.Run. The other
// part is the handler's, whose text can quote the payload.
func errStoreRefused(err error) error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		parts := joined.Unwrap()
		return parts[len(parts)-1]
	}
	return idem.ErrNotStored
}

// conclude fills in end once the handler has returned. Its result and error tell
// idem.Run how to settle the record.
func (x *exchange[Code]) conclude(ctx context.Context, a *idem.Attempt, resp Response, handlerErr error, end *ending) (idem.Result, error) {
	end.suggested = defaultOutcomeOf(resp.Status)
	outcome := cmp.Or(idem.UpdateKind(end.stated.Load()), a.VerdictIn(handlerErr))
	switch {
	case outcome != 0:
	case idem.HasVerdict(handlerErr): // another attempt's, or joined with an error, so its code proves nothing
		outcome, end.foreignFailure = idem.Abandon, errors.Is(handlerErr, idem.ErrFailed)
	default:
		outcome = x.judge(ctx, a, resp.Status)
	}
	end.final = frontend.IsFinal(outcome)
	settle := frontend.Verdict(a, outcome)
	if outcome != idem.Void && a.UnknownStep() != nil {
		end.unfounded = end.final || end.suggested != idem.Abandon
		if end.final {
			return idem.Result{}, frontend.ErrOutcomeUnknown
		}
	}
	if !end.final {
		return idem.Result{}, settle
	}
	res, err := resp.Result()
	if err == nil {
		return res, settle
	}
	end.notStored = errors.Join(err, frontend.SettleWithoutResult(ctx, x.store, a, outcome, x.req.RequestID))
	return idem.Result{}, frontend.ErrOutcomeUnknown
}

// refuse returns r as an answer, and logs its cause unless the client is gone.
func (x *exchange[Code]) refuse(r *refusal) Answer {
	if r.cause != nil && x.ctx.Err() == nil {
		x.Logger.ErrorContext(x.ctx, "idemgrpc: call refused", "reason", r.reason, "request_id", x.req.RequestID, "error", r.cause)
	}
	return r.with("request_id", x.req.RequestID).answer()
}
