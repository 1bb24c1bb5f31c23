package idemgrpc

import (
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/idemkv/idemkv/idemgrpc/internal/rpc"
)

// DialOptions returns the options for grpc.NewClient that give each unary call a key, unless
// it has one. Put them before any interceptor that retries, or each try would get its own.
// The retries of a service config happen below all interceptors.
//
// In a guarded handler, they also tell the server's interceptor that a call may have acted.
func DialOptions(opts ClientOptions) ([]grpc.DialOption, error) {
	keys, err := rpc.NewClient(opts)
	if err != nil {
		return nil, err
	}
	c := client{keys}
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(c.unary), grpc.WithChainStreamInterceptor(c.stream), grpc.WithStatsHandler(tryCounter{}),
	}, nil
}

type client struct{ keys *rpc.Client }

func (c client) unary(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	md, _ := metadata.FromOutgoingContext(ctx) // a copy
	ctx, send, refusal := c.keys.Begin(ctx, rpc.Outgoing{Method: method, Metadata: md.Get, Request: req})
	if refusal != nil {
		return status.ErrorProto(refusal)
	}
	if send.Key != "" {
		if md == nil {
			md = metadata.MD{}
		}
		md.Delete(rpc.MetadataKeyAlias)
		md.Set(MetadataKey, send.Key)
		ctx = metadata.NewOutgoingContext(ctx, md)
	}
	var header, trailer metadata.MD
	if send.WantsMetadata() {
		opts = append(slices.Clip(opts), grpc.Header(&header), grpc.Trailer(&trailer))
	}
	err := next(ctx, method, req, reply, conn, opts...)
	send.End(statusOf(err), func(name string) []string { return slices.Concat(header[name], trailer[name]) })
	return err
}

func (c client) stream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if refusal := c.keys.Stream(ctx, rpc.Outgoing{Method: method}); refusal != nil {
		return nil, status.ErrorProto(refusal)
	}
	return next(ctx, desc, conn, method, opts...)
}

// A tryCounter sees each try of a call, which an interceptor does not.
type tryCounter struct{}

func (tryCounter) HandleRPC(ctx context.Context, event stats.RPCStats) {
	switch event.(type) {
	case *stats.Begin:
		if send := rpc.SendFrom(ctx); send != nil {
			send.Watch()
		}
	case *stats.OutHeader:
		if send := rpc.SendFrom(ctx); send != nil {
			send.Try()
		}
	}
}

func (tryCounter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (tryCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (tryCounter) HandleConn(context.Context, stats.ConnStats)                       {}
