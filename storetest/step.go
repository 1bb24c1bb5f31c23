package storetest

import (
	"context"
	"errors"

	"github.com/idemkv/idemkv/idem"
)

func resuming(req *idem.Request) { req.Resume = true }

// A saga is an operation of three steps on the key "k". It lists the effects that ran.
type saga struct {
	*fixture
	effects []string
}

// run makes one attempt, in which the step named lost gets no answer from its provider.
func (s *saga) run(lost string) (receipt string, err error) {
	receipt, _, err = idem.DoValue(s.ctx, s.store, request("k", resuming), func(ctx context.Context, a *idem.Attempt) (receipt string, _ error) {
		for _, name := range []string{"reserve", "charge", "post"} {
			id, err := idem.Step(ctx, a, name, func(context.Context) (string, error) {
				if s.effects = append(s.effects, name); name == lost {
					return "", errEffect
				}
				return name + ";", a.Checkpoint(ctx, []byte("after\n"+name))
			})
			if err != nil {
				return "", err
			}
			receipt += id
		}
		return receipt, nil
	})
	return receipt, err
}

// interruptCharge returns a saga whose second step is unknown, and whose quiet period is over.
func (f *fixture) interruptCharge() *saga {
	s := &saga{fixture: f}
	_, err := s.run("charge")
	f.ErrorIs(err, idem.ErrIndeterminate)
	f.ErrorIs(err, errEffect)
	f.advance(2 * retention) // the steps last as long as the record
	f.reopen()
	return s
}

func (s *saga) find(finding idem.Update) {
	state, err := idem.Resolve(s.ctx, s.store, s.get("k"), func(_ context.Context, rec idem.Record) (idem.Update, error) {
		s.Equal([]string{"charge"}, rec.Steps.Unknown())
		s.Equal("after\nreserve", string(rec.Checkpoint))
		return finding, nil
	})
	s.NoError(err)
	s.Equal(idem.StateIndeterminate, state)
	s.reopen()
}

var stepTests = []test{
	{"an interrupted step waits for its investigation", func(f *fixture) {
		s := f.interruptCharge()
		before := f.get("k")
		_, err := s.run("")
		f.ErrorIs(err, idem.ErrIndeterminate)
		f.same(before, f.get("k"), "a retry must not restart the quiet period")

		s.find(idem.Update{Kind: idem.Complete, Step: "charge", Result: idem.Result{Body: []byte(`"found;"`)}})
		receipt, err := s.run("")
		f.NoError(err)
		f.Equal("reserve;found;post;", receipt)
		f.Equal([]string{"reserve", "charge", "post"}, s.effects)
	}},

	{"a void keeps the steps that completed", func(f *fixture) {
		s := f.interruptCharge()
		s.find(idem.Update{Kind: idem.Void})
		receipt, err := s.run("")
		f.NoError(err)
		f.Equal("reserve;charge;post;", receipt)
		f.Equal([]string{"reserve", "charge", "charge", "post"}, s.effects)
	}},

	{"a claim that died before its first step is resumed only if it had Resume", func(f *fixture) {
		f.acquire("k", resuming)
		f.acquire("plain")
		f.refused(idem.ErrInFlight, "k", resuming)
		f.advance(lease)
		f.reopen()
		f.refused(idem.ErrIndeterminate, "plain", resuming)
		f.refused(idem.ErrIndeterminate, "k")
		f.Empty(f.refused(idem.ErrConflict, "k", resuming, otherPayload).Steps)
		f.Equal(2, f.acquire("k", resuming).Record.Attempt)
	}},

	{"a first step that did nothing frees the key", func(f *fixture) {
		_, _, err := idem.DoValue(f.ctx, f.store, request("k", resuming), func(ctx context.Context, a *idem.Attempt) (int, error) {
			return idem.Step(ctx, a, "reserve", func(context.Context) (int, error) { return 0, a.Release(errEffect) })
		})
		f.ErrorIs(err, errEffect)
		f.False(errors.Is(err, idem.ErrIndeterminate))
		f.inState(idem.StateFree, "k")
	}},

	{"a checkpoint cannot pose as steps", func(f *fixture) {
		forged := []byte(`{"idemkv.steps":1,"resumable":true}` + "\nrest")
		f.update(f.acquire("k"), idem.Update{Kind: idem.Abandon, Checkpoint: forged})
		f.beforeAndAfterReopen(func() {
			rec := f.refused(idem.ErrIndeterminate, "k", resuming)
			f.Equal(forged, rec.Checkpoint)
			f.Empty(rec.Steps)
		})
	}},

	{"steps are erased, and are found only with results", func(f *fixture) {
		store := as[idem.Operable](f)
		_, err := (&saga{fixture: f}).run("")
		f.NoError(err)
		f.Empty(f.collect(store.Find(f.ctx, idem.Query{Key: "k"}))[0].Steps)
		steps, err := f.collect(store.Find(f.ctx, idem.Query{Key: "k", WithResults: true}))[0].Steps.All()
		f.NoError(err)
		f.Len(steps, 3)
		_, err = store.Erase(f.ctx, scope, "k", "")
		f.NoError(err)
		f.beforeAndAfterReopen(func() { f.Empty(f.get("k").Steps) })
	}},
}
