package memstore_test

import (
	"context"
	"fmt"
	"log"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/memstore"
)

func Example() {
	store, err := memstore.New(memstore.Options{})
	if err != nil {
		log.Fatal(err)
	}
	const errNoFunds = idem.Reason("insufficient funds")
	req := idem.Request{Scope: "merchant-42", Key: "order-981", Fingerprint: idem.FingerprintOf([]byte("1200"))}
	for range 2 {
		_, replayed, err := idem.DoValue(context.Background(), store, req, func(_ context.Context, attempt *idem.Attempt) (string, error) {
			fmt.Println("asking the bank")
			return "", attempt.Fail(errNoFunds)
		})
		fmt.Println(replayed, err)
	}
	// Output:
	// asking the bank
	// false idemkv: operation has failed: insufficient funds
	// true idemkv: operation has failed: insufficient funds
}
