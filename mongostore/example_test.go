package mongostore_test

import (
	"context"
	"fmt"
	"log"

	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/mongostore"
)

func Example() {
	ctx := context.Background()
	client, err := mongo.Connect(options.Client().ApplyURI("mongodb://127.0.0.1:27017/?replicaSet=payments"))
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = client.Disconnect(ctx) }()
	store, err := mongostore.Open(ctx, client.Database("payments"), mongostore.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	req := idem.Request{Scope: "merchant-42", Key: "order-7", Operation: "charge", Fingerprint: idem.FingerprintOf([]byte("500 EUR"))}
	receipt, replayed, err := idem.DoValue(ctx, store, req, func(context.Context, *idem.Attempt) (string, error) {
		return "charge 1001", nil // runs once, whichever process gets the retries
	})
	fmt.Println(receipt, replayed, err)
}
