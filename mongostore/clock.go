package mongostore

import (
	"context"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"

	"github.com/idemkv/idemkv/internal/ctxwait"
)

// Each shard and each mongos has a clock of its own, so the store picks one: that of the primary
// which holds the meta collection. A process reads it every second, and counts on from there
// with its monotonic clock. Processes thus agree to within a round trip, however their own
// clocks are set. Who owns a key never depends on that: revisions decide it.

// clockEvery is the pause between two readings.
const clockEvery = time.Second

// A reading is the store's time at one moment of this process.
type reading struct{ store, local time.Time }

func (r *reading) at(local time.Time) time.Time { return r.store.Add(local.Sub(r.local)) }

// holdsAt is false after this machine has slept, which only its wall clock counts.
func (r *reading) holdsAt(local time.Time) bool {
	return r != nil && (local.Round(0).Sub(r.local.Round(0))-local.Sub(r.local)).Abs() < clockEvery
}

// corrected returns the reading after a server has answered with its time. It keeps to r, or at
// first to this machine's clock, unless the answer proves that wrong. A slow answer proves little,
// so it does not make the clock jump.
func (r *reading) corrected(server, asked, answered time.Time) *reading {
	guess := answered.Round(0)
	if r.holdsAt(answered) {
		guess = r.at(answered)
	}
	if latest := server.Add(answered.Sub(asked) + time.Millisecond); guess.After(latest) { // the server cuts off microseconds
		guess = latest
	} else if guess.Before(server) {
		guess = server
	}
	return &reading{guess, answered}
}

// now returns the store's time, in whole microseconds.
func (b *backend) now(ctx context.Context) (time.Time, error) {
	if b.opts.Now != nil {
		return time.UnixMicro(b.opts.Now().UnixMicro()), nil
	}
	if !b.clock.Load().holdsAt(time.Now()) {
		if err := b.within(ctx, b.readClock); err != nil {
			return time.Time{}, err
		}
	}
	return time.UnixMicro(b.clock.Load().at(time.Now()).UnixMicro()), nil
}

func (b *backend) readClock(ctx context.Context) error {
	asked := time.Now()
	server, err := earliestClock(ctx, b.meta)
	if err == nil && time.Since(asked) > clockEvery { // as after an election; so slow an answer would let a wrong clock pass
		asked = time.Now()
		server, err = earliestClock(ctx, b.meta)
	}
	if err == nil {
		b.clock.Store(b.clock.Load().corrected(server, asked, time.Now()))
	}
	return err
}

func (b *backend) followClock() {
	for ctxwait.Sleep(b.life, clockEvery) {
		_ = b.within(b.life, b.readClock) // the last reading serves through an outage
	}
}

// earliestClock asks the primaries that hold a collection. $$NOW and hello would tell the time of mongos.
func earliestClock(ctx context.Context, collection *mongo.Collection) (time.Time, error) {
	clocks, err := aggregate[struct {
		Time time.Time `bson:"localTime"`
	}](ctx, collection, bson.M{"$collStats": bson.M{}}, bson.M{"$sort": bson.M{"localTime": 1}})
	switch {
	case err != nil:
		return time.Time{}, err
	case len(clocks) == 0:
		return time.Time{}, errDescriptorGone
	}
	return clocks[0].Time, nil
}
