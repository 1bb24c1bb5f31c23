package mongostore_test

import (
	"context"
	"os/exec"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/event"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/mongostore"
	"github.com/idemkv/idemkv/mongostore/mongotest"
)

func refused(t *testing.T, want error, db *mongo.Database, opts mongostore.Options) (text string) {
	t.Helper()
	_, err := mongostore.Open(t.Context(), db, opts)
	require.ErrorIs(t, err, want)
	return err.Error()
}

func TestOpenRefusesBadOptions(t *testing.T) {
	refused(t, idem.ErrInvalid, nil, mongostore.Options{})
	for _, opts := range []mongostore.Options{
		{Timeout: -1}, {SweepEvery: -1}, {Lease: -1}, {MaxResultBytes: mongostore.ResultBytesLimit + 1},
		{Collection: "a$b"}, {Collection: "system.keys"}, {Collection: "idemkv.meta"},
	} {
		refused(t, idem.ErrInvalid, newDatabase(t), opts)
	}
}

func TestOpenRefusesWhatCanLoseWrites(t *testing.T) {
	t.Parallel()
	for complaint, config := range map[string]mongotest.Config{
		"--replSet": {Standalone: true}, "writeConcernMajorityJournalDefault": {Unjournaled: true},
	} {
		db := mongotest.New(t, config).Client.Database("payments")
		require.Contains(t, refused(t, mongostore.ErrNotDurable, db, mongostore.Options{AssumeDurable: true}), complaint)
	}
	db := newDatabase(t)
	require.Contains(t, refused(t, mongostore.ErrNotDurable, db.Client().Database("local"), mongostore.Options{}), "not replicated")
	require.NoError(t, db.CreateCollection(t.Context(), "idemkv", options.CreateCollection().SetCapped(true).SetSizeInBytes(1<<20)))
	require.Contains(t, refused(t, mongostore.ErrNotDurable, db, mongostore.Options{}), "capped")
}

func TestShardedOpenRefusesWhatCanLoseWrites(t *testing.T) {
	needsShards(t)
	cluster := mongotest.New(t, mongotest.Config{Shards: 1, Unjournaled: true})
	db := cluster.Client.Database("payments")
	require.Contains(t, refused(t, mongostore.ErrNotDurable, db, mongostore.Options{}), "writeConcernMajorityJournalDefault")

	cluster = mongotest.New(t, mongotest.Config{Shards: 1})
	db = cluster.Client.Database("payments")
	direct := connect(t, options.Client().ApplyURI(cluster.Sets[0].URI())).Database("payments")
	require.Contains(t, refused(t, mongostore.ErrNotDurable, direct, mongostore.Options{}), "connect to mongos")
	byScope := bson.D{{Key: "shardCollection", Value: "payments.idemkv"}, {Key: "key", Value: bson.M{"reference": 1}}}
	require.NoError(t, cluster.Client.Database("admin").RunCommand(t.Context(), byScope).Err())
	require.Contains(t, refused(t, mongostore.ErrNotDurable, db, mongostore.Options{}), "shard key")
}

func TestOpenRefusesWhatItMayNotCheck(t *testing.T) {
	db, fail := failingDatabase(t)
	fail(2, bson.M{"failCommands": bson.A{"replSetGetConfig"}, "errorCode": 13})
	require.Contains(t, refused(t, mongostore.ErrNotDurable, db, mongostore.Options{}), "clusterMonitor")
	open(t, db, mongostore.Options{AssumeDurable: true})
}

func TestOpenKnowsItsStore(t *testing.T) {
	ctx, db := t.Context(), newDatabase(t)
	refused(t, idem.ErrNotStore, db, mongostore.Options{MustExist: true})
	refused(t, idem.ErrNotStore, db, mongostore.Options{Tool: true})
	names, err := db.ListCollectionNames(ctx, bson.M{})
	require.NoError(t, err)
	require.Empty(t, names)

	_, err = db.Collection("orders").InsertOne(ctx, bson.M{"expires": 1})
	require.NoError(t, err)
	refused(t, idem.ErrNotStore, db, mongostore.Options{Collection: "orders"})

	complete(t, open(t, db, mongostore.Options{}), "k")
	complete(t, open(t, db, mongostore.Options{Collection: "other"}), "k")
	_, err = open(t, db, mongostore.Options{Tool: true}).Claim(ctx, request("k"))
	require.ErrorIs(t, err, idem.ErrCompleted)

	require.NoError(t, db.Collection("other").Drop(ctx))
	refused(t, idem.ErrDamaged, db, mongostore.Options{Collection: "other"})
	_, err = db.Collection("idemkv.meta").UpdateOne(ctx, bson.M{}, bson.M{"$set": bson.M{"format": 2, "since": "otherwise"}})
	require.NoError(t, err)
	refused(t, idem.ErrNewerFormat, db, mongostore.Options{})
}

