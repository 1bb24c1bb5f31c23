package idemgrpc_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc"
	"github.com/idemkv/idemkv/idemgrpc/idemconnect"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb/paypbconnect"
	"github.com/idemkv/idemkv/memstore"
)

const (
	charge = paypb.Payments_Charge_FullMethodName
	refund = paypb.Payments_Refund_FullMethodName
	quote  = paypb.Payments_Quote_FullMethodName

	merchant = "merchant-42"
)

// A stack is a client and a server.
type stack struct {
	name          string
	connectServer bool
	connectClient []connect.ClientOption // nil for grpc-go's
}

var stacks = []stack{
	{"grpc-go", false, nil},
	{"connect", true, []connect.ClientOption{}},
	{"connect-json", true, []connect.ClientOption{connect.WithProtoJSON()}},
	{"grpc-go-to-connect", true, nil},
	{"connect-to-grpc-go", false, []connect.ClientOption{connect.WithGRPC()}},
}

func onEachStack(t *testing.T, test func(*testing.T, stack)) {
	t.Parallel()
	for _, s := range stacks {
		t.Run(s.name, func(t *testing.T) { t.Parallel(); test(t, s) })
	}
}

type handlerFunc func(ctx context.Context, req *paypb.ChargeRequest) (*paypb.Receipt, error)

// A rig is a guarded server on loopback, and a client for it.
type rig struct {
	stack
	t       *testing.T
	store   idem.Store
	addr    string
	runs    atomic.Int32
	handler atomic.Pointer[handlerFunc]
	// returned counts the calls that have left the interceptor.
	returned atomic.Int32
	plain    *client // without our interceptors
}

func newStore(t testing.TB, opts memstore.Options) *memstore.Store {
	store, err := memstore.New(opts)
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	return store
}

type merchantKey struct{}

func merchantOf(ctx context.Context) string { return ctx.Value(merchantKey{}).(string) }

// authenticate believes the caller's "merchant" metadata.
func authenticate(ctx context.Context, claimed []string) context.Context {
	return context.WithValue(ctx, merchantKey{}, append(claimed, merchant)[0])
}

func (s stack) start(t *testing.T, opts idemgrpc.Options) *rig {
	return s.startOn(t, newStore(t, memstore.Options{}), opts)
}

func (s stack) startOn(t *testing.T, store idem.Store, opts idemgrpc.Options) *rig {
	r := &rig{stack: s, t: t, store: store}
	r.handle(func(_ context.Context, req *paypb.ChargeRequest) (*paypb.Receipt, error) {
		return &paypb.Receipt{Id: "ch_" + strings.Repeat("1", int(r.runs.Load())), Amount: req.Amount}, nil
	})
	opts.Scope = merchantOf
	if s.connectServer {
		r.addr = r.serveConnect(opts)
	} else {
		r.addr = r.serveGRPC(opts)
	}
	r.plain = s.dial(t, r.addr, nil)
	return r
}

func (r *rig) handle(h handlerFunc) { r.handler.Store(&h) }

func (r *rig) run(ctx context.Context, req *paypb.ChargeRequest) (*paypb.Receipt, error) {
	r.runs.Add(1)
	return (*r.handler.Load())(ctx, req)
}

// The outer interceptor of either library authenticates, sets metadata, recovers, and checks the reply's type.
func (r *rig) serveGRPC(opts idemgrpc.Options) string {
	outer := func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (reply any, err error) {
		defer r.afterCall(&err)
		if tag := metadata.ValueFromIncomingContext(ctx, "tag"); tag != nil {
			r.setMetadata(ctx, metadata.MD{"shared": tag}, metadata.MD{"outer-trailer": tag})
		}
		reply, err = next(authenticate(ctx, metadata.ValueFromIncomingContext(ctx, "merchant")), req)
		if err == nil && info.FullMethod == charge {
			_ = reply.(*paypb.Receipt)
		}
		return reply, err
	}
	guard, err := idemgrpc.ServerOptions(r.store, opts)
	require.NoError(r.t, err)
	server := grpc.NewServer(append([]grpc.ServerOption{grpc.ChainUnaryInterceptor(outer)}, guard...)...)
	paypb.RegisterPaymentsServer(server, grpcService{run: r.run})
	reflection.Register(server)
	return listenGRPC(r.t, server)
}

