package idemgrpc

import (
	"context"
	"errors"
	"sync"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc/internal/rpc"
)

// ServerOptions returns the options for grpc.NewServer that chain both of ServerInterceptors.
// Put them after those that authenticate and authorise, since a replay skips all that follows.
func ServerOptions(store idem.Store, opts Options) ([]grpc.ServerOption, error) {
	unary, stream, err := ServerInterceptors(store, opts)
	if err != nil {
		return nil, err
	}
	return []grpc.ServerOption{grpc.ChainUnaryInterceptor(unary), grpc.ChainStreamInterceptor(stream)}, nil
}

// ServerInterceptors is for those who build their own chains. The first runs a handler at most once
// for each scope and key, and gives retries the first answer. The second refuses a stream that has
// a key. They come together because, without it, such a stream would run again on each retry.
func ServerInterceptors(store idem.Store, opts Options) (grpc.UnaryServerInterceptor, grpc.StreamServerInterceptor, error) {
	guard, err := rpc.NewGuard(store, opts)
	if err != nil {
		return nil, nil, err
	}
	unary := func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		h := &handler{next: next, req: req, held: heldStream{method: info.FullMethod}}
		return h.send(ctx, guard.Unary(ctx, rpc.Incoming{Method: info.FullMethod, Metadata: incoming(ctx), Request: req}, h))
	}
	stream := func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		answer := guard.Stream(rpc.Incoming{Method: info.FullMethod, Metadata: incoming(stream.Context())})
		if answer.Instead == nil {
			return next(server, stream)
		}
		stream.SetTrailer(answer.Marks)
		return status.ErrorProto(answer.Instead.Status)
	}
	return unary, stream, nil
}

func incoming(ctx context.Context) rpc.Lookup {
	return func(name string) []string { return metadata.ValueFromIncomingContext(ctx, name) }
}

// A handler is the rest of one call's chain, and what that has answered.
type handler struct {
	next            grpc.UnaryHandler
	req, reply      any
	err             error
	held            heldStream
	header, trailer metadata.MD
}

func (h *handler) Pass(ctx context.Context) {
	h.reply, h.err = h.next(ctx, h.req)
	h.err = withoutVerdict(h.err)
}

func (h *handler) Record(ctx context.Context) (rpc.Response, error) {
	reply, err := h.next(grpc.NewContextWithServerTransportStream(ctx, &h.held), h.req)
	h.reply, h.err = reply, withoutVerdict(err)
	h.header, h.trailer = h.held.end()
	resp := rpc.Response{Status: statusOf(h.err), Header: h.header, Trailer: h.trailer}
	if err == nil {
		resp.Message, _ = reply.(proto.Message)
	}
	return resp, err
}

// send sets the call's metadata, and returns its answer to grpc-go.
func (h *handler) send(ctx context.Context, answer rpc.Answer) (any, error) {
	if r := answer.Instead; r != nil {
		h.reply, h.err = r.Message, status.ErrorProto(r.Status)
		h.header, h.trailer = r.Header, metadata.Join(r.Trailer, r.ErrorMeta)
	}
	// These fail only if the client is gone, or an outer interceptor has sent the header.
	_ = grpc.SetHeader(ctx, h.header)
	_ = grpc.SetTrailer(ctx, h.trailer)
	if h.err != nil || grpc.SetHeader(ctx, answer.Marks) != nil {
		_ = grpc.SetTrailer(ctx, answer.Marks)
	}
	return h.reply, h.err
}

// withoutVerdict returns the status inside an error from Attempt.Fail, Release or Void.
// grpc-go would find its code too, but send the text of the whole chain.
func withoutVerdict(err error) error {
	if !idem.HasVerdict(err) {
		return err
	}
	var inner interface{ GRPCStatus() *status.Status }
	switch {
	case errors.As(err, &inner) && inner.GRPCStatus().Code() != codes.OK:
		return inner.GRPCStatus().Err()
	case errors.Is(err, idem.ErrFailed):
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	return err
}

// statusOf returns the status that grpc-go sends for err, or nil if that is nil.
func statusOf(err error) *spb.Status {
	if err == nil {
		return nil
	}
	st, ok := status.FromError(err)
	if !ok || st.Code() == codes.OK { // an error is never a success
		st = status.FromContextError(err)
	}
	return st.Proto()
}

// A heldStream collects the handler's metadata, apart from that of outer interceptors.
// It sends nothing, since no part of an answer may leave before that is stored.
type heldStream struct {
	method string

	mu              sync.Mutex
	header, trailer metadata.MD
	headerSent      bool // as the handler sees it
}

var errHeaderSent = status.Error(codes.Internal, "idemgrpc: the header has already been sent")

func (s *heldStream) Method() string                  { return s.method }
func (s *heldStream) SetHeader(md metadata.MD) error  { return s.addHeader(md, false) }
func (s *heldStream) SendHeader(md metadata.MD) error { return s.addHeader(md, true) }

func (s *heldStream) addHeader(md metadata.MD, send bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.headerSent {
		return errHeaderSent
	}
	s.header, s.headerSent = metadata.Join(s.header, md), send
	return nil
}

func (s *heldStream) SetTrailer(md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trailer = metadata.Join(s.trailer, md)
	return nil
}

// end returns the metadata. Join makes new maps, so a late call cannot change them.
func (s *heldStream) end() (header, trailer metadata.MD) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.headerSent = true
	return s.header, s.trailer
}
