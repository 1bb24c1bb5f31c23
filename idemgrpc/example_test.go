package idemgrpc_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idemkv/idemkv/idemgrpc"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
	"github.com/idemkv/idemkv/memstore"
)

type payments struct {
	paypb.UnimplementedPaymentsServer
}

func (payments) Charge(_ context.Context, req *paypb.ChargeRequest) (*paypb.Receipt, error) {
	fmt.Println("charging", req.Amount)
	return &paypb.Receipt{Id: "ch_1"}, nil
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	store := must(memstore.New(memstore.Options{})) // in a service, idemkv.Open or pgstore
	defer store.Close()

	guard := must(idemgrpc.ServerOptions(store, idemgrpc.Options{
		Scope:        func(context.Context) string { return "merchant-42" }, // the authenticated caller
		IgnoreFields: []string{"idemkv.pay.ChargeRequest.sent_at"},
	}))
	server := grpc.NewServer(guard...)
	paypb.RegisterPaymentsServer(server, payments{})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	keys := must(idemgrpc.DialOptions(idemgrpc.ClientOptions{}))
	conn := must(grpc.NewClient(listener.Addr().String(), append(keys, grpc.WithTransportCredentials(insecure.NewCredentials()))...))
	defer conn.Close()
	client := paypb.NewPaymentsClient(conn)

	for _, amount := range []int64{1200, 1200, 99} {
		ctx, call := idemgrpc.WithKey(context.Background(), "order-981")
		receipt, err := client.Charge(ctx, &paypb.ChargeRequest{Amount: amount, SentAt: timestamppb.Now()})
		if err != nil {
			fmt.Println(idemgrpc.ReasonOf(err))
			continue
		}
		fmt.Println(receipt.Id, "replayed:", call.Replayed())
	}
	// Output:
	// charging 1200
	// ch_1 replayed: false
	// ch_1 replayed: true
	// IDEMPOTENCY_KEY_REUSED
}

// A reconciler, or a handler in its own transaction, builds the result that retries get.
func ExampleResponse() {
	res := must(idemgrpc.Response{
		Message: &paypb.Receipt{Id: "ch_1"},
		Header:  map[string][]string{"fee": {"30"}, "authorization": {"never stored"}},
	}.Result())
	// Store it with idem.Update{Kind: idem.Complete, Result: res}.

	var receipt paypb.Receipt
	stored := must(idemgrpc.ParseResult(res, &receipt))
	fmt.Println(res.Type, receipt.Id, stored.Header)
	// Output: idemgrpc/1 ch_1 map[fee:[30]]
}
