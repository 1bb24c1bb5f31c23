package mongostore_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/mongostore"
	"github.com/idemkv/idemkv/mongostore/mongotest"
)

// These tests hold the table "Privileges" of docs/mongodb.md against servers that ask for credentials.

const (
	password = "open-sesame"
	// wrongPassword contains the right one, so that one search finds either in an error.
	wrongPassword = "not-" + password
)

func onPayments(role string) bson.M { return bson.M{"role": role, "db": "payments"} }

// createUser takes a role that is only a name to be on the database admin.
func createUser(t *testing.T, server *mongo.Client, name string, roles ...any) {
	command := bson.D{
		{Key: "createUser", Value: name}, {Key: "pwd", Value: password}, {Key: "roles", Value: roles},
		{Key: "writeConcern", Value: bson.M{"w": "majority"}}, // since the restart kills the server
	}
	require.NoError(t, server.Database("admin").RunCommand(t.Context(), command).Err())
}

func credentials(user, password string) *options.ClientOptions {
	return options.Client().SetAuth(options.Credential{Username: user, Password: password})
}

// login has the password in the URI, which an error could quote as a whole.
func login(t *testing.T, cluster *mongotest.Cluster, user, password string) *mongo.Database {
	uri := "mongodb://" + user + ":" + password + "@" + cluster.URI[len("mongodb://"):]
	return connect(t, options.Client().ApplyURI(uri)).Database("payments")
}

func denied(t *testing.T, err, want error, complaint string) {
	t.Helper()
	require.ErrorIs(t, err, want)
	require.ErrorContains(t, err, complaint)
	require.NotContains(t, err.Error(), password)
}

func openDenied(t *testing.T, db *mongo.Database, opts mongostore.Options, want error, complaint string) {
	t.Helper()
	_, err := mongostore.Open(t.Context(), db, opts)
	denied(t, err, want, complaint)
}

func TestPrivileges(t *testing.T) {
	t.Parallel()
	cluster := mongotest.New(t, mongotest.Config{})
	createUser(t, cluster.Client, "writer", onPayments("readWrite"))
	createUser(t, cluster.Client, "monitor", onPayments("readWrite"), "clusterMonitor")
	createUser(t, cluster.Client, "reader", onPayments("read"), "clusterMonitor")
	require.NoError(t, cluster.RestartWithAuth(t.Context()))
	writer, monitor := login(t, cluster, "writer", password), login(t, cluster, "monitor", password)

	t.Run("readWrite", func(t *testing.T) {
		openDenied(t, writer, mongostore.Options{}, mongostore.ErrNotDurable, "clusterMonitor")
		checkUse(t, writer)
	})
	t.Run("copying", func(t *testing.T) { checkCopy(t, writer, monitor, mongostore.Options{}) })
	t.Run("no right to write", func(t *testing.T) {
		reader := login(t, cluster, "reader", password)
		openDenied(t, reader, mongostore.Options{Collection: "shown"}, idem.ErrUnavailable, "Unauthorized")
		token := claim(t, open(t, monitor, mongostore.Options{Collection: "shown", Lease: time.Hour}), "k")
		openDenied(t, reader, mongostore.Options{Collection: "shown"}, idem.ErrUnavailable, "Unauthorized")

		// With such a timeout and lease, the test would hang if the store repeated a refused write.
		tool := open(t, reader, mongostore.Options{Collection: "shown", Tool: true, Timeout: time.Hour})
		_, err := tool.Get(t.Context(), scope, "k")
		require.NoError(t, err)
		_, err = tool.Claim(t.Context(), request("other"))
		denied(t, err, idem.ErrUnavailable, "Unauthorized")
		denied(t, tool.Complete(t.Context(), token, idem.Result{}), idem.ErrUnavailable, "Unauthorized")
	})
	t.Run("wrong password", func(t *testing.T) {
		openDenied(t, login(t, cluster, "monitor", wrongPassword), mongostore.Options{}, idem.ErrUnavailable, "AuthenticationFailed")
	})
}

