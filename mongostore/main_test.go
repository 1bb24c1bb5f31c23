package mongostore_test

import (
	"context"
	"crypto/rand"
	"log"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/mongostore"
	"github.com/idemkv/idemkv/mongostore/mongotest"
)

// shared is a replica set of one member, which starts when a test first needs it.
var (
	shared      *mongotest.Cluster
	startShared = sync.OnceValue(func() (err error) {
		shared, err = mongotest.Start(context.Background(), mongotest.Config{})
		return err
	})
)

func TestMain(m *testing.M) {
	if order := os.Getenv(serviceVariable); order != "" {
		log.Fatal(serve(order))
	}
	m.Run()
	if shared != nil {
		if err := shared.Close(); err != nil {
			log.Fatal(err)
		}
	}
}

// newDatabase returns an empty one in the shared set.
func newDatabase(t *testing.T) *mongo.Database {
	mongotest.Require(t, startShared())
	return shared.Client.Database(rand.Text())
}

// connect returns a client of the test's own.
func connect(t *testing.T, opts *options.ClientOptions) *mongo.Client {
	client, err := mongo.Connect(opts)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, client.Disconnect(context.Background())) })
	return client
}

// failingDatabase returns an empty one, and a function that sets the server's fail point
// failCommand for its client alone. The server has only one, so such a test cannot be parallel.
func failingDatabase(t *testing.T) (db *mongo.Database, fail func(times int, data bson.M)) {
	name := newDatabase(t).Name()
	return connect(t, options.Client().ApplyURI(shared.URI).SetAppName(name)).Database(name), func(times int, data bson.M) {
		data["appName"] = name
		failDuring(t, "failCommand", bson.M{"times": times}, data)
	}
}

// failDuring sets a fail point in the shared set, until the end of the test.
func failDuring(t *testing.T, name string, mode any, data bson.M) {
	setFailPoint(t, shared.Client, name, mode, data)
	t.Cleanup(func() { setFailPoint(t, shared.Client, name, "off", data) })
}

func setFailPoint(t *testing.T, server *mongo.Client, name string, mode any, data bson.M) {
	command := bson.D{{Key: "configureFailPoint", Value: name}, {Key: "mode", Value: mode}, {Key: "data", Value: data}}
	require.NoError(t, server.Database("admin").RunCommand(context.Background(), command).Err())
}

func open(t *testing.T, db *mongo.Database, opts mongostore.Options) *mongostore.Store {
	t.Helper()
	store, err := mongostore.Open(t.Context(), db, opts)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, store.Close()) })
	return store
}

const scope = "merchant"

func request(key string) idem.Request {
	return idem.Request{Scope: scope, Key: key, Operation: "charge", Fingerprint: idem.FingerprintOf([]byte(key))}
}

func claim(t *testing.T, store *mongostore.Store, key string) idem.Token {
	t.Helper()
	claim, err := store.Claim(t.Context(), request(key))
	require.NoError(t, err)
	return claim.Token
}

func complete(t *testing.T, store *mongostore.Store, key string) {
	t.Helper()
	require.NoError(t, store.Complete(t.Context(), claim(t, store, key), idem.Result{Body: []byte("receipt")}))
}