func TestProcessesCreateOneStoreAtOnce(t *testing.T) {
	db, names := newDatabase(t), make([]string, 6)
	var openers errgroup.Group
	for i := range names {
		openers.Go(func() error {
			store, err := mongostore.Open(t.Context(), db, mongostore.Options{})
			if err != nil {
				return err
			}
			defer store.Close()
			mark, err := store.Mark(t.Context(), false)
			names[i] = mark.Store
			return err
		})
	}
	require.NoError(t, openers.Wait())
	for _, name := range names {
		require.Equal(t, names[0], name)
	}
}

func TestToolLeavesTheRetentionAlone(t *testing.T) {
	db, now := newDatabase(t), time.Unix(2e9, 0)
	open(t, db, mongostore.Options{Retention: 48 * time.Hour, Now: func() time.Time { return now }})
	tool := open(t, db, mongostore.Options{Tool: true, Retention: time.Minute, Now: func() time.Time { return now.Add(50 * time.Hour) }})
	horizon, err := tool.Horizon(t.Context())
	require.NoError(t, err)
	require.Equal(t, now.Add(2*time.Hour), horizon.Since)
}

func TestTheClientsSettingsDoNotCount(t *testing.T) {
	ctx, name := t.Context(), newDatabase(t).Name()
	registry := bson.NewRegistry()
	registry.RegisterTypeEncoder(reflect.TypeFor[[]byte](), bson.ValueEncoderFunc(func(_ bson.EncodeContext, w bson.ValueWriter, _ reflect.Value) error {
		return w.WriteNull()
	}))
	commands := make(chan bson.Raw, 1000)
	client := connect(t, options.Client().ApplyURI(shared.URI+"&w=0&readPreference=secondary&readConcernLevel=available").
		SetRegistry(registry).SetBSONOptions(&options.BSONOptions{OmitEmpty: true, IntMinSize: true}).
		SetMonitor(&event.CommandMonitor{Started: func(_ context.Context, e *event.CommandStartedEvent) { commands <- e.Command }}))
	caseBlind := options.CreateCollection().SetCollation(&options.Collation{Locale: "en", Strength: 1})
	require.NoError(t, shared.Client.Database(name).CreateCollection(ctx, "idemkv", caseBlind))

	session, err := client.StartSession()
	require.NoError(t, err)
	defer session.EndSession(ctx)
	store := open(t, client.Database(name), mongostore.Options{})
	for _, key := range []string{"k", "K", "k\xff\x00"} {
		complete(t, store, key)
	}
	require.NoError(t, store.Release(ctx, claim(t, store, "released")))

	var found []string
	for rec, err := range store.Find(mongo.NewSessionContext(ctx, session), idem.Query{Key: "K"}) {
		require.NoError(t, err)
		found = append(found, rec.Key)
	}
	require.Equal(t, []string{"K"}, found)

	writes := map[string]bool{}
	for len(commands) > 0 {
		command := <-commands
		if id, ok := command.Lookup("lsid").DocumentOK(); ok {
			require.NotEqual(t, session.ID(), id)
		}
		if verb := command.Index(0).Key(); verb == "insert" || verb == "update" || verb == "delete" {
			writes[verb] = true
			require.JSONEq(t, `{"w": "majority", "j": true}`, command.Lookup("writeConcern").String())
			require.False(t, command.Lookup("maxTimeMS").IsZero())
		}
	}
	require.Len(t, writes, 3)
}

func TestPebbleIsNotCompiled(t *testing.T) {
	packages, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "./...").Output()
	require.NoError(t, err)
	require.Contains(t, string(packages), "mongo-driver")
	require.NotContains(t, string(packages), "pebble")
}

func TestADroppedCollectionFreesNoKey(t *testing.T) {
	ctx, db := t.Context(), newDatabase(t)
	store, records := open(t, db, mongostore.Options{}), db.Collection(mongostore.DefaultCollection)
	complete(t, store, "paid")
	_, err := records.Indexes().CreateOne(ctx, mongo.IndexModel{Keys: bson.M{"written": 1}, Options: options.Index().SetExpireAfterSeconds(3600)})
	require.NoError(t, err)
	_, err = mongostore.Open(ctx, db, mongostore.Options{})
	require.ErrorIs(t, err, mongostore.ErrNotDurable)

	require.NoError(t, records.Drop(ctx))
	_, err = store.Claim(ctx, request("paid"))
	require.ErrorIs(t, err, idem.ErrDamaged)
	_, err = store.Horizon(ctx)
	require.ErrorIs(t, err, idem.ErrDamaged)
	require.NoError(t, db.CreateCollection(ctx, records.Name()))
	_, err = store.Claim(ctx, request("paid"))
	require.ErrorIs(t, err, idem.ErrDamaged)
	_, err = mongostore.Open(ctx, db, mongostore.Options{})
	require.ErrorIs(t, err, idem.ErrDamaged)
}
