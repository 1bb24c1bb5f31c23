package mongostore_test

import (
	"context"
	"crypto/rand"
	"testing"

	"go.mongodb.org/mongo-driver/v2/mongo"

	"github.com/idemkv/idemkv/mongostore"
	"github.com/idemkv/idemkv/mongostore/mongotest"
	"github.com/idemkv/idemkv/storetest"
)

// sweeper lets the suite start a sweep.
type sweeper struct{ *mongostore.Store }

func (s sweeper) Compact(ctx context.Context) error {
	_, err := s.Sweep(ctx)
	return err
}

func conform(t *testing.T, db *mongo.Database) {
	storetest.Run(t, func(t *testing.T) storetest.Opener {
		collection := rand.Text()
		return func(c storetest.Config) (storetest.Store, error) {
			store, err := mongostore.Open(t.Context(), db, mongostore.Options{
				Collection: collection, Retention: c.Retention, Lease: c.Lease, IndeterminateRetention: c.IndeterminateRetention,
				MaxResultBytes: c.MaxResultBytes, MaxWaiters: c.MaxWaiters, Tool: c.Tool, Observer: c.Observer, Now: c.Now,
			})
			return sweeper{store}, err
		}
	})
}

func TestConformance(t *testing.T) {
	t.Parallel()
	conform(t, newDatabase(t))
}

func TestShardedConformance(t *testing.T) {
	needsShards(t)
	conform(t, mongotest.New(t, mongotest.Config{Shards: 2}).Client.Database("payments"))
}
