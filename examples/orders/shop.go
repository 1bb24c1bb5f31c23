package main

import (
	"context"
	"encoding/json"
	"time"

	"github.com/idemkv/idemkv"
)

// providers are the warehouse, the bank and the ledger.
type providers interface {
	// do has the named effect for an order, and returns its ID. Only "reserve" deduplicates.
	do(ctx context.Context, effect, order string) (id string, err error)
	// lookUp returns the ID of an effect that has happened, or "".
	lookUp(ctx context.Context, effect, order string) (id string, err error)
}

type shop struct {
	store     idemkv.Store
	providers providers
}

type receipt struct{ Reservation, Charge, Entry string }

func (s shop) fulfil(ctx context.Context, order string) (receipt, error) {
	effect := func(name string) func(context.Context) (string, error) {
		return func(ctx context.Context) (string, error) { return s.providers.do(ctx, name, order) }
	}
	req := idemkv.Request{
		Scope: "shop", Key: order, Operation: "fulfil", Fingerprint: idemkv.FingerprintOf([]byte(order)),
		Resume:    true, // each effect below is in a step
		Retention: 2 * messageLife,
	}
	r, _, err := idemkv.DoValue(ctx, s.store, req, func(ctx context.Context, a *idemkv.Attempt) (r receipt, err error) {
		if r.Reservation, err = idemkv.Step(ctx, a, "reserve", effect("reserve"), idemkv.SafeToRepeat()); err != nil {
			return r, err
		}
		if r.Charge, err = idemkv.Step(ctx, a, "charge", effect("charge")); err != nil {
			return r, err
		}
		r.Entry, err = idemkv.Step(ctx, a, "post", effect("post"))
		return r, err
	})
	return r, err
}

// messageLife is how long the stream keeps an order. Its key must last longer.
const messageLife = 7 * 24 * time.Hour

// investigate asks the provider about an interrupted step. The next delivery does the rest.
func (s shop) investigate(ctx context.Context, rec idemkv.Record) (idemkv.Update, error) {
	unknown := rec.Steps.Unknown()
	if len(unknown) == 0 {
		return idemkv.Update{}, nil
	}
	id, err := s.providers.lookUp(ctx, unknown[0], rec.Key)
	if err != nil {
		return idemkv.Update{}, err
	}
	if id == "" {
		return idemkv.Update{Kind: idemkv.Void, Step: unknown[0]}, nil
	}
	value, err := json.Marshal(id)
	return idemkv.Update{Kind: idemkv.Complete, Step: unknown[0], Result: idemkv.Result{Body: value}}, err
}
