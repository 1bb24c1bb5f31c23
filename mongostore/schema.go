package mongostore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"

	"github.com/idemkv/idemkv/idem"
)

// formatVersion covers the descriptor, the documents and the indexes.
const formatVersion = 1

// A descriptor is the only document in the meta collection. It is written last, so a
// store that has one is complete. Its times are microseconds since 1970.
type descriptor struct {
	Format int `bson:"format"`
	// Name is random, and tells this store from one that is made anew in its place.
	Name string `bson:"name"`
	// Since is when the store was created, or last copied to.
	Since int64 `bson:"since"`
	// Retentions tells until when each retention, in decimal nanoseconds, was in use.
	Retentions map[string]int64 `bson:"retentions,omitempty"`
	// Bookmarks are filed under bookmarkField.
	Bookmarks map[string][]byte `bson:"bookmarks,omitempty"`
}

var (
	theDescriptor = bson.M{"_id": "store"}
	exists        = bson.M{"$exists": true}

	errDescriptorGone = fmt.Errorf("%w: %w: the meta collection is empty", idem.ErrUnavailable, idem.ErrDamaged)
)

func (b *backend) descriptor(ctx context.Context) (d descriptor, err error) {
	err = b.within(ctx, func(ctx context.Context) error {
		err := b.meta.FindOne(ctx, theDescriptor).Decode(&d)
		switch {
		case errors.Is(err, mongo.ErrNoDocuments):
			return errDescriptorGone
		case d.Format > formatVersion: // whose other fields need not decode
			return nil
		}
		return err
	})
	if err == nil && d.Format > formatVersion {
		err = fmt.Errorf("%w: %s has version %d, and this release knows up to %d", idem.ErrNewerFormat, b.namespace(), d.Format, formatVersion)
	}
	return d, err
}

func (b *backend) updateDescriptor(ctx context.Context, update bson.M) error {
	return b.within(ctx, func(ctx context.Context) error {
		result, err := b.meta.UpdateOne(ctx, theDescriptor, update)
		if err == nil && result.MatchedCount == 0 {
			return errDescriptorGone
		}
		return err
	})
}

// prepare makes the backend ready for use. If the store exists, it needs no right to create anything.
func (b *backend) prepare(ctx context.Context) error {
	sharded, err := b.checkDeployment(ctx)
	if err != nil {
		return err
	}
	if _, err = b.descriptor(ctx); errors.Is(err, errDescriptorGone) {
		err = b.create(ctx, sharded)
	}
	if err == nil {
		err = b.checkCollection(ctx)
	}
	if err == nil {
		err = b.NoteRetention(ctx)
	}
	if err == nil {
		_, err = b.now(ctx)
	}
	return err
}

// index returns one that leaves out the documents without its first field.
func index(name string, fields ...string) mongo.IndexModel {
	var keys bson.D
	for _, field := range fields {
		keys = append(keys, bson.E{Key: field, Value: 1})
	}
	return mongo.IndexModel{Keys: keys, Options: options.Index().SetName(name).SetPartialFilterExpression(bson.M{fields[0]: exists})}
}

func hasIndex(indexes []mongo.IndexSpecification, name string) bool {
	return slices.ContainsFunc(indexes, func(i mongo.IndexSpecification) bool { return i.Name == name })
}

// create can be repeated after a failure, and can run in several processes at once.
func (b *backend) create(ctx context.Context, sharded bool) error {
	if b.opts.MustExist {
		return fmt.Errorf("%w: there is none in %s", idem.ErrNotStore, b.namespace())
	}
	if err := b.records.FindOne(ctx, bson.M{}).Err(); err == nil {
		// The documents are someone else's, unless another process has just made the store.
		if _, err = b.descriptor(ctx); errors.Is(err, errDescriptorGone) {
			return fmt.Errorf("%w: %s has other documents", idem.ErrNotStore, b.namespace())
		}
		return err
	} else if !errors.Is(err, mongo.ErrNoDocuments) {
		return unavailable(ctx, err)
	}
	if err := b.createCollections(ctx, sharded); err != nil {
		return fmt.Errorf("creating %s: %w", b.namespace(), unavailable(ctx, err))
	}
	now, err := b.now(ctx)
	if err != nil {
		return err
	}
	fresh := descriptor{Format: formatVersion, Name: rand.Text(), Since: now.UnixMicro()}
	return b.within(ctx, func(ctx context.Context) error {
		_, err := b.meta.UpdateOne(ctx, theDescriptor, bson.M{"$setOnInsert": fresh}, options.UpdateOne().SetUpsert(true))
		return err
	})
}

func (b *backend) createCollections(ctx context.Context, sharded bool) error {
	if err := b.db.CreateCollection(ctx, b.meta.Name()); err != nil && !hasCode(err, namespaceExists) {
		return err
	}
	_, err := b.records.Indexes().CreateMany(ctx, []mongo.IndexModel{
		index("expires", "expires"), index("leaseUntil", "leaseUntil"), index("reference", "reference"), index("requestIDs", "requestIDs"),
	})
	if err != nil || !sharded {
		return err
	}
	return b.admin().RunCommand(ctx, bson.D{{Key: "shardCollection", Value: b.namespace()}, {Key: "key", Value: bson.M{"_id": "hashed"}}}).Err()
}

// checkCollection refuses a store that has lost its records, or would lose them.
func (b *backend) checkCollection(ctx context.Context) error {
	var found []mongo.CollectionSpecification
	var indexes []mongo.IndexSpecification
	err := b.within(ctx, func(ctx context.Context) (err error) {
		found, err = b.db.ListCollectionSpecifications(ctx, bson.M{"name": b.records.Name()})
		if err == nil && len(found) > 0 {
			indexes, err = b.records.Indexes().ListSpecifications(ctx)
		}
		return err
	})
	if err != nil {
		return err
	}
	dropped := fmt.Errorf("%w: %s was dropped, or has lost its indexes; to start with an empty store, drop its meta collection too", idem.ErrDamaged, b.namespace())
	if len(found) == 0 {
		return dropped
	}
	capped, _ := found[0].Options.Lookup("capped").BooleanOK()
	harmful := func(i mongo.IndexSpecification) bool { // a duplicate in another index would pass for a key that is taken
		return i.ExpireAfterSeconds != nil || i.Name != idIndex && i.Unique != nil && *i.Unique
	}
	if capped || slices.ContainsFunc(indexes, harmful) {
		return fmt.Errorf("%w: %s is capped, or has a TTL index or a unique one", ErrNotDurable, b.namespace())
	}
	if !hasIndex(indexes, "expires") { // a stray write has made it anew
		return dropped
	}
	b.uuid = found[0].UUID
	return nil
}

// checkNotReplaced is for Horizon: a read of a dropped collection finds nothing, which must not pass for proof.
func (b *backend) checkNotReplaced(ctx context.Context) error {
	return b.within(ctx, func(ctx context.Context) error {
		return b.db.RunCommand(ctx, bson.D{
			{Key: "find", Value: b.records.Name()}, {Key: "filter", Value: bson.M{"_id": 0}}, {Key: "collectionUUID", Value: b.uuid},
		}).Err()
	})
}
