package idemgrpc_test

import (
	"context"
	"fmt"
	"net/http"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemgrpc"
	"github.com/idemkv/idemkv/idemgrpc/idemconnect"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb/paypbconnect"
	"github.com/idemkv/idemkv/internal/workload"
)

const (
	benchConnections = 256
	benchTurns       = 6
)

// A sender sends one request with a key.
type sender func(ctx context.Context, req *paypb.ChargeRequest, key string) (*paypb.Receipt, error)

// A benchTarget starts a server, which is guarded unless store is nil, and returns what opens a connection to it.
type benchTarget func(b *testing.B, store idemkv.Store, h handlerFunc) (dial func() sender)

func benchScope(context.Context) string { return merchant }

func grpcTarget(b *testing.B, store idemkv.Store, h handlerFunc) func() sender {
	var opts []grpc.ServerOption
	if store != nil {
		var err error
		opts, err = idemgrpc.ServerOptions(store, idemgrpc.Options{Scope: benchScope})
		require.NoError(b, err)
	}
	server := grpc.NewServer(opts...)
	paypb.RegisterPaymentsServer(server, grpcService{run: h})
	addr := listenGRPC(b, server)
	return func() sender {
		payments := paypb.NewPaymentsClient(stacks[0].dial(b, addr, nil).conn)
		return func(ctx context.Context, req *paypb.ChargeRequest, key string) (*paypb.Receipt, error) {
			return payments.Charge(metadata.AppendToOutgoingContext(ctx, idemgrpc.MetadataKey, key), req)
		}
	}
}

// connectTarget uses the Connect protocol on HTTP/1.1. It has no gzip, whose cost would hide the interceptor's.
func connectTarget(b *testing.B, store idemkv.Store, h handlerFunc) func() sender {
	opts := []connect.HandlerOption{connect.WithCompression("gzip", nil, nil)}
	if store != nil {
		guard, err := idemconnect.NewServerInterceptor(store, idemconnect.Options{Scope: benchScope})
		require.NoError(b, err)
		opts = append(opts, connect.WithInterceptors(guard))
	}
	_, handler := paypbconnect.NewPaymentsHandler(connectService{h}, opts...)
	addr := listenHTTP(b, handler)
	return func() sender {
		transport := new(http.Transport)
		b.Cleanup(transport.CloseIdleConnections)
		payments := paypbconnect.NewPaymentsClient(&http.Client{Transport: transport}, "http://"+addr)
		return func(ctx context.Context, req *paypb.ChargeRequest, key string) (*paypb.Receipt, error) {
			request := connect.NewRequest(req)
			request.Header().Set(idemconnect.MetadataKey, key)
			resp, err := payments.Charge(ctx, request)
			if err != nil {
				return nil, err
			}
			return resp.Msg, nil
		}
	}
}

// benchItems returns the items of a request of about that size. Each has seven fields in some 80 bytes.
func benchItems(size int) []*paypb.Item {
	req := &paypb.ChargeRequest{Order: "000000000000"}
	for i := uint64(0); proto.Size(req)+80 <= size; i++ {
		id := fmt.Sprintf("%016x", workload.Mix(i))
		req.Items = append(req.Items, &paypb.Item{Id: id, Customer: id, Currency: "eur", Status: "succeeded", Trace: id, Amount: 1200, Created: 1.7e9})
	}
	return req.Items
}

// firstTime returns the op that sends each request with a key and an order of its own, on a free connection.
func firstTime(dial func() sender, items []*paypb.Item) workload.Op {
	idle := make(chan sender, benchConnections)
	for range benchConnections {
		idle <- dial()
	}
	return func(ctx context.Context, i int) error {
		send := <-idle
		defer func() { idle <- send }()
		receipt, err := send(ctx, &paypb.ChargeRequest{Order: fmt.Sprintf("%012d", i), Items: items}, workload.Request(i).Key)
		if err == nil && len(receipt.Document) != workload.ResultSize {
			err = fmt.Errorf("request %d got %d bytes", i, len(receipt.Document))
		}
		return err
	}
}

// BenchmarkFirstTime compares a handler behind the interceptor, with default options and both
// of the engine's syncs, with the same handler alone. The handler does nothing but answer.
func BenchmarkFirstTime(b *testing.B) {
	results := workload.JSON()
	handler := func(_ context.Context, req *paypb.ChargeRequest) (*paypb.Receipt, error) {
		return &paypb.Receipt{Id: req.Order, Document: results.Result(0, workload.ResultSize)}, nil
	}
	for _, library := range []struct {
		name  string
		start benchTarget
	}{{"grpc-go", grpcTarget}, {"connect", connectTarget}} {
		for _, size := range []struct {
			name            string
			bytes, requests int
		}{{"100B", 100, 30_000}, {"64KiB", 64 << 10, benchTurns * 2 * benchConnections}} {
			b.Run(library.name+"/"+size.name, func(b *testing.B) {
				engine, err := idemkv.Open(b.TempDir(), idemkv.Options{})
				require.NoError(b, err)
				b.Cleanup(func() { require.NoError(b, engine.Close()) })
				items, n := benchItems(size.bytes), workload.Scale(size.requests)
				ops := []workload.Op{firstTime(library.start(b, nil, handler), items), firstTime(library.start(b, engine, handler), items)}

				first := 0
				measure := func(n, turns int) []workload.Sample {
					from := func(op workload.Op) workload.Op {
						return func(ctx context.Context, i int) error { return op(ctx, first+i) }
					}
					samples, err := workload.Alternate(benchConnections, n, turns, from(ops[0]), from(ops[1]))
					require.NoError(b, err)
					first += 2 * max(n, turns)
					return samples
				}
				measure(max(n/20, benchConnections), 1) // opens the connections
				var bare, guarded workload.Sample
				for b.Loop() {
					samples := measure(n, benchTurns)
					bare.Add(samples[0])
					guarded.Add(samples[1])
				}
				guarded.Report(b)
				b.ReportMetric(bare.Rate(), "bare-req/s")
				b.ReportMetric(guarded.Rate()/bare.Rate(), "x-bare")
			})
		}
	}
}
