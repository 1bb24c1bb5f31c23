package storetest

import (
	"time"

	"github.com/idemkv/idemkv/idem"
)

var stateAfter = map[idem.UpdateKind]idem.State{
	idem.Renew: idem.StateInFlight, idem.Complete: idem.StateCompleted, idem.Fail: idem.StateFailed,
	idem.Release: idem.StateFree, idem.Abandon: idem.StateIndeterminate, idem.Void: idem.StateFree,
}

// eachKind claims a key for each kind of update, calls meanwhile, and checks what the updates do.
func (f *fixture) eachKind(meanwhile func(claims []idem.Claim)) {
	var claims []idem.Claim
	for _, kind := range allKinds {
		claims = append(claims, f.acquire(kind.String()))
	}
	meanwhile(claims)
	for i, kind := range allKinds {
		rec, err := f.store.Update(f.cancelled(), claims[i].Token, updateOf(kind, kind.String()))
		f.NoError(err, "%s must go through on a cancelled context", kind)
		f.Equal(stateAfter[kind], rec.State, kind)
		f.sameTime(f.now(), rec.UpdatedAt)
		if rec.State != idem.StateFree {
			f.same(rec, f.get(kind.String()))
		}
	}
	f.beforeAndAfterReopen(func() {
		for _, kind := range allKinds {
			f.inState(stateAfter[kind], kind.String())
		}
	})
}

var updateTests = []test{
	{"each kind leads to its state", func(f *fixture) {
		f.eachKind(func([]idem.Claim) { f.advance(time.Second) })
	}},

	{"an owner keeps a lapsed lease until a take-over", func(f *fixture) {
		f.eachKind(func([]idem.Claim) { f.advance(10 * lease) })
	}},

	{"an owner can report after it has abandoned", func(f *fixture) {
		f.eachKind(func(claims []idem.Claim) {
			for _, claim := range claims {
				f.report(claim, idem.Abandon)
			}
		})
	}},

	{"a marshalled token survives a reopen", func(f *fixture) {
		f.eachKind(func(claims []idem.Claim) {
			f.reopen()
			for i := range claims {
				text, err := claims[i].Token.MarshalText()
				f.NoError(err)
				claims[i].Token = idem.Token{}
				f.NoError(claims[i].Token.UnmarshalText(text))
			}
		})
	}},

	{"Release frees nothing after a checkpoint or a take-over", func(f *fixture) {
		checkpointed := f.acquire("checkpointed")
		f.update(checkpointed, idem.Update{Kind: idem.Renew, Checkpoint: []byte("sent")})
		f.put("taken", idem.Abandon)
		for _, claim := range []idem.Claim{checkpointed, f.acquire("taken", takeOver)} {
			f.Equal(idem.StateIndeterminate, f.report(claim, idem.Release).State)
			f.refused(idem.ErrIndeterminate, claim.Record.Key)
			f.put(claim.Record.Key, idem.Void, takeOver)
			f.inState(idem.StateFree, claim.Record.Key)
		}
	}},

	{"a checkpoint and a reference stay until they are replaced", func(f *fixture) {
		claim := f.acquire("k", withReference("order-1"))
		for _, step := range []struct{ checkpoint, reference, want string }{
			{"one", "", "one order-1"}, {"", "", "one order-1"}, {"", "order-2", "one order-2"}, {"two", "", "two order-2"},
		} {
			f.update(claim, idem.Update{Kind: idem.Renew, Checkpoint: []byte(step.checkpoint), Reference: step.reference})
			rec := f.get("k")
			f.Equal(step.want, string(rec.Checkpoint)+" "+rec.Reference)
		}
	}},

	{"a late owner changes nothing", func(f *fixture) {
		var late []idem.Claim
		for _, kind := range allKinds {
			late = append(late, f.acquire(kind.String()))
			f.advance(lease)
			f.put(kind.String(), kind, takeOver, withLease(forever))
		}
		f.beforeAndAfterReopen(func() {
			for _, claim := range late {
				f.stale(claim)
			}
		})
	}},

	{"a token does not own the next use of its key", func(f *fixture) {
		earlier := []idem.Claim{f.put("released", idem.Release), f.put("expired", idem.Complete)}
		f.advance(retention)
		for _, claim := range earlier {
			f.stale(claim)
			f.acquire(claim.Record.Key)
			f.beforeAndAfterReopen(func() { f.stale(claim) })
		}
	}},

	{"a token with one wrong bit owns nothing", func(f *fixture) {
		claim := f.acquire("k")
		data, err := claim.Token.MarshalBinary()
		f.NoError(err)
		for i := len(data) - len(idem.Fence{}); i < len(data); i++ {
			data[i] ^= 1
			f.NoError(claim.Token.UnmarshalBinary(data))
			f.stale(claim)
			data[i] ^= 1
		}
	}},

	{"a settled record takes only a repetition, which changes nothing", func(f *fixture) {
		for _, settled := range []idem.UpdateKind{idem.Complete, idem.Fail} {
			claim := f.put(settled.String(), settled)
			want := f.get(settled.String())
			f.advance(time.Hour)
			f.beforeAndAfterReopen(func() {
				for _, kind := range allKinds {
					rec, err := f.store.Update(f.ctx, claim.Token, updateOf(kind, "another"))
					if kind == settled {
						f.NoError(err)
						f.same(want, rec)
					} else {
						f.ErrorIs(err, idem.ErrSettled, kind)
					}
				}
				f.same(want, f.get(settled.String()))
			})
		}
	}},

	{"an empty result is a result, and NoResult is not", func(f *fixture) {
		for kind, refusal := range map[idem.UpdateKind]error{idem.Complete: idem.ErrCompleted, idem.Fail: idem.ErrFailed} {
			empty, none := "empty "+kind.String(), "none "+kind.String()
			f.update(f.acquire(empty), idem.Update{Kind: kind})
			f.update(f.acquire(none), idem.Update{Kind: kind, NoResult: true})
			f.beforeAndAfterReopen(func() {
				_, err := f.store.Claim(f.ctx, request(empty))
				f.ErrorIs(err, refusal)
				f.NotErrorIs(err, idem.ErrNoResult)
				f.True(f.refused(refusal, none).NoResult)
				f.refused(idem.ErrNoResult, none)
			})
		}
	}},
}
