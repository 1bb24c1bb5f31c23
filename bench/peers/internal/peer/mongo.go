package peer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"go.mongodb.org/mongo-driver/v2/mongo/readconcern"
	"go.mongodb.org/mongo-driver/v2/mongo/writeconcern"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
	"github.com/idemkv/idemkv/mongostore"
	"github.com/idemkv/idemkv/mongostore/mongotest"
)

const (
	mongoDatabase = "peers"
	// mongoConnections gives each caller one, so that all of them can share a commit.
	mongoConnections = 256
	// mongoKeyDivisor keeps the load of these far slower peers to about half a minute.
	mongoKeyDivisor = 20
)

func openMongoByHand(ctx context.Context, dir string) (*Store, error) {
	return openOnMongo(ctx, dir, func(db *mongo.Database) (workload.Contender, error) {
		durable := &writeconcern.WriteConcern{W: writeconcern.WCMajority, Journal: new(true)}
		keys := db.Collection("keys", options.Collection().SetWriteConcern(durable).SetReadConcern(readconcern.Majority()))
		return mongoByHand{keys}, db.CreateCollection(ctx, keys.Name())
	})
}

func openMongoStore(ctx context.Context, dir string) (*Store, error) {
	return openOnMongo(ctx, dir, func(db *mongo.Database) (workload.Contender, error) {
		store, err := mongostore.Open(ctx, db, mongostore.Options{})
		return throughDo{store}, err
	})
}

func openOnMongo(ctx context.Context, dir string, open func(*mongo.Database) (workload.Contender, error)) (_ *Store, err error) {
	cluster, err := mongotest.Start(ctx, mongotest.Config{Members: 3, CacheGB: 1, Dir: dir})
	if errors.Is(err, mongotest.ErrNotInstalled) {
		return nil, fmt.Errorf("%w: %w", ErrNotInstalled, err)
	} else if err != nil {
		return nil, err
	}
	// A retryable write costs the server a second write, and mongostore makes none either.
	client, err := mongo.Connect(options.Client().ApplyURI(cluster.URI).SetRetryWrites(false).SetMaxPoolSize(mongoConnections))
	if err != nil {
		return nil, errors.Join(err, cluster.Close())
	}
	disconnect := func() error { return errors.Join(client.Disconnect(context.Background()), cluster.Close()) }
	admin := client.Database("admin")
	build, err := admin.RunCommand(ctx, bson.M{"buildInfo": 1}).Raw()
	if err != nil {
		return nil, errors.Join(err, disconnect())
	}
	opened, err := open(client.Database(mongoDatabase))
	if err != nil {
		return nil, errors.Join(err, disconnect())
	}
	return &Store{
		Contender: onMongo{opened, disconnect}, Version: build.Lookup("version").StringValue(), KeyDivisor: mongoKeyDivisor,
		// This is the primary's collections and indexes, which reach their files with a checkpoint.
		DataDir: filepath.Join(cluster.Sets[0].Members[0].Dir, mongoDatabase),
		Tidy:    func(ctx context.Context) error { return admin.RunCommand(ctx, bson.M{"fsync": 1}).Err() },
	}, nil
}

// onMongo is a Contender that takes its servers with it.
type onMongo struct {
	workload.Contender
	disconnect func() error
}

func (c onMongo) Close() error { return errors.Join(c.Contender.Close(), c.disconnect()) }

// throughDo serves requests as a user of mongostore would.
type throughDo struct{ *mongostore.Store }

func (s throughDo) Serve(ctx context.Context, req idemkv.Request, result []byte) (workload.Outcome, []byte, error) {
	return workload.ServeThroughDo(ctx, s.Store, req, result)
}

// mongoByHand inserts a claim, and then updates or reads it. Its only index is that on _id.
type mongoByHand struct{ keys *mongo.Collection }

type mongoKey struct {
	ID          string    `bson:"_id"`
	Operation   string    `bson:"operation"`
	Fingerprint []byte    `bson:"fingerprint"`
	RequestID   string    `bson:"requestID"`
	Expires     time.Time `bson:"expires"`
	Result      []byte    `bson:"result,omitempty"`
}

func (h mongoByHand) Serve(ctx context.Context, req idemkv.Request, result []byte) (workload.Outcome, []byte, error) {
	id := req.Scope + "/" + req.Key
	byID := bson.D{{Key: "_id", Value: id}}
	_, err := h.keys.InsertOne(ctx, &mongoKey{id, req.Operation, req.Fingerprint[:], req.RequestID, time.Now().Add(idemkv.DefaultRetention), nil})
	if err == nil {
		_, err := h.keys.UpdateOne(ctx, byID, bson.D{{Key: "$set", Value: bson.D{{Key: "result", Value: result}}}})
		return workload.Won, nil, err
	}
	if refusal, ok := errors.AsType[mongo.WriteException](err); !ok || refusal.WriteConcernError != nil || !mongo.IsDuplicateKeyError(err) {
		return 0, nil, err
	}

	var stored mongoKey
	switch err := h.keys.FindOne(ctx, byID).Decode(&stored); {
	case errors.Is(err, mongo.ErrNoDocuments): // a majority has yet to get the claim
		return workload.InFlight, nil, nil
	case err != nil:
		return 0, nil, err
	case stored.Operation != req.Operation || !bytes.Equal(stored.Fingerprint, req.Fingerprint[:]):
		return 0, nil, idemkv.ErrConflict
	case stored.Result == nil:
		return workload.InFlight, nil, nil
	}
	return workload.Replayed, stored.Result, nil
}

func (mongoByHand) Close() error { return nil }
