package mongostore

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"go.mongodb.org/mongo-driver/v2/mongo/readconcern"
	"go.mongodb.org/mongo-driver/v2/mongo/readpref"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// A Store keeps records in MongoDB. It is safe for concurrent use, and any number of
// processes can open the same one. Most of its methods are those of [driver.Store].
type Store struct {
	*driver.Store
	backend *backend
}

// A backend is the driver.Remote under a Store.
type backend struct {
	opts Options
	db   *mongo.Database
	meta *mongo.Collection
	// These are one collection, with the read concerns local, majority and linearizable.
	records, committed, confirmed *mongo.Collection
	// uuid goes with each write. Without it, MongoDB would make a dropped collection anew, in which every key is free.
	uuid *bson.Binary

	clock  atomic.Pointer[reading]
	doubts sync.Map // driver.ID to the *doubt of its last swap that may still be under way

	life       context.Context // ends when Close begins
	endLife    context.CancelFunc
	background sync.WaitGroup
}

var (
	_ driver.Remote   = (*backend)(nil)
	_ driver.Sweeper  = (*backend)(nil)
	_ driver.Portable = (*backend)(nil)
)

// Open opens the store in db, and creates it if it is missing. Any number of processes can
// do so at once. Close the store before you disconnect db's client.
func Open(ctx context.Context, db *mongo.Database, opts Options) (*Store, error) {
	if db == nil {
		return nil, fmt.Errorf("%w: the database is nil", idem.ErrInvalid)
	}
	shared, err := opts.resolve()
	if err != nil {
		return nil, err
	}
	b := &backend{opts: opts, db: ownDatabase(db.Client(), db.Name(), &opts)}
	b.meta, b.records = b.db.Collection(opts.Collection+metaSuffix), b.db.Collection(opts.Collection)
	b.committed = b.records.Clone(options.Collection().SetReadConcern(readconcern.Majority()))
	b.confirmed = b.records.Clone(options.Collection().SetReadConcern(readconcern.Linearizable()))
	if err := b.prepare(withoutSession(ctx)); err != nil {
		return nil, err
	}
	b.life, b.endLife = context.WithCancel(context.Background())
	if opts.Now == nil {
		b.background.Go(b.followClock)
	}
	store, err := driver.New(b, shared)
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return &Store{store, b}, nil
}

// ownDatabase returns a handle that inherits none of the client's defaults.
func ownDatabase(client *mongo.Client, name string, opts *Options) *mongo.Database {
	return client.Database(name, options.Database().
		SetWriteConcern(opts.acknowledge).SetReadConcern(readconcern.Local()).SetReadPreference(readpref.Primary()).
		SetRegistry(bson.NewRegistry()).SetBSONOptions(&options.BSONOptions{}))
}

// withoutSession keeps the store's commands out of a transaction that the caller's ctx carries.
func withoutSession(ctx context.Context) context.Context { return mongo.NewSessionContext(ctx, nil) }

// within runs work for at most Options.Timeout, and gives its error the public kind.
// The Go driver passes the deadline of a write on to the server, as maxTimeMS.
func (b *backend) within(ctx context.Context, work func(context.Context) error) error {
	limited, cancel := context.WithTimeout(withoutSession(ctx), b.opts.Timeout)
	defer cancel()
	return unavailable(ctx, work(limited))
}

// namespace is the name of the records' collection throughout the deployment.
func (b *backend) namespace() string { return b.db.Name() + "." + b.records.Name() }

// maxGroup is large, since each group waits for a majority's journals.
const maxGroup = 256

func (b *backend) Limits() driver.Limits {
	return driver.Limits{Writers: 4, Group: maxGroup, Timeout: b.opts.Timeout, StaleLoads: true}
}

func (b *backend) Close() error {
	b.endLife()
	b.background.Wait()
	return nil
}

// aggregate returns all that a pipeline yields on a collection or a database.
func aggregate[T any](ctx context.Context, source aggregator, stages ...bson.M) (all []T, err error) {
	cursor, err := source.Aggregate(ctx, stages)
	if err == nil {
		err = cursor.All(ctx, &all)
	}
	return all, err
}

type aggregator interface {
	Aggregate(context.Context, any, ...options.Lister[options.AggregateOptions]) (*mongo.Cursor, error)
}
