package mongostore

import (
	"cmp"
	"context"
	"iter"
	"math/rand/v2"
	"slices"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo/options"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

const (
	barePage = 512
	// resultsPage is small because each result can have megabytes.
	resultsPage = 32
)

// withoutResult keeps the checkpoint, which also holds Restored and Resolution.
var withoutResult = bson.M{"result": 0}

// Search finds keys with a cursor, and reads their rows page by page, so that a slow
// caller still gets fresh ones.
func (b *backend) Search(ctx context.Context, q idem.Query) iter.Seq2[*driver.Row, error] {
	return func(yield func(*driver.Row, error) bool) {
		if err := b.search(withoutSession(ctx), &q, yield); err != nil {
			yield(nil, unavailable(ctx, err))
		}
	}
}

func (b *backend) search(ctx context.Context, q *idem.Query, yield func(*driver.Row, error) bool) error {
	now, err := b.now(ctx)
	if err != nil {
		return err
	}
	projection, pageSize := withoutResult, barePage
	if q.WithResults {
		projection, pageSize = nil, resultsPage
	}
	pageSize = min(cmp.Or(q.Limit, pageSize), pageSize)
	cursor, err := b.records.Find(ctx, filterOf(q, now.UnixMicro()), options.Find().SetProjection(bson.M{"_id": 1}).SetBatchSize(int32(pageSize)))
	if err != nil {
		return err
	}
	defer cursor.Close(ctx)

	// All indeterminate keys are taken at once and shuffled, so that a reconciler with time
	// for only a part does not always get the same.
	shuffled := q.State == idem.StateIndeterminate
	seen := map[driver.ID]bool{} // a cursor meets a record again if a write moves it in the index
	for more := true; more; {
		var ids []driver.ID
		for shuffled || len(ids) < pageSize {
			if more = cursor.Next(ctx); !more {
				break
			}
			found, err := idIn(cursor.Current)
			if err != nil {
				return err
			}
			if id := found.driverID(); !seen[id] {
				ids, seen[id] = append(ids, id), true
			}
		}
		if shuffled {
			rand.Shuffle(len(ids), func(i, k int) { ids[i], ids[k] = ids[k], ids[i] })
		}
		for page := range slices.Chunk(ids, pageSize) {
			rows := make([]*driver.Row, len(page))
			for i, id := range page {
				rows[i] = driver.RowFor(id)
			}
			if err := b.within(ctx, func(ctx context.Context) error { return b.read(ctx, b.records, rows, projection) }); err != nil {
				return err
			}
			for _, row := range rows {
				if !yield(row, nil) {
					return nil
				}
			}
		}
	}
	return cursor.Err()
}

func isLive(now int64) bson.M { return bson.M{"expires": bson.M{"$not": bson.M{"$lte": now}}} }

// filterOf narrows a search. Query.Select has the last word on each record.
func filterOf(q *idem.Query, now int64) bson.M {
	conditions := []bson.M{isLive(now)}
	add := func(wanted bool, field string, condition any) {
		if wanted {
			conditions = append(conditions, bson.M{field: condition})
		}
	}
	keyWith := func(scope any) bson.D {
		return bson.D{{Key: "key", Value: []byte(q.Key)}, {Key: "scope", Value: scope}}
	}
	add(q.Key != "", "_id", bson.M{"$gt": keyWith(bson.MinKey{}), "$lt": keyWith(bson.MaxKey{})})
	add(q.Scope != "", "_id.scope", []byte(q.Scope))
	add(q.Reference != "", "reference", []byte(q.Reference))
	add(q.RequestID != "", "requestIDs", []byte(q.RequestID))
	// Nanoseconds are cut off, so both bounds are inclusive here.
	add(!q.Since.IsZero(), "created", bson.M{"$gte": q.Since.UnixMicro()})
	add(!q.Until.IsZero(), "created", bson.M{"$lte": q.Until.UnixMicro()})
	add(q.State.Settled(), "state", int32(q.State))
	add(q.State == idem.StateInFlight, "leaseUntil", bson.M{"$gt": now})
	// An abandoned record's lease can end ahead of now, by the clock of the process that wrote it.
	add(q.State == idem.StateIndeterminate, "leaseUntil", exists)
	add(q.State == idem.StateIndeterminate, "$nor", []bson.M{{"state": int32(idem.StateInFlight), "leaseUntil": bson.M{"$gt": now}}})
	return bson.M{"$and": conditions}
}
