package idemgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"connectrpc.com/connect"
	"github.com/bufbuild/protocompile"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc"
	"github.com/idemkv/idemkv/idemgrpc/idemconnect"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
	"github.com/idemkv/idemkv/memstore"
)

func TestReplayKeepsTheHandlersAnswer(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		for _, err := range []error{nil, s.error(codes.FailedPrecondition, &errdetails.ErrorInfo{Reason: "DECLINED"}, &paypb.Item{Id: "i"})} {
			r := s.start(t, idemgrpc.Options{})
			r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
				s.setMetadata(ctx,
					metadata.MD{"shared": {"a", "b"}, "proof-bin": {"\x00\xff"}, "authorization": {"secret"}, "x-auth-token-bin": {"secret"}},
					metadata.MD{"fee": {"30"}, "x-trace-id": {"secret"}})
				return &paypb.Receipt{Id: "ch_1"}, err
			})
			first, retry := r.charge("k", "tag", "one", "x-request-id", "first"), r.charge("k", "tag", "two")
			r.requireRuns(1)
			requireSame(t, first.receipt, retry.receipt)
			requireSame(t, first.status.Proto(), retry.status.Proto())
			for tag, a := range map[string]answer{"one": first, "two": retry} {
				require.Equal(t, []string{tag, "a", "b"}, a.header["shared"])
				require.Equal(t, []string{"\x00\xff"}, a.header["proof-bin"])
				require.Equal(t, []string{"30"}, a.trailer["fee"])
				require.Equal(t, []string{tag}, a.trailer["outer-trailer"])
			}
			require.Equal(t, "secret", first.mark("authorization"))
			require.NotContains(t, string(r.record("k").Result.Body), "secret")
			require.False(t, first.replayed())
			require.True(t, retry.replayed())
			require.Equal(t, "first", retry.mark(idemgrpc.MetadataOriginalRequestID))
			require.NotEmpty(t, retry.mark(idemgrpc.MetadataExpires))
		}
	})
}

func TestReplayKeepsMetadataOfConnectsOwnTypes(t *testing.T) {
	store := newStore(t, memstore.Options{})
	guard, err := idemconnect.NewServerInterceptor(store, idemconnect.Options{Scope: func(context.Context) string { return merchant }})
	require.NoError(t, err)
	addr := listenHTTP(t, connect.NewUnaryHandler(charge, func(_ context.Context, req *connectRequest) (*connect.Response[paypb.Receipt], error) {
		resp, refusal := connect.NewResponse(&paypb.Receipt{}), connect.NewError(connect.CodeInvalidArgument, errors.New("no"))
		switch req.Header().Get(idemgrpc.MetadataKey) {
		case "ok":
			resp.Header().Set("Fee", "1")
			resp.Trailer().Set("Fee", "2")
			return resp, nil
		case "relayed":
			refusal = connect.NewWireError(connect.CodeInvalidArgument, errors.New("no"))
		}
		refusal.Meta().Set("Fee", "3")
		return nil, refusal
	}, connect.WithInterceptors(guard)))
	r := &rig{t: t, plain: stacks[3].dial(t, addr, nil)}
	for key, want := range map[string][2][]string{"ok": {{"1"}, {"2"}}, "refused": {nil, {"3"}}, "relayed": {}} {
		for range 2 {
			a := r.charge(key)
			require.Equal(t, want, [2][]string{a.header["fee"], a.trailer["fee"]}, key)
		}
	}
}

func TestSendHeaderWaitsForTheStore(t *testing.T) {
	r := stacks[0].start(t, idemgrpc.Options{})
	r.handle(func(ctx context.Context, _ *paypb.ChargeRequest) (*paypb.Receipt, error) {
		assert.NoError(t, grpc.SendHeader(ctx, metadata.Pairs("fee", "30")))
		assert.Error(t, grpc.SetHeader(ctx, metadata.Pairs("fee", "31")))
		method, _ := grpc.Method(ctx)
		return &paypb.Receipt{Id: method}, nil
	})
	for range 2 {
		a := r.charge("k")
		require.Equal(t, []string{"30"}, a.header["fee"])
		require.Equal(t, charge, a.receipt.Id)
	}
}

// A new server has never seen a response, and may speak another protocol and codec.
func TestReplayInAnotherProcess(t *testing.T) {
	store := newStore(t, memstore.Options{})
	req := order()
	req.Labels, req.Source = map[string]string{"a": "1", "b": "2", "c": "3"}, &paypb.ChargeRequest_Card{Card: "visa"}
	receipt := &paypb.Receipt{Id: "ch_1"}
	receipt.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 99, protowire.VarintType), 7))
	r := stacks[0].startOn(t, store, idemgrpc.Options{})
	r.handle(func(context.Context, *paypb.ChargeRequest) (*paypb.Receipt, error) { return receipt, nil })
	require.NoError(t, r.send(charge, req, "k").err)

	store, err := store.Reopen(memstore.Options{})
	require.NoError(t, err)
	defer store.Close()
	for _, s := range stacks {
		r := s.startOn(t, store, idemgrpc.Options{})
		a := r.send(charge, req, "k")
		require.Equal(t, "ch_1", a.receipt.GetId(), s.name)
		if s.name != "connect-json" {
			requireSame(t, receipt, a.receipt)
		}
		r.requireRuns(0)
	}
}

