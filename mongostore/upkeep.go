package mongostore

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// Beside the records, the store keeps house: it sweeps, notes its retention for Horizon, and counts.

const sweepBatch = 1000

// Sweep deletes expired records, a thousand to a command, and returns how many.
// The store calls it in the background. It only frees space: an expired record is
// absent whether or not it has been swept. Any number of processes can sweep at once.
func (s *Store) Sweep(ctx context.Context) (swept int, err error) { return driver.Sweep(ctx, s.Store) }

func (b *backend) SweepEvery() time.Duration { return b.opts.SweepEvery }

func (b *backend) SweepSome(ctx context.Context) (deleted int, more bool, err error) {
	var found int
	err = b.within(ctx, func(ctx context.Context) (err error) {
		found, deleted, err = b.deleteExpired(ctx)
		return err
	})
	return deleted, found == sweepBatch, err
}

func (b *backend) deleteExpired(ctx context.Context) (found, deleted int, err error) {
	now, err := b.now(ctx)
	if err != nil {
		return 0, 0, err
	}
	due := bson.M{"$lte": now.UnixMicro()}
	batches, err := aggregate[struct {
		IDs []documentID `bson:"ids"`
	}](ctx, b.records, bson.M{"$match": bson.M{"expires": due}}, bson.M{"$limit": sweepBatch}, bson.M{"$group": bson.M{"_id": nil, "ids": bson.M{"$push": "$_id"}}})
	if len(batches) == 0 {
		return 0, 0, err
	}
	// The expiry is checked again, so a key that was just claimed anew keeps its record.
	result, err := b.records.DeleteMany(ctx, bson.M{"_id": bson.M{"$in": batches[0].IDs}, "expires": due})
	if err != nil {
		return 0, 0, err
	}
	return len(batches[0].IDs), int(result.DeletedCount), nil
}

// lastUse returns the time until which the latest retention was in use.
func (d *descriptor) lastUse() int64 {
	return slices.Max(slices.AppendSeq([]int64{0}, maps.Values(d.Retentions)))
}

// describedNow returns the descriptor, and the time in its unit.
func (b *backend) describedNow(ctx context.Context) (descriptor, int64, error) {
	d, err := b.descriptor(ctx)
	if err != nil {
		return d, 0, err
	}
	now, err := b.now(ctx)
	return d, now.UnixMicro(), err
}

// NoteRetention records that this store's retention is in use until the next sweep. The latest one
// before it is taken to have been in use until now, in case its processes could not say so.
func (b *backend) NoteRetention(ctx context.Context) error {
	if b.opts.Tool {
		return nil
	}
	d, now, err := b.describedNow(ctx)
	if err != nil {
		return err
	}
	uses := bson.M{}
	for retention, until := range d.Retentions {
		if until == d.lastUse() {
			uses["retentions."+retention] = now
		}
	}
	uses["retentions."+strconv.FormatInt(int64(b.opts.Retention), 10)] = now + b.opts.SweepEvery.Microseconds()
	return b.updateDescriptor(ctx, bson.M{"$max": uses})
}

// Horizon goes by the retentions of all processes, past and present. A retention bounds it while
// it is in use, as this store's and the latest always are. After that, no record that was settled
// since it was given up can have expired by it. Horizon cannot know of a restore.
func (b *backend) Horizon(ctx context.Context) (idem.Horizon, error) {
	d, now, err := b.describedNow(ctx)
	if err == nil {
		err = b.checkNotReplaced(ctx)
	}
	if err != nil {
		return idem.Horizon{}, err
	}
	since := d.Since
	for text, until := range d.Retentions {
		nanos, err := strconv.ParseInt(text, 10, 64)
		if err != nil {
			return idem.Horizon{}, errImpossibleDocument
		}
		retention := time.Duration(nanos)
		if until == d.lastUse() || retention == b.opts.Retention && !b.opts.Tool {
			until = now
		}
		since = max(since, min(now-retention.Microseconds(), until))
	}
	return idem.Horizon{Since: time.UnixMicro(since)}, nil
}

// Gauges takes Records from the servers' statistics, which can be off after a crash or while
// a chunk moves. IndexBytes is a part of DiskBytes.
func (b *backend) Gauges(ctx context.Context, stats *idem.Stats) error {
	return b.within(ctx, func(ctx context.Context) error {
		shards, err := aggregate[struct {
			Records    int64 `bson:"count"`
			Orphans    int64 `bson:"numOrphanDocs"`
			DiskBytes  int64 `bson:"totalSize"`
			IndexBytes int64 `bson:"totalIndexSize"`
		}](ctx, b.records, bson.M{"$collStats": bson.M{"storageStats": bson.M{}}}, bson.M{"$replaceWith": "$storageStats"})
		if err != nil {
			return err
		}
		for _, shard := range shards {
			stats.Records += shard.Records - shard.Orphans
			stats.DiskBytes += shard.DiskBytes
			stats.IndexBytes += shard.IndexBytes
		}
		return b.countOpen(ctx, stats)
	})
}

func (b *backend) countOpen(ctx context.Context, stats *idem.Stats) error {
	now, err := b.now(ctx)
	if err != nil {
		return err
	}
	inFlight := bson.M{"$and": []bson.M{{"$eq": bson.A{"$state", int32(idem.StateInFlight)}}, {"$gt": bson.A{"$leaseUntil", now.UnixMicro()}}}}
	groups, err := aggregate[struct {
		InFlight bool  `bson:"_id"`
		Count    int64 `bson:"count"`
		Oldest   int64 `bson:"oldest"`
	}](ctx, b.records, bson.M{"$match": bson.M{"leaseUntil": exists}}, bson.M{"$match": isLive(now.UnixMicro())},
		bson.M{"$group": bson.M{"_id": inFlight, "count": bson.M{"$sum": 1}, "oldest": bson.M{"$min": "$created"}}})
	for _, group := range groups {
		if group.InFlight {
			stats.InFlight = group.Count
		} else {
			stats.Indeterminate, stats.OldestIndeterminate = group.Count, now.Sub(time.UnixMicro(group.Oldest))
		}
	}
	return err
}
