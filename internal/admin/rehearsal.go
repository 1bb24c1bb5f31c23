package admin

import (
	"context"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// A rehearsal is a store that holds a copy of one record. A dry run resolves the copy
// with the code and the rules of a real run, so the two cannot drift apart.
//
// It judges the quiet period by this machine's clock, since a store does not tell its own.
// It needs no lock, because an idem.Attempt sends one update at a time.
type rehearsal struct {
	rules  idem.Rules
	stored idem.Stored
}

func newRehearsal(rules idem.Rules, rec idem.Record) *rehearsal {
	rec.ExpiresAt = time.Time{} // the real store has just shown that it is live
	return &rehearsal{rules, idem.Stored{Record: rec, Retention: rules.Retention}}
}

func (r *rehearsal) Get(context.Context, string, string) (idem.Record, error) {
	return r.stored.View(time.Now()), nil
}

func (r *rehearsal) Claim(_ context.Context, req idem.Request) (idem.Claim, error) {
	next, err := r.rules.Claim(&r.stored, &req, idem.NewFence(), time.Now())
	if err != nil {
		return idem.Claim{Record: next.Record}, err
	}
	r.stored = next
	return next.Grant(), nil
}

func (r *rehearsal) Update(_ context.Context, tok idem.Token, u idem.Update) (idem.Record, error) {
	if err := r.rules.CheckUpdate(tok, &u); err != nil {
		return idem.Record{}, err
	}
	next, changed, err := r.rules.Update(&r.stored, tok, &u, time.Now())
	if changed {
		r.stored = next
	}
	return next.Record, err
}
