package mongostore

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// A process stamps a write before it sends it, and nothing bounds how late it arrives. So that
// a copy cannot miss such a write, the shard also dates each settled record, as "written".
// A watermark is earlier than every shard's clock and than every update that a shard is running.
// A write that does not show yet will therefore be dated after it, and Changed looks at both times.

const (
	// watermarkMargin covers the writes that are on their way to a server, and a failover
	// to a member whose clock is a little behind.
	watermarkMargin = 2 * time.Second
	changedPage     = 1000
)

// trackingIndexes slow every write, so only a store that is being followed has them.
func trackingIndexes() []mongo.IndexModel {
	return []mongo.IndexModel{index("copy_written", "written"), index("copy_updated", "updated"), index("copy_erased", "noResult", "expires")}
}

// Import implements idem.Portable. It imports none of the records if one has a result
// above ResultBytesLimit, and returns idem.ErrTooLarge.
func (s *Store) Import(ctx context.Context, records []idem.Stored, compareOnly bool) ([]idem.Match, error) {
	for i := range records {
		if size := len(records[i].Result.Body); size > ResultBytesLimit && !compareOnly {
			return nil, fmt.Errorf("%w: a result has %d bytes, and a MongoDB document has room for %d", idem.ErrTooLarge, size, ResultBytesLimit)
		}
	}
	return s.Store.Import(ctx, records, compareOnly)
}

func (b *backend) Watermark(ctx context.Context, track bool) (mark driver.Watermark, err error) {
	if track { // without Timeout, since it reads every record the first time
		if _, err := b.records.Indexes().CreateMany(withoutSession(ctx), trackingIndexes()); err != nil {
			return mark, unavailable(ctx, err)
		}
	}
	d, err := b.descriptor(ctx)
	if err != nil {
		return mark, err
	}
	mark.Store = "mongostore " + d.Name
	err = b.within(ctx, func(ctx context.Context) (err error) {
		if mark.Server, err = b.metaPrimary(ctx); err != nil {
			return err
		}
		if mark.Durable, err = b.durableBefore(ctx); err == nil {
			mark.Now, err = b.now(ctx)
		}
		return err
	})
	return mark, err
}

// metaPrimary names the primary that holds the meta collection. A clone can have the same address, so
// the name includes since when that process has been counting the uses of an index.
func (b *backend) metaPrimary(ctx context.Context) (string, error) {
	servers, err := aggregate[struct {
		Host     string `bson:"host"`
		Accesses struct {
			Since time.Time `bson:"since"`
		} `bson:"accesses"`
	}](ctx, b.meta, bson.M{"$indexStats": bson.M{}}, bson.M{"$match": bson.M{"name": idIndex}})
	if len(servers) == 0 {
		return "", cmp.Or(err, errDescriptorGone)
	}
	return fmt.Sprint(servers[0].Host, " ", servers[0].Accesses.Since.UnixMilli()), nil
}

// durableBefore reads the clocks first, so that an update which it then finds is not older than it seems.
func (b *backend) durableBefore(ctx context.Context) (time.Time, error) {
	earliest, err := b.now(ctx)
	if err != nil {
		return earliest, err
	}
	if b.opts.Now == nil {
		shard, err := earliestClock(ctx, b.records)
		if err != nil {
			return earliest, err
		}
		earliest = slices.MinFunc([]time.Time{earliest, shard}, time.Time.Compare)
	}
	updating := bson.M{"$or": []bson.M{{"op": "update", "ns": b.namespace()}, {"command.update": b.records.Name(), "command.$db": b.db.Name()}}}
	longest, err := aggregate[struct {
		Micros int64 `bson:"micros"`
	}](ctx, b.admin(), bson.M{"$currentOp": bson.M{"allUsers": true}}, bson.M{"$match": updating},
		bson.M{"$group": bson.M{"_id": nil, "micros": bson.M{"$max": "$microsecs_running"}}})
	if len(longest) > 0 {
		earliest = earliest.Add(-time.Duration(longest[0].Micros) * time.Microsecond)
	}
	return earliest.Add(-watermarkMargin), err
}