func TestResultsOfOperators(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := s.start(t, idemgrpc.Options{})
		r.failWith(s.error(codes.Internal), nil)
		n := 0
		settle := func(kind idem.UpdateKind, resultType, body string) answer {
			n++
			key := fmt.Sprint(n)
			r.charge(key)
			_, err := idem.Resolve(t.Context(), r.store, r.record(key), func(context.Context, idem.Record) (idem.Update, error) {
				return idem.Update{Kind: kind, Result: idem.Result{Type: resultType, Body: []byte(body)}}, nil
			})
			require.NoError(t, err)
			return r.charge(key)
		}
		requireSame(t, &paypb.Receipt{Id: "ch_9", Amount: 5}, settle(idem.Complete, "", `{"id": "ch_9", "amount": 5}`).receipt)
		for _, res := range [][2]string{{idem.JSONType, `{"amuont": 5}`}, {"", ""}, {"", "paid"}, {"idemgrpc/2", "x"}, {idemgrpc.ResultType, "x"}} {
			requireRefusal(t, settle(idem.Complete, res[0], res[1]), codes.AlreadyExists, idemgrpc.ReasonResultUnavailable)
		}
		a := settle(idem.Fail, "", `{"code": 11, "message": "over the limit"}`)
		require.Equal(t, codes.OutOfRange, a.code())
		require.Equal(t, "over the limit", a.status.Message())
		for body, details := range map[string]int{`{"error": "declined"}`: 1, `{}`: 1, ``: 0} {
			a = settle(idem.Fail, "", body)
			require.Equal(t, codes.FailedPrecondition, a.code())
			require.Len(t, a.status.Details(), details)
		}
		r.requireRuns(n)
	})
}

func TestDynamicMessages(t *testing.T) {
	const method = "/dyn.Bank/Pay"
	source := map[string]string{"dyn.proto": `syntax = "proto3"; package dyn; message M { string id = 1; } service Bank { rpc Pay(M) returns (M); }`}
	compiler := protocompile.Compiler{Resolver: &protocompile.SourceResolver{Accessor: protocompile.SourceAccessorFromMap(source)}}
	compiled, err := compiler.Compile(t.Context(), "dyn.proto")
	require.NoError(t, err)
	files := new(protoregistry.Files)
	require.NoError(t, files.RegisterFile(compiled[0]))
	schema := compiled[0].Services().Get(0).Methods().Get(0)
	scope := func(context.Context) string { return merchant }
	pay := func(req *dynamicpb.Message) *dynamicpb.Message {
		req.Set(schema.Input().Fields().Get(0), protoreflect.ValueOfString("paid"))
		return req
	}
	serveGRPC := func(files *protoregistry.Files) string {
		guard, err := idemgrpc.ServerOptions(newStore(t, memstore.Options{}), idemgrpc.Options{Scope: scope, Files: files})
		require.NoError(t, err)
		server := grpc.NewServer(guard...)
		server.RegisterService(&grpc.ServiceDesc{ServiceName: "dyn.Bank", Methods: []grpc.MethodDesc{{
			MethodName: "Pay",
			Handler: func(_ any, ctx context.Context, decode func(any) error, next grpc.UnaryServerInterceptor) (any, error) {
				req := dynamicpb.NewMessage(schema.Input())
				if err := decode(req); err != nil {
					return nil, err
				}
				return next(ctx, req, &grpc.UnaryServerInfo{FullMethod: method}, func(context.Context, any) (any, error) { return pay(req), nil })
			},
		}}}, nil)
		return listenGRPC(t, server)
	}
	guard, err := idemconnect.NewServerInterceptor(newStore(t, memstore.Options{}), idemconnect.Options{Scope: scope})
	require.NoError(t, err)
	viaConnect := listenHTTP(t, connect.NewUnaryHandlerSimple(method,
		func(_ context.Context, req *dynamicpb.Message) (*dynamicpb.Message, error) { return pay(req), nil },
		connect.WithSchema(schema), connect.WithInterceptors(guard),
		connect.WithRequestInitializer(func(_ connect.Spec, m any) error {
			*m.(*dynamicpb.Message) = *dynamicpb.NewMessage(schema.Input())
			return nil
		})))

	send := func(addr string) answer {
		return (&rig{t: t, plain: stacks[0].dial(t, addr, nil)}).send(method, order(), "k")
	}
	for _, addr := range []string{serveGRPC(files), viaConnect} {
		first, retry := send(addr), send(addr)
		require.Equal(t, "paid", first.receipt.Id)
		require.True(t, retry.replayed())
		requireSame(t, first.receipt, retry.receipt)
	}
	requireRefusal(t, send(serveGRPC(nil)), codes.Internal, idemgrpc.ReasonMisconfigured)
}
