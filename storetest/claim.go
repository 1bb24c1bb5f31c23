package storetest

import (
	"slices"
	"time"

	"github.com/idemkv/idemkv/idem"
)

var claimTests = []test{
	{"a former fingerprint counts as the same, and is not stored", func(f *fixture) {
		upgraded := func(req *idem.Request) {
			req.FormerFingerprint, req.Fingerprint = req.Fingerprint, idem.FingerprintOf([]byte("version 2"))
		}
		f.put("old", idem.Complete)
		f.refused(idem.ErrCompleted, "old", upgraded)
		f.refused(idem.ErrConflict, "old", upgraded, func(req *idem.Request) { req.Operation = "another" })
		f.put("new", idem.Complete, upgraded)
		f.refused(idem.ErrConflict, "new")
	}},

	{"a new key is acquired", func(f *fixture) {
		f.inState(idem.StateFree, "k")
		f.inState(idem.StateFree, "k") // Get never claims
		claim := f.acquire("k", withID("req-1"), withReference("order-1"))
		want := idem.Record{
			Scope: scope, Key: "k", Operation: request("k").Operation, Fingerprint: request("k").Fingerprint,
			State: idem.StateInFlight, RequestIDs: []string{"req-1"}, Reference: "order-1", Attempt: 1,
			CreatedAt: epoch, UpdatedAt: epoch, LeaseUntil: epoch.Add(lease),
		}
		f.same(want, claim.Record)
		f.Equal([]string{scope, "k"}, []string{claim.Token.Scope(), claim.Token.Key()})
		f.beforeAndAfterReopen(func() { f.same(want, f.get("k")) })
	}},

	{"a retry gets the record and changes nothing", func(f *fixture) {
		f.arrange()
		f.beforeAndAfterReopen(func() {
			for _, s := range situations {
				before := f.get(s.key)
				rec := f.refused(s.refusal, s.key, withID("retry"), withReference("another"), withLease(time.Hour))
				f.Equal(s.state, rec.State)
				f.same(before, rec)
				f.same(before, f.get(s.key))
				if s.state.Settled() {
					f.sameResult(resultOf(s.key), rec.Result)
				} else {
					f.sameResult(idem.Result{}, rec.Result)
				}
			}
		})
	}},

	{"another request conflicts in every state and sees no result", func(f *fixture) {
		f.arrange()
		otherOperation := func(req *idem.Request) { req.Operation += "?expand=1" }
		f.beforeAndAfterReopen(func() {
			for _, s := range situations {
				f.refused(s.refusal, s.key) // fills any cache
				before := f.get(s.key)
				want := before
				want.Result, want.Checkpoint = idem.Result{}, nil
				for _, other := range []option{otherPayload, otherOperation} {
					f.same(want, f.refused(idem.ErrConflict, s.key, other))
					f.same(want, f.refused(idem.ErrConflict, s.key, other, takeOver, waiting(forever)))
				}
				f.same(before, f.get(s.key))
			}
		})
	}},

	{"KeyOnly compares nothing", func(f *fixture) {
		f.arrange()
		for _, s := range situations {
			f.refused(s.refusal, s.key, keyOnly, func(req *idem.Request) { req.Operation = "another" })
		}
		f.put("k", idem.Complete, keyOnly)
		f.refused(idem.ErrCompleted, "k", keyOnly)
		f.refused(idem.ErrConflict, "k")
	}},

	{"a free key takes any request and starts afresh", func(f *fixture) {
		f.put("released", idem.Release, withID("old"), withReference("old"))
		f.put("voided", idem.Void, withID("old"), withReference("old"))
		expired := f.acquire("expired", withID("old"), withReference("old"), retainedFor(time.Minute))
		f.update(expired, idem.Update{Kind: idem.Complete, Result: resultOf("old"), Checkpoint: []byte("old")})
		f.advance(time.Minute)
		want := f.acquire("unused", otherPayload).Record
		for _, want.Key = range []string{"released", "voided", "expired"} {
			f.same(want, f.acquire(want.Key, otherPayload).Record)
			f.beforeAndAfterReopen(func() { f.same(want, f.get(want.Key)) })
		}
	}},

	{"TakeOver acquires only what is indeterminate or free", func(f *fixture) {
		f.arrange()
		for _, s := range situations {
			if s.state != idem.StateIndeterminate {
				f.refused(s.refusal, s.key, takeOver)
				continue
			}
			want := f.get(s.key)
			want.State, want.Attempt, want.RequestIDs = idem.StateInFlight, 2, []string{"id of " + s.key, "second"}
			want.UpdatedAt, want.LeaseUntil = f.now(), f.now().Add(lease)
			f.same(want, f.acquire(s.key, takeOver, withID("second")).Record)
			f.Equal("checkpoint of "+s.key, string(want.Checkpoint))
			f.beforeAndAfterReopen(func() { f.same(want, f.refused(idem.ErrInFlight, s.key, takeOver)) })
		}
		f.Equal(1, f.acquire("new", takeOver).Record.Attempt)
	}},

	{"IfAttempt takes over only the attempt that it names", func(f *fixture) {
		only := func(claim idem.Claim) option {
			return func(req *idem.Request) { req.TakeOver, req.IfAttempt = true, claim.Record.AttemptID() }
		}
		first := f.acquire("k")
		f.refused(idem.ErrStale, "k", only(first))
		f.report(first, idem.Abandon)
		second := f.put("k", idem.Abandon, only(first))
		f.refused(idem.ErrStale, "k", only(first))
		f.put("k", idem.Void, only(second))
		f.refused(idem.ErrStale, "k", only(second))
		f.inState(idem.StateFree, "k")

		f.advance(tick)
		f.put("k", idem.Abandon)
		f.refused(idem.ErrStale, "k", only(first))
	}},

	{"the first and the latest request IDs are kept", func(f *fixture) {
		ids := numbered("req-", idem.MaxRequestIDs+2)
		for _, id := range ids {
			f.put("k", idem.Abandon, takeOver, withID(id))
		}
		f.beforeAndAfterReopen(func() {
			f.Equal(slices.Concat(ids[:1], ids[3:]), f.get("k").RequestIDs)
			f.Equal(len(ids), f.get("k").Attempt)
		})
	}},

	{"scopes do not share a key", func(f *fixture) {
		f.arrange()
		for _, s := range situations {
			before := f.get(s.key)
			claim := f.acquire(s.key, inScope("merchant-2"), otherPayload)
			f.update(claim, updateOf(idem.Complete, "merchant-2"))
			f.sameResult(resultOf("merchant-2"), f.refused(idem.ErrCompleted, s.key, inScope("merchant-2"), otherPayload).Result)
			f.same(before, f.get(s.key))
		}
	}},

	{"identities are matched exactly", func(f *fixture) {
		identities := [][2]string{
			{"a", "bc"}, {"ab", "c"}, {"bc", "a"}, {"a:", "b"}, {"a", ":b"}, {"a\x00", "b"}, {"a", "\x00b"}, {"a", "b"}, {"a", "b\x00"},
			{"a", "B"}, {"a", "b "}, {"a", "\u00e9"}, {"a", "e\u0301"}, {"a", "\xff"}, {"a", "\xfe"}, {"a", "\ufffd"}, {"a", `\x62`}, {"a", "%"},
		}
		results := numbered("identity ", len(identities))
		for i, id := range identities {
			f.update(f.acquire(id[1], inScope(id[0])), updateOf(idem.Complete, results[i]))
		}
		f.beforeAndAfterReopen(func() {
			for i, id := range identities {
				f.sameResult(resultOf(results[i]), f.refused(idem.ErrCompleted, id[1], inScope(id[0])).Result)
			}
		})
	}},

	{"a caller's slices are its own", func(f *fixture) {
		scribble := func(rec idem.Record) {
			clear(rec.Result.Body)
			clear(rec.Checkpoint)
			clear(rec.RequestIDs)
		}
		claim := f.acquire("k", withID("req-1"))
		scribble(claim.Record)
		scribble(f.update(claim, idem.Update{Kind: idem.Renew, Checkpoint: []byte("step 1")}))
		scribble(f.get("k"))
		scribble(f.refused(idem.ErrInFlight, "k"))
		scribble(f.report(claim, idem.Complete))
		for range 3 {
			rec := f.refused(idem.ErrCompleted, "k")
			f.sameResult(resultOf("k"), rec.Result)
			f.Equal("step 1", string(rec.Checkpoint))
			f.Equal([]string{"req-1"}, rec.RequestIDs)
			scribble(rec)
			scribble(f.get("k"))
		}
	}},

	{"a closed store refuses every call", func(f *fixture) {
		claims := f.arrange()
		f.refused(idem.ErrCompleted, "completed")
		f.NoError(f.store.Close())
		f.NoError(f.store.Close())
		f.refused(idem.ErrClosed, "new")
		f.refused(idem.ErrClosed, "completed")
		_, err := f.store.Get(f.ctx, scope, "new")
		f.ErrorIs(err, idem.ErrClosed)
		_, err = f.store.Update(f.ctx, claims["in-flight"].Token, idem.Update{Kind: idem.Complete})
		f.ErrorIs(err, idem.ErrClosed)

		f.reopen()
		f.inState(idem.StateFree, "new")
		f.inState(idem.StateInFlight, "in-flight")
	}},
}