func (r *rig) serveConnect(opts idemgrpc.Options) string {
	outer := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (reply connect.AnyResponse, err error) {
			defer r.afterCall(&err)
			if tag := req.Header().Values("tag"); tag != nil {
				r.setMetadata(ctx, metadata.MD{"shared": tag}, metadata.MD{"outer-trailer": tag})
			}
			reply, err = next(authenticate(ctx, req.Header().Values("merchant")), req)
			if err == nil && req.Spec().Procedure == charge {
				_ = reply.Any().(*paypb.Receipt)
			}
			return reply, err
		}
	})
	same := idemconnect.Options{
		Scope: opts.Scope, Methods: opts.Methods, RequireKey: opts.RequireKey, KeyOnly: opts.KeyOnly, IgnoreFields: opts.IgnoreFields,
		Normalize: opts.Normalize, FingerprintMetadata: opts.FingerprintMetadata, Reference: opts.Reference, RequestID: opts.RequestID,
		Wait: opts.Wait, MaxRunTime: opts.MaxRunTime, Retention: opts.Retention, Lease: opts.Lease, Reconcile: opts.Reconcile,
		ReconcileAfter: opts.ReconcileAfter, SafeToRerun: opts.SafeToRerun, Resume: opts.Resume, Logger: opts.Logger,
	}
	if opts.Outcome != nil {
		same.Outcome = func(code connect.Code) idem.UpdateKind { return opts.Outcome(codes.Code(code)) }
	}
	guard, err := idemconnect.NewServerInterceptor(r.store, same)
	require.NoError(r.t, err)
	_, handler := paypbconnect.NewPaymentsHandler(connectService{r.run}, connect.WithInterceptors(outer, guard))
	return listenHTTP(r.t, handler)
}

func (r *rig) afterCall(err *error) {
	if recover() != nil {
		*err = r.error(codes.Internal)
	}
	r.returned.Add(1)
}

func listenGRPC(t testing.TB, server *grpc.Server) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

func listenHTTP(t testing.TB, handler http.Handler) string {
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// error returns a status in the form of the server's library.
func (s stack) error(code codes.Code, details ...proto.Message) error {
	st := &spb.Status{Code: int32(code), Message: "from the handler"}
	coded := connect.NewError(connect.Code(code), errors.New(st.Message))
	for _, detail := range details {
		packed, _ := anypb.New(detail)
		wrapped, _ := connect.NewErrorDetail(detail)
		st.Details = append(st.Details, packed)
		coded.AddDetail(wrapped)
	}
	if s.connectServer {
		return coded
	}
	return status.ErrorProto(st)
}

func (s stack) setMetadata(ctx context.Context, header, trailer metadata.MD) {
	if info, ok := connect.CallInfoForHandlerContext(ctx); ok {
		toHTTP(info.ResponseHeader(), header)
		toHTTP(info.ResponseTrailer(), trailer)
		return
	}
	_, _ = grpc.SetHeader(ctx, header), grpc.SetTrailer(ctx, trailer)
}

func toHTTP(header http.Header, md metadata.MD) {
	for name, values := range md {
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				value = connect.EncodeBinaryHeader([]byte(value))
			}
			header.Add(name, value)
		}
	}
}

func fromHTTP(header http.Header) metadata.MD {
	md := metadata.MD{}
	for name, values := range header {
		for _, value := range values {
			if strings.HasSuffix(name, "-Bin") {
				raw, _ := connect.DecodeBinaryHeader(value)
				value = string(raw)
			}
			md.Append(name, value)
		}
	}
	return md
}