// A walk goes through the settled records that match a filter, in the order of an indexed field.
// Where it stands is a value of that field.
type walk struct {
	field  string
	filter bson.M
}

// walksSince returns the walk that works without trackingIndexes, and then the three that
// together find the same with them.
func walksSince(since time.Time) []walk {
	written, updated := bson.M{"written": bson.M{"$gte": since}}, bson.M{"updated": bson.M{"$gte": since.UnixMicro()}}
	erased := bson.M{"noResult": true}
	return []walk{
		{"expires", bson.M{"$or": []bson.M{written, updated, erased}}},
		{"written", written},
		{"updated", bson.M{"$and": []bson.M{updated}, "$nor": []bson.M{written}}},
		{"expires", bson.M{"$and": []bson.M{erased}, "$nor": []bson.M{written, updated}}},
	}
}

// positionFormat has a walk's number, and the value at which its next page begins.
const positionFormat = "%d %d"

// dawn is before every record's times, as microseconds and as a BSON date.
const dawn = -1 << 62

func (b *backend) Changed(ctx context.Context, since time.Time, after string) (keys []driver.ID, next string, err error) {
	ctx = withoutSession(ctx)
	walks, number, from := walksSince(since), 0, int64(dawn)
	if after != "" {
		if _, err := fmt.Sscanf(after, positionFormat, &number, &from); err != nil || number < 0 || number >= len(walks) {
			return nil, "", idem.ErrForeignSpan
		}
	} else if !since.IsZero() {
		indexes, err := b.records.Indexes().ListSpecifications(ctx)
		if err != nil {
			return nil, "", unavailable(ctx, err)
		}
		if hasIndex(indexes, "copy_written") {
			number = 1
		}
	}
	keys, rest, err := b.page(ctx, walks[number], from)
	switch {
	case rest != nil:
		next = fmt.Sprintf(positionFormat, number, *rest)
	case number > 0 && number+1 < len(walks):
		next = fmt.Sprintf(positionFormat, number+1, dawn)
	}
	return keys, next, unavailable(ctx, err)
}

// page returns the keys from a value on, and the value at which the rest begins, if there is any.
// It never parts records with the same value. Its read is linearizable, so Load then shows them.
func (b *backend) page(ctx context.Context, w walk, from int64) (keys []driver.ID, rest *int64, err error) {
	var start any = from
	if w.field == "written" {
		start = bson.DateTime(from)
	}
	filter := bson.M{"$and": []bson.M{w.filter, {w.field: bson.M{"$gte": start}}}, "state": bson.M{"$in": []int32{int32(idem.StateCompleted), int32(idem.StateFailed)}}}
	cursor, err := b.confirmed.Find(ctx, filter, options.Find().SetSort(bson.M{w.field: 1}).SetProjection(bson.M{w.field: 1}).SetBatchSize(changedPage+changedPage/4))
	if err != nil {
		return nil, nil, err
	}
	defer cursor.Close(ctx)
	for last := from; cursor.Next(ctx); {
		value, ok := cursor.Current.Lookup(w.field).DateTimeOK()
		if !ok {
			value, ok = cursor.Current.Lookup(w.field).AsInt64OK()
		}
		id, err := idIn(cursor.Current)
		switch {
		case err != nil || !ok:
			return nil, nil, errImpossibleDocument
		case len(keys) >= changedPage && value != last:
			// Not value itself: a record can get one in between before the next page is read.
			return keys, new(last + 1), nil
		}
		keys, last = append(keys, id.driverID()), value
	}
	return keys, nil, cursor.Err()
}

// bookmarkField makes a field's name of any text.
func bookmarkField(source string) string { return "x" + hex.EncodeToString([]byte(source)) }

func (b *backend) Bookmark(ctx context.Context, source string) (string, error) {
	d, err := b.descriptor(ctx)
	return string(d.Bookmarks[bookmarkField(source)]), err
}

func (b *backend) SetBookmark(ctx context.Context, source, text string) error {
	now, err := b.now(ctx)
	if err != nil {
		return err
	}
	return b.updateDescriptor(ctx, bson.M{"$set": bson.M{"bookmarks." + bookmarkField(source): []byte(text)}, "$max": bson.M{"since": now.UnixMicro()}})
}
