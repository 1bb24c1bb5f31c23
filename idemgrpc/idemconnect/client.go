package idemconnect

import (
	"context"
	"maps"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strings"

	"connectrpc.com/connect"
	spb "google.golang.org/genproto/googleapis/rpc/status"

	"github.com/idemkv/idemkv/idemgrpc/internal/rpc"
)

// NewClientInterceptor returns an interceptor that gives each unary call a key, unless it
// has one. Put it before any interceptor that retries, or each try would get its own.
//
// In a guarded handler, it also tells the server's interceptor that a call may have acted.
func NewClientInterceptor(opts ClientOptions) (connect.Interceptor, error) {
	keys, err := rpc.NewClient(opts)
	if err != nil {
		return nil, err
	}
	return client{keys}, nil
}

type client struct{ keys *rpc.Client }

func (c client) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		spec := req.Spec()
		if !spec.IsClient {
			return nil, wrongSide("NewClientInterceptor")
		}
		ctx, send, refusal := c.keys.Begin(ctx, rpc.Outgoing{
			Method: spec.Procedure, Schema: schemaOf(spec), Metadata: lookup(req.Header()), Request: req.Any(),
		})
		if refusal != nil {
			return nil, errorOf(refusal)
		}
		if send.Key != "" {
			req = withKey(req, send.Key)
		}
		if send.WantsTries() {
			ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
				GetConn: func(string) { send.Watch() },
				GotConn: func(httptrace.GotConnInfo) { send.Try() },
			})
		}
		reply, err := next(ctx, req)
		// If connect-go cannot decode a success, it reports invalid_argument, which would fail the caller's key.
		if err != nil && !connect.IsWireError(err) && connect.CodeOf(err) == connect.CodeInvalidArgument && send.MayHaveArrived() {
			err = connect.NewError(connect.CodeInternal, err)
		}
		answer := statusOf(err)
		if err != nil && !connect.IsWireError(err) { // it comes without the metadata that could say that the server has acted
			answer = &spb.Status{Code: int32(connect.CodeUnknown)}
		}
		send.End(answer, func(name string) []string { return answerMetadata(reply, err, name) })
		return reply, err
	}
}

func answerMetadata(reply connect.AnyResponse, err error, name string) []string {
	switch {
	case err == nil:
		return slices.Concat(reply.Header().Values(name), reply.Trailer().Values(name))
	case connect.IsWireError(err):
		return asError(err).Meta().Values(name)
	}
	return nil
}

// A keyedRequest has a header of its own. A key that stayed in the caller's
// request would go out again if that were used for another operation.
type keyedRequest struct {
	connect.AnyRequest
	header http.Header
}

func (r keyedRequest) Header() http.Header { return r.header }

func withKey(req connect.AnyRequest, key string) keyedRequest {
	header := req.Header().Clone()
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		return strings.EqualFold(name, MetadataKey) || strings.EqualFold(name, rpc.MetadataKeyAlias)
	})
	// The name stays in lower case. Under its canonical spelling, net/http would silently resend
	// the call when a reused connection dies, also to a server that ignores keys.
	header[MetadataKey] = []string{key}
	return keyedRequest{req, header}
}

func (c client) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return func(ctx context.Context, spec connect.Spec) connect.StreamingClientConn {
		if refusal := c.keys.Stream(ctx, rpc.Outgoing{Method: spec.Procedure, Schema: schemaOf(spec)}); refusal != nil {
			return &refusedStream{spec, errorOf(refusal), http.Header{}}
		}
		return next(ctx, spec)
	}
}

func (client) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return next
}

// A refusedStream sends nothing, and fails with err.
type refusedStream struct {
	spec   connect.Spec
	err    error
	header http.Header
}

func (s *refusedStream) Spec() connect.Spec           { return s.spec }
func (s *refusedStream) Peer() connect.Peer           { return connect.Peer{} }
func (s *refusedStream) Send(any) error               { return s.err }
func (s *refusedStream) Receive(any) error            { return s.err }
func (s *refusedStream) RequestHeader() http.Header   { return s.header }
func (s *refusedStream) ResponseHeader() http.Header  { return http.Header{} }
func (s *refusedStream) ResponseTrailer() http.Header { return http.Header{} }
func (s *refusedStream) CloseRequest() error          { return nil }
func (s *refusedStream) CloseResponse() error         { return nil }
