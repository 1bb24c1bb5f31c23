package storetest

import (
	"context"
	"slices"
	"time"

	"github.com/idemkv/idemkv/idem"
)

func requests(keys []string, options ...option) []idem.Request {
	reqs := make([]idem.Request, len(keys))
	for i, key := range keys {
		reqs[i] = request(key, options...)
	}
	return reqs
}

// claimBatch checks each item's error; ErrorIs with nil matches only nil.
func (f *fixture) claimBatch(reqs []idem.Request, want ...error) []idem.ClaimAnswer {
	f.t.Helper()
	answers := as[idem.Batcher](f).ClaimBatch(f.ctx, reqs)
	f.Len(answers, len(want))
	for i, a := range answers {
		f.ErrorIs(a.Err, want[i], "item %d", i)
		f.Equal(a.Err != nil, a.Token.IsZero(), "item %d", i)
	}
	return answers
}

var batchTests = []test{
	{"each claim gets the answer of a single call", func(f *fixture) {
		f.arrange()
		reqs := []idem.Request{request("new"), request(""), request("completed", otherPayload), request("k", waiting(-1))}
		want := []error{nil, idem.ErrInvalid, idem.ErrConflict, idem.ErrInvalid}
		for _, s := range situations {
			reqs, want = append(reqs, request(s.key)), append(want, s.refusal)
		}
		f.takeEvents()
		answers := f.claimBatch(reqs, want...)
		f.Len(f.takeEvents(), len(reqs))
		for i, s := range situations {
			f.same(f.get(s.key), answers[4+i].Record)
		}
		f.claimBatch(nil)
	}},

	{"the first of a key's claims wins, and the others do not wait for it", func(f *fixture) {
		f.put("abandoned", idem.Abandon)
		f.claimBatch([]idem.Request{
			request("k"), request("abandoned"), request("k", waiting(forever)), request("abandoned", takeOver),
			request("k", otherPayload), request("abandoned", takeOver, waiting(forever)), request("k", inScope("merchant-2")),
		}, nil, idem.ErrIndeterminate, idem.ErrInFlight, nil, idem.ErrConflict, idem.ErrInFlight, nil)
	}},

	{"a claim can wait for someone else's attempt", func(f *fixture) {
		batcher, owner := as[idem.Batcher](f), f.acquire("k", withLease(forever))
		done := make(chan []idem.ClaimAnswer, 1)
		go func() {
			done <- batcher.ClaimBatch(f.ctx, requests([]string{"k", "new", "k"}, waiting(forever), withLease(forever)))
		}()
		f.awaitWaiters(1)
		f.inState(idem.StateInFlight, "new")
		f.report(owner, idem.Release)
		answers := <-done
		f.NoError(answers[0].Err)
		f.NoError(answers[1].Err)
		f.ErrorIs(answers[2].Err, idem.ErrInFlight)
	}},

	{"a batch does not wait out its own leases", func(f *fixture) {
		f.acquire("k", withLease(forever))
		f.claimBatch([]idem.Request{request("k", waiting(forever)), request("new", withLease(shortLease))}, idem.ErrInFlight, nil)
	}},

	{"a key's updates apply in order, on a cancelled context too", func(f *fixture) {
		a, b := f.acquire("a").Token, f.acquire("b").Token
		f.takeEvents()
		answers := as[idem.Batcher](f).UpdateBatch(f.cancelled(), []idem.TokenUpdate{
			{Token: a, Update: idem.Update{Kind: idem.Renew, Checkpoint: []byte("sent")}},
			{Token: b, Update: updateOf(idem.Release, "b")},
			{Token: a, Update: updateOf(idem.Complete, "first")},
			{Token: b, Update: updateOf(idem.Complete, "b")},
			{Token: a, Update: updateOf(idem.Complete, "second")},
			{Token: a, Update: updateOf(idem.Fail, "third")},
			{Update: updateOf(idem.Complete, "no token")},
		})
		want := []error{nil, nil, nil, idem.ErrStale, nil, idem.ErrSettled, idem.ErrInvalid}
		f.Len(answers, len(want))
		for i, answer := range answers {
			f.ErrorIs(answer.Err, want[i], "item %d", i)
		}
		f.Len(f.takeEvents(), len(want)-1)
		f.sameResult(resultOf("first"), f.get("a").Result)
		f.same(f.get("a"), answers[2].Record)
		f.Equal("sent", string(answers[2].Record.Checkpoint))
	}},

	{"a cancelled batch claims nothing", func(f *fixture) {
		reqs := requests(numbered("k", 10))
		for _, a := range as[idem.Batcher](f).ClaimBatch(f.cancelled(), reqs) {
			f.ErrorIs(a.Err, context.Canceled)
		}
		f.claimBatch(reqs, make([]error, len(reqs))...)
	}},

	{"large batches in opposite orders win each key once", func(f *fixture) {
		batcher, keys := as[idem.Batcher](f), numbered("k", 1500)
		var answers [2][]idem.ClaimAnswer
		together(2, func(i int) {
			reqs := requests(keys, withLease(time.Hour))
			if i == 1 {
				slices.Reverse(reqs)
			}
			answers[i] = batcher.ClaimBatch(f.ctx, reqs)
		})
		var updates []idem.TokenUpdate
		for _, a := range slices.Concat(answers[:]...) {
			if a.Err == nil {
				updates = append(updates, idem.TokenUpdate{Token: a.Token, Update: updateOf(idem.Complete, a.Record.Key)})
			} else {
				f.ErrorIs(a.Err, idem.ErrInFlight)
			}
		}
		f.Len(updates, len(keys))
		for _, a := range batcher.UpdateBatch(f.ctx, updates) {
			f.NoError(a.Err)
		}
		f.reopen()
		for i, a := range f.claimBatch(requests(keys), slices.Repeat([]error{idem.ErrCompleted}, len(keys))...) {
			f.sameResult(resultOf(keys[i]), a.Record.Result)
		}
	}},
}
