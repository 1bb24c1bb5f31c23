package main

import (
	"context"
	"errors"
	"time"

	"github.com/idemkv/idemkv"
)

// A message is one delivery of an event.
type message struct {
	Producer string
	EventID  string // the same in each delivery, unlike a broker's delivery tag
	Payload  []byte
}

// A disposition is what the broker is told about a message.
type disposition string

const (
	acknowledge disposition = "acknowledged"
	redeliver   disposition = "redelivered"
	deadLetter  disposition = "dead-lettered"
)

// The errors with which a handler proves that it did nothing. Any other leaves that open.
var (
	errBusy     = errors.New("not accepted, try again")
	errRejected = errors.New("rejected for good")
)

// batchTime bounds the work on one batch, because nothing renews its leases.
const batchTime = time.Minute

// consume handles each event of a batch at most once. The claims share their
// syncs, and so do the outcomes. The price is that a crash in between leaves the
// whole batch to be reconciled.
func consume(ctx context.Context, store idemkv.Batcher, batch []message, handle func(context.Context, message) error) []disposition {
	ctx, cancel := context.WithTimeout(ctx, batchTime)
	defer cancel()
	requests := make([]idemkv.Request, len(batch))
	for i, m := range batch {
		requests[i] = idemkv.Request{
			Scope: m.Producer, Key: m.EventID, Operation: "credit", Fingerprint: idemkv.FingerprintOf(m.Payload),
			Lease:     2 * batchTime,
			Retention: 14 * 24 * time.Hour, // longer than the broker keeps a message
		}
	}

	dispositions := make([]disposition, len(batch))
	var updates []idemkv.TokenUpdate
	var owned []int
	for i, claim := range store.ClaimBatch(ctx, requests) {
		if claim.Err != nil {
			dispositions[i] = afterRefusal(claim.Err)
			continue
		}
		err := errBusy
		if ctx.Err() == nil {
			err = handle(ctx, batch[i])
		}
		var kind idemkv.UpdateKind
		kind, dispositions[i] = afterHandling(err)
		updates = append(updates, idemkv.TokenUpdate{Token: claim.Token, Update: idemkv.Update{Kind: kind}})
		owned = append(owned, i)
	}
	for j, answer := range store.UpdateBatch(ctx, updates) {
		if answer.Err != nil { // the claim still stands, so the next delivery does not run
			dispositions[owned[j]] = redeliver
		}
	}
	return dispositions
}

func afterHandling(err error) (idemkv.UpdateKind, disposition) {
	switch {
	case err == nil:
		return idemkv.Complete, acknowledge
	case errors.Is(err, errBusy):
		return idemkv.Release, redeliver
	case errors.Is(err, errRejected):
		return idemkv.Fail, acknowledge
	}
	// The store holds no payload, so the message is kept until the record is reconciled.
	return idemkv.Abandon, deadLetter
}

func afterRefusal(err error) disposition {
	switch {
	case errors.Is(err, idemkv.ErrCompleted), errors.Is(err, idemkv.ErrFailed):
		return acknowledge
	case errors.Is(err, idemkv.ErrIndeterminate), errors.Is(err, idemkv.ErrConflict),
		errors.Is(err, idemkv.ErrInvalid), errors.Is(err, idemkv.ErrTooLarge):
		return deadLetter // another delivery would get the same answer
	}
	// The store is down, or the event is in flight, perhaps earlier in this batch.
	// That attempt may yet release the key, so this copy must not be acknowledged.
	return redeliver
}