type grpcService struct {
	paypb.UnimplementedPaymentsServer
	run handlerFunc
}

func (s grpcService) Charge(ctx context.Context, req *paypb.ChargeRequest) (*paypb.Receipt, error) {
	return s.run(ctx, req)
}

func (s grpcService) Quote(ctx context.Context, req *paypb.ChargeRequest) (*paypb.Receipt, error) {
	return s.run(ctx, req)
}

func (s grpcService) Refund(ctx context.Context, req *paypb.ChargeRequest) (*paypb.Item, error) {
	_, err := s.run(ctx, req)
	return &paypb.Item{}, err
}

func (s grpcService) ChargeInParts(req *paypb.ChargeRequest, stream grpc.ServerStreamingServer[paypb.Receipt]) error {
	receipt, _ := s.run(stream.Context(), req)
	return stream.Send(receipt)
}

type connectService struct{ run handlerFunc }

type connectRequest = connect.Request[paypb.ChargeRequest]

func (s connectService) Charge(ctx context.Context, req *connectRequest) (*connect.Response[paypb.Receipt], error) {
	receipt, err := s.run(ctx, req.Msg)
	return connect.NewResponse(receipt), err
}

func (s connectService) Quote(ctx context.Context, req *connectRequest) (*connect.Response[paypb.Receipt], error) {
	return s.Charge(ctx, req)
}

func (s connectService) Refund(ctx context.Context, req *connectRequest) (*connect.Response[paypb.Item], error) {
	_, err := s.run(ctx, req.Msg)
	return connect.NewResponse(&paypb.Item{}), err
}

func (s connectService) ChargeInParts(ctx context.Context, req *connectRequest, stream *connect.ServerStream[paypb.Receipt]) error {
	receipt, _ := s.run(ctx, req.Msg)
	return stream.Send(receipt)
}

// A client is either library's.
type client struct {
	conn *grpc.ClientConn

	http *http.Client
	url  string
	opts []connect.ClientOption
}

