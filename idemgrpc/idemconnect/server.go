package idemconnect

import (
	"context"
	"errors"
	"net/http"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc/internal/rpc"
)

// NewServerInterceptor returns an interceptor that runs a unary handler at most once for each scope
// and key, gives retries the first answer, and refuses a stream that has a key. Put it after
// those that authenticate and authorise, since a replay skips all that follows.
func NewServerInterceptor(store idem.Store, opts Options) (connect.Interceptor, error) {
	guard, err := rpc.NewGuard(store, opts)
	if err != nil {
		return nil, err
	}
	return server{guard}, nil
}

type server struct{ guard *rpc.Guard[connect.Code] }

func (s server) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		spec := req.Spec()
		if spec.IsClient {
			return nil, wrongSide("NewServerInterceptor")
		}
		h := &handler{next: next, req: req}
		in := rpc.Incoming{Method: spec.Procedure, Schema: schemaOf(spec), Metadata: lookup(req.Header()), Request: req.Any()}
		return h.send(ctx, s.guard.Unary(ctx, in, h))
	}
}

// wrongSide is an error because the two interceptors have one type, and the wrong one would protect nothing.
func wrongSide(constructor string) error {
	return connect.NewError(connect.CodeInternal, errors.New("idemconnect: the interceptor of "+constructor+" is on the wrong side of the call"))
}

func (s server) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		spec := conn.Spec()
		answer := s.guard.Stream(rpc.Incoming{Method: spec.Procedure, Schema: schemaOf(spec), Metadata: lookup(conn.RequestHeader())})
		if answer.Instead == nil {
			return next(ctx, conn)
		}
		refusal := errorOf(answer.Instead.Status)
		addMetadata(refusal.Meta(), answer.Marks)
		return refusal
	}
}

func (server) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}

// A handler is the rest of one call's chain, and what that has answered.
type handler struct {
	next  connect.UnaryFunc
	req   connect.AnyRequest
	reply connect.AnyResponse
	err   error
}

func (h *handler) Pass(ctx context.Context) {
	h.reply, h.err = h.next(ctx, h.req)
	h.err = withCode(h.err)
}

func (h *handler) Record(ctx context.Context) (rpc.Response, error) {
	// Outer interceptors share these two with the handler, so only what it adds is its own.
	header, trailer := callMetadata(ctx)
	outerHeader, outerTrailer := cloneUnlessEmpty(header), cloneUnlessEmpty(trailer)
	reply, err := h.next(ctx, h.req)
	h.reply, h.err = reply, withCode(err)

	resp := rpc.Response{Status: statusOf(h.err), Header: collect(nil, header, outerHeader), Trailer: collect(nil, trailer, outerTrailer)}
	if err == nil && reply != nil {
		resp.Message, _ = reply.Any().(proto.Message)
		resp.Header, resp.Trailer = collect(resp.Header, reply.Header(), nil), collect(resp.Trailer, reply.Trailer(), nil)
	} else if err != nil && !connect.IsWireError(err) { // connect does not pass on another server's metadata
		shared := *asError(err) // Meta can write to the error, which may be a global
		resp.ErrorMeta = collect(nil, shared.Meta(), nil)
	}
	return resp, err
}

// withCode gives a code to an error from Attempt.Fail that has none.
func withCode(err error) error {
	if _, coded := errors.AsType[*connect.Error](err); !coded && idem.HasVerdict(err) && errors.Is(err, idem.ErrFailed) {
		return connect.NewError(connect.CodeFailedPrecondition, err)
	}
	return err
}

func cloneUnlessEmpty(header http.Header) http.Header {
	if len(header) == 0 {
		return nil
	}
	return header.Clone()
}

// callMetadata returns the header and trailer that connect sends with any answer to the call.
func callMetadata(ctx context.Context) (header, trailer http.Header) {
	if info, ok := connect.CallInfoForHandlerContext(ctx); ok {
		return info.ResponseHeader(), info.ResponseTrailer()
	}
	return http.Header{}, http.Header{}
}

// send sets the call's metadata, and returns its answer to connect.
func (h *handler) send(ctx context.Context, answer rpc.Answer) (connect.AnyResponse, error) {
	r := answer.Instead
	if r == nil && answer.Marks == nil {
		return h.reply, h.err
	}
	header, trailer := callMetadata(ctx)
	switch {
	case r == nil && h.err == nil: // the handler's own response or error may be shared, so it is not written to
		addMetadata(header, answer.Marks)
	case r == nil:
		addMetadata(trailer, answer.Marks)
	case r.IsError():
		coded := errorOf(r.Status)
		addMetadata(header, r.Header)
		addMetadata(trailer, r.Trailer)
		addMetadata(coded.Meta(), r.ErrorMeta)
		addMetadata(coded.Meta(), answer.Marks)
		return nil, coded
	default:
		reply := replay{connect.NewResponse(&struct{}{}), r.Message}
		addMetadata(reply.Header(), r.Header)
		addMetadata(reply.Header(), answer.Marks)
		addMetadata(reply.Trailer(), r.Trailer)
		return reply, nil
	}
	return h.reply, h.err
}

// A replay is a response whose message has a type that is known only at run
// time, which connect.NewResponse cannot make.
type replay struct {
	connect.AnyResponse
	message proto.Message
}

func (r replay) Any() any { return r.message }
