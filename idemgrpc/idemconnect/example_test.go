package idemconnect_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http/httptest"

	"connectrpc.com/connect"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemgrpc/idemconnect"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb"
	"github.com/idemkv/idemkv/idemgrpc/internal/paypb/paypbconnect"
	"github.com/idemkv/idemkv/memstore"
)

type payments struct {
	paypbconnect.UnimplementedPaymentsHandler
	ready bool
}

func (p *payments) Charge(ctx context.Context, req *connect.Request[paypb.ChargeRequest]) (*connect.Response[paypb.Receipt], error) {
	if !p.ready {
		p.ready = true
		idemconnect.SetOutcome(ctx, idem.Release) // the code alone would leave the outcome unknown
		return nil, connect.NewError(connect.CodeUnavailable, errors.New("starting"))
	}
	fmt.Println("charging", req.Msg.Amount)
	return connect.NewResponse(&paypb.Receipt{Id: "ch_1"}), nil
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

	guard := must(idemconnect.NewServerInterceptor(store, idemconnect.Options{
		Scope: func(context.Context) string { return "merchant-42" }, // the authenticated caller
	}))
	_, handler := paypbconnect.NewPaymentsHandler(&payments{}, connect.WithInterceptors(guard))
	server := httptest.NewServer(handler)
	defer server.Close()

	keys := must(idemconnect.NewClientInterceptor(idemconnect.ClientOptions{}))
	client := paypbconnect.NewPaymentsClient(server.Client(), server.URL, connect.WithInterceptors(keys))

	ctx, call := idemconnect.WithKey(context.Background(), "") // a random key, above the retries
	req := connect.NewRequest(&paypb.ChargeRequest{Amount: 1200})
	for range 3 {
		resp, err := client.Charge(ctx, req)
		if err != nil {
			fmt.Println(err)
			continue
		}
		fmt.Println(resp.Msg.Id, "replayed:", call.Replayed())
	}
	// Output:
	// unavailable: starting
	// charging 1200
	// ch_1 replayed: false
	// ch_1 replayed: true
}