func TestShardedPrivileges(t *testing.T) {
	needsShards(t)
	cluster := mongotest.New(t, mongotest.Config{Shards: 2})
	createUser(t, cluster.Client, "writer", onPayments("readWrite"))
	createUser(t, cluster.Client, "monitor", onPayments("readWrite"), "clusterMonitor")
	createUser(t, cluster.Client, "sharder", onPayments("readWrite"), onPayments("enableSharding"))
	createUser(t, cluster.Client, "adminSharder", onPayments("readWrite"), "enableSharding")
	createUser(t, cluster.Client, "manager", onPayments("readWrite"), "clusterManager")
	for _, shard := range cluster.Sets {
		createUser(t, shard.Members[0].Client, "checker", "clusterMonitor")
	}
	createUser(t, cluster.Sets[0].Members[0].Client, "partial", "clusterMonitor")
	createUser(t, cluster.Sets[1].Members[0].Client, "partial", onPayments("read"))
	require.NoError(t, cluster.RestartWithAuth(t.Context()))
	writer, monitor := login(t, cluster, "writer", password), login(t, cluster, "monitor", password)
	checked := mongostore.Options{ShardClient: credentials("checker", password)}

	// Each store is first refused half-way, and must end up sharded all the same.
	for collection, user := range map[string]string{"idemkv": "sharder", "source": "adminSharder", "destination": "manager"} {
		opts := mongostore.Options{Collection: collection, AssumeDurable: true}
		openDenied(t, monitor, opts, idem.ErrUnavailable, "Unauthorized")
		require.NoError(t, open(t, login(t, cluster, user, password), opts).Close())
		require.NoError(t, monitor.Client().Database("config").Collection("collections").FindOne(t.Context(), bson.M{"_id": "payments." + collection}).Err())
	}

	t.Run("readWrite", func(t *testing.T) {
		openDenied(t, writer, checked, mongostore.ErrNotDurable, "clusterMonitor")
		checkUse(t, writer)
	})
	t.Run("copying", func(t *testing.T) { checkCopy(t, writer, monitor, checked) })
	t.Run("ShardClient", func(t *testing.T) {
		for _, client := range []*options.ClientOptions{nil, credentials("partial", password)} {
			openDenied(t, monitor, mongostore.Options{ShardClient: client}, mongostore.ErrNotDurable, "ShardClient")
		}
		// A shard does not know the users that were created through mongos.
		for _, client := range []*options.ClientOptions{credentials("monitor", password), credentials("checker", wrongPassword)} {
			openDenied(t, monitor, mongostore.Options{ShardClient: client}, idem.ErrUnavailable, "AuthenticationFailed")
			openDenied(t, monitor, mongostore.Options{ShardClient: client}, idem.ErrUnavailable, "ShardClient")
		}
	})
}

// checkUse does all but copy.
func checkUse(t *testing.T, db *mongo.Database) {
	ctx, store := t.Context(), open(t, db, mongostore.Options{AssumeDurable: true, SweepEvery: time.Hour})
	complete(t, store, "paid")
	_, err := store.Claim(ctx, request("paid"))
	require.ErrorIs(t, err, idem.ErrCompleted)
	require.NoError(t, store.Release(ctx, claim(t, store, "released")))

	var found []string
	for rec, err := range store.Find(ctx, idem.Query{Scope: scope}) {
		require.NoError(t, err)
		found = append(found, rec.Key)
	}
	require.Equal(t, []string{"paid"}, found)
	stats, err := store.Stats(ctx)
	require.NoError(t, err)
	require.Positive(t, stats.DiskBytes)
	_, err = store.Horizon(ctx)
	require.NoError(t, err)
	_, err = store.Erase(ctx, scope, "paid", "asked for")
	require.NoError(t, err)

	later := func() time.Time { return time.Now().Add(2 * idem.DefaultRetention) }
	swept, err := open(t, db, mongostore.Options{Tool: true, Now: later}).Sweep(ctx)
	require.NoError(t, err)
	require.Equal(t, 1, swept)
}

// checkCopy opens the stores with opts for the user who has clusterMonitor.
func checkCopy(t *testing.T, writer, monitor *mongo.Database, opts mongostore.Options) {
	both := func(collection string) (monitored, plain *mongostore.Store) {
		opts.Collection = collection
		return open(t, monitor, opts), open(t, writer, mongostore.Options{Collection: collection, AssumeDurable: true})
	}
	src, plainSrc := both("source")
	dst, plainDst := both("destination")
	complete(t, src, "paid")

	// Copy marks both stores, and a mark reads $indexStats and $currentOp.
	_, err := idem.Copy(t.Context(), dst, plainSrc, idem.CopyOptions{})
	denied(t, err, idem.ErrUnavailable, "Unauthorized")
	_, err = idem.Copy(t.Context(), plainDst, src, idem.CopyOptions{})
	denied(t, err, idem.ErrUnavailable, "Unauthorized")

	for _, live := range []bool{true, false} {
		_, err = idem.Copy(t.Context(), dst, src, idem.CopyOptions{Live: live})
		require.NoError(t, err)
	}
	_, err = dst.Claim(t.Context(), request("paid"))
	require.ErrorIs(t, err, idem.ErrCompleted)
}