// dial returns a client, which has our interceptors unless opts is nil.
func (s stack) dial(t testing.TB, addr string, opts *idemgrpc.ClientOptions, extra ...grpc.DialOption) *client {
	if s.connectClient == nil {
		if opts != nil {
			keys, err := idemgrpc.DialOptions(*opts)
			require.NoError(t, err)
			extra = append(keys, extra...)
		}
		conn, err := grpc.NewClient("passthrough:///"+addr, append(extra, grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return &client{conn: conn}
	}
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetHTTP1(s.connectServer)
	transport.Protocols.SetUnencryptedHTTP2(!s.connectServer)
	t.Cleanup(transport.CloseIdleConnections)
	c := &client{http: &http.Client{Transport: transport}, url: "http://" + addr, opts: s.connectClient}
	if opts != nil {
		keys, err := idemconnect.NewClientInterceptor(*opts)
		require.NoError(t, err)
		c.opts = append([]connect.ClientOption{connect.WithInterceptors(keys)}, c.opts...)
	}
	return c
}

// An answer is what either client got.
type answer struct {
	receipt         *paypb.Receipt
	status          *status.Status
	err             error
	header, trailer metadata.MD // connect's client joins them for an error, and then both have all
}

func (a answer) code() codes.Code        { return a.status.Code() }
func (a answer) reason() idemgrpc.Reason { return idemgrpc.ReasonOf(a.status.Err()) }

func (a answer) mark(name string) string {
	return append(append(a.header.Get(name), a.trailer.Get(name)...), "")[0]
}

func (a answer) replayed() bool { return a.mark(idemgrpc.MetadataReplayed) == "true" }

func (a answer) facts() map[string]string {
	return a.status.Details()[0].(*errdetails.ErrorInfo).GetMetadata()
}

func (c *client) call(ctx context.Context, method string, req *paypb.ChargeRequest, pairs ...string) (a answer) {
	if c.conn != nil {
		a.receipt = new(paypb.Receipt)
		a.err = c.conn.Invoke(metadata.AppendToOutgoingContext(ctx, pairs...), method, req, a.receipt, grpc.Header(&a.header), grpc.Trailer(&a.trailer))
		a.status = status.Convert(a.err)
		return a
	}
	request, payments := connect.NewRequest(req), paypbconnect.NewPaymentsClient(c.http, c.url, c.opts...)
	toHTTP(request.Header(), metadata.Pairs(pairs...))
	var resp *connect.Response[paypb.Receipt]
	switch method {
	case charge:
		resp, a.err = payments.Charge(ctx, request)
	case quote:
		resp, a.err = payments.Quote(ctx, request)
	case refund:
		_, a.err = payments.Refund(ctx, request)
	}
	if resp != nil {
		a.receipt, a.header, a.trailer = resp.Msg, fromHTTP(resp.Header()), fromHTTP(resp.Trailer())
	}
	return a.withConnectError()
}

func (a answer) withConnectError() answer {
	if coded, ok := errors.AsType[*connect.Error](a.err); ok {
		st := &spb.Status{Code: int32(coded.Code()), Message: coded.Message()}
		for _, detail := range coded.Details() {
			st.Details = append(st.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
		}
		a.status, a.header, a.trailer = status.FromProto(st), fromHTTP(coded.Meta()), fromHTTP(coded.Meta())
	}
	return a
}

// stream returns how a call of the streaming method starts.
func (c *client) stream(ctx context.Context, pairs ...string) answer {
	if c.conn != nil {
		stream, err := paypb.NewPaymentsClient(c.conn).ChargeInParts(metadata.AppendToOutgoingContext(ctx, pairs...), order())
		if err == nil {
			_, err = stream.Recv()
		}
		return answer{err: err, status: status.Convert(err)}
	}
	request := connect.NewRequest(order())
	toHTTP(request.Header(), metadata.Pairs(pairs...))
	stream, err := paypbconnect.NewPaymentsClient(c.http, c.url, c.opts...).ChargeInParts(ctx, request)
	if err == nil {
		defer stream.Close()
		stream.Receive()
		err = stream.Err()
	}
	return answer{err: err}.withConnectError()
}

func order() *paypb.ChargeRequest { return &paypb.ChargeRequest{Order: "order-981", Amount: 1200} }

// charge sends the usual order with a key.
func (r *rig) charge(key string, pairs ...string) answer {
	return r.send(charge, order(), key, pairs...)
}

func (r *rig) send(method string, req *paypb.ChargeRequest, key string, pairs ...string) answer {
	return r.plain.call(r.t.Context(), method, req, append(pairs, idemgrpc.MetadataKey, key)...)
}

func (r *rig) record(key string) idem.Record {
	rec, err := r.store.Get(r.t.Context(), merchant, key)
	if !errors.Is(err, idem.ErrNotFound) {
		require.NoError(r.t, err)
	}
	return rec
}

// failWith makes the handler call before, unless that is nil, and then return err.
func (r *rig) failWith(err error, before func(context.Context)) {
	r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
		if before != nil {
			before(ctx)
		}
		return nil, err
	})
}

func (r *rig) requireRuns(want int) {
	r.t.Helper()
	require.EqualValues(r.t, want, r.runs.Load(), "runs of the handler")
}

func (r *rig) requireState(key string, want idem.State) {
	r.t.Helper()
	require.Equal(r.t, want.String(), r.record(key).State.String(), "the state of %s", key)
}

func requireRefusal(t *testing.T, a answer, code codes.Code, reason idemgrpc.Reason) {
	t.Helper()
	require.Equal(t, reason, a.reason(), "%v", a.err)
	require.Equal(t, code, a.code())
}

func requireSame(t *testing.T, want, got proto.Message) {
	t.Helper()
	require.True(t, proto.Equal(want, got), "want %v\n got %v", want, got)
}
