package main

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/idemkv/idemkv"
)

// pay gives the store and the provider the same reference, so that reconcile can ask about it.
func pay(ctx context.Context, store idemkv.Store, p *provider, order string) (t transfer, replayed bool, err error) {
	return idemkv.DoValue(ctx, store, idemkv.Request{
		Scope: "merchant-42", Key: order + "/payout", Operation: "payout",
		Fingerprint: idemkv.FingerprintOf([]byte(order)), Reference: order,
	}, func(_ context.Context, attempt *idemkv.Attempt) (transfer, error) {
		t, err := p.send(order)
		if t.Declined {
			err = attempt.Fail(nil)
		}
		return t, err
	})
}

// quietPeriod must be longer than a request to the provider can be under way.
// Until it is over, "no such transfer" may only mean "not yet".
const quietPeriod = 10 * time.Minute

// reconcile is one round of the job. A service runs it every minute or so.
func reconcile(ctx context.Context, store idemkv.Finder, p *provider) (idemkv.Reconciliation, error) {
	isPayout := func(rec idemkv.Record) bool { return rec.Operation == "payout" }
	return idemkv.Reconcile(ctx, store, isPayout, func(_ context.Context, rec idemkv.Record) (idemkv.Update, error) {
		// Only the provider is believed. After a restore, the record lacks whatever
		// came after the backup, so a missing checkpoint would prove nothing.
		t, err := p.lookUp(rec.Reference)
		if errors.Is(err, errNoSuchTransfer) {
			return idemkv.Update{Kind: idemkv.Void, Reason: "unknown to the provider"}, nil
		} else if err != nil {
			return idemkv.Update{}, err // stays indeterminate for a later round
		}
		kind := idemkv.Complete
		if t.Declined {
			kind = idemkv.Fail
		}
		body, err := json.Marshal(t) // what DoValue would have stored
		return idemkv.Update{Kind: kind, Result: idemkv.Result{Type: idemkv.JSONType, Body: body}, Reason: "found at the provider"}, err
	}, idemkv.QuietPeriod(quietPeriod))
}
