package mongostore_test

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/mongostore"
)

// If this test fails, stores in use can no longer be read. Raise formatVersion, and keep the file.
func TestGoldenDocuments(t *testing.T) {
	text, err := os.ReadFile("testdata/format1.json")
	require.NoError(t, err)
	var golden struct {
		Descriptor bson.M
		Records    []bson.D
	}
	require.NoError(t, bson.UnmarshalExtJSON(text, false, &golden))
	ctx, db, then := t.Context(), newDatabase(t), time.UnixMicro(2_000_000_000_000_001)
	records := []idem.Stored{stored("a", idem.StateCompleted, then), stored("b", idem.StateInFlight, then), stored("c", idem.StateFailed, then)}
	records[2].NoResult, records[2].Result = true, idem.Result{}
	opts := mongostore.Options{Now: func() time.Time { return then }}

	importAll(t, open(t, db, opts), idem.MatchLacking, records...)
	for _, doc := range golden.Records {
		var got bson.M
		require.NoError(t, db.Collection("idemkv").FindOne(ctx, doc[:1]).Decode(&got))
		want := bson.M{}
		for _, field := range doc {
			want[field.Key] = field.Value
		}
		for _, varying := range []string{"revision", "written"} {
			require.IsType(t, want[varying], got[varying])
			delete(want, varying)
			delete(got, varying)
		}
		require.Equal(t, want, got)
	}

	opts.Collection, opts.MustExist = "golden", true
	_, err = db.Collection("golden").InsertMany(ctx, golden.Records)
	require.NoError(t, err)
	_, err = db.Collection("golden").Indexes().CreateOne(ctx, mongo.IndexModel{Keys: bson.M{"expires": 1}, Options: options.Index().SetName("expires")})
	require.NoError(t, err)
	_, err = db.Collection("golden.meta").InsertOne(ctx, golden.Descriptor)
	require.NoError(t, err)
	store := open(t, db, opts)
	importAll(t, store, idem.MatchSame, records...)
	horizon, err := store.Horizon(ctx)
	require.NoError(t, err)
	require.Equal(t, then.Add(-time.Hour), horizon.Since)
	bookmark, err := store.Bookmark(ctx, "a")
	require.NoError(t, err)
	require.Equal(t, "here", bookmark)
}

func TestADamagedDocumentIsNotAFreeKey(t *testing.T) {
	ctx, db := t.Context(), newDatabase(t)
	store := open(t, db, mongostore.Options{})
	complete(t, store, "damaged")
	_, err := db.Collection("idemkv").UpdateOne(ctx, bson.M{}, bson.M{"$unset": bson.M{"state": true}})
	require.NoError(t, err)
	_, err = store.Claim(ctx, request("damaged"))
	require.ErrorIs(t, err, idem.ErrDamaged)
	complete(t, store, "sound")
}
