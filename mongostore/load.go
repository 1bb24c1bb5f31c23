package mongostore

import (
	"context"
	"slices"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"

	"github.com/idemkv/idemkv/driver"
)

// Load reads what a majority has, which is all that a replay needs. That view can lag, above all
// on a new primary, so a key that it does not show as settled is read again as the primary has it.
func (b *backend) Load(ctx context.Context, rows []*driver.Row) error {
	return b.within(ctx, func(ctx context.Context) error {
		if err := b.read(ctx, b.committed, rows, nil); err != nil {
			return err
		}
		open := slices.DeleteFunc(slices.Clone(rows), func(r *driver.Row) bool { return r.State.Settled() && r.Live(r.Now) })
		committed := make([]int64, len(open))
		for i, r := range open {
			committed[i] = r.Revision
		}
		err := b.read(ctx, b.records, open, nil)
		for i, r := range open {
			r.Unconfirmed = r.Revision != committed[i]
		}
		return err
	})
}

// Confirm makes a linearizable read, which the primary answers once a majority has all that it saw.
func (b *backend) Confirm(ctx context.Context, rows []*driver.Row) error {
	return b.within(ctx, func(ctx context.Context) error { return b.read(ctx, b.confirmed, rows, nil) })
}

// read fills in rows with one query. They can name a key more than once.
func (b *backend) read(ctx context.Context, from *mongo.Collection, rows []*driver.Row, projection bson.M) error {
	if len(rows) == 0 {
		return nil
	}
	now, err := b.now(ctx)
	if err != nil {
		return err
	}
	ids, byID := make([]documentID, 0, len(rows)), make(map[driver.ID][]*driver.Row, len(rows))
	for _, r := range rows {
		id := r.ID()
		if byID[id] = append(byID[id], r); len(byID[id]) == 1 {
			ids = append(ids, documentIDOf(id))
		}
		*r = *driver.RowFor(id)
		r.Now = now
	}
	// A batch with room to spare ends the cursor, which saves a round trip.
	find := options.Find().SetHint(idIndex).SetBatchSize(int32(len(ids) + 1))
	if projection != nil {
		find.SetProjection(projection)
	}
	cursor, err := from.Find(ctx, bson.M{"_id": bson.M{"$in": ids}}, find)
	if err != nil {
		return err
	}
	defer cursor.Close(ctx)
	for cursor.Next(ctx) {
		id, err := idIn(cursor.Current)
		if err != nil {
			return err
		}
		for _, r := range byID[id.driverID()] {
			decode(cursor.Current, r)
		}
	}
	return cursor.Err()
}
