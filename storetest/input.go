package storetest

import (
	"math/rand/v2"
	"strings"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// noise returns bytes that do not compress.
func noise(n int) string {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8)}).Read(b) // never fails
	return string(b)
}

// roundTrip stores a request's and an update's fields over two attempts, and checks each.
func (f *fixture) roundTrip(req idem.Request, u idem.Update) {
	f.t.Helper()
	first, second := func(r *idem.Request) { *r = req }, withID(req.RequestID[1:])
	f.put(req.Key, idem.Abandon, first)
	f.update(f.acquire(req.Key, first, second, takeOver), u)
	want := idem.Record{
		Scope: req.Scope, Key: req.Key, Operation: req.Operation, Fingerprint: req.Fingerprint, State: idem.StateCompleted,
		Result: u.Result, RequestIDs: []string{req.RequestID, req.RequestID[1:]}, Reference: req.Reference, Attempt: 2, Checkpoint: u.Checkpoint,
		CreatedAt: f.now(), UpdatedAt: f.now(), ExpiresAt: f.now().Add(retention),
	}
	f.beforeAndAfterReopen(func() { f.same(want, f.refused(idem.ErrCompleted, req.Key, first)) })
	if finder, ok := f.store.(idem.Finder); ok {
		for _, id := range want.RequestIDs {
			f.yields(finder.Find(f.ctx, idem.Query{Scope: req.Scope, Reference: req.Reference, RequestID: id}), req.Key)
		}
	}
}

var inputTests = []test{
	{"every field is opaque bytes", func(f *fixture) {
		for _, text := range []string{"\x00\x00", "\xff\xfe\x80", `'); --`, `{"a",NULL}\\x00$1`, " \r\n\t", "NULL", "注文"} {
			f.roundTrip(
				idem.Request{Scope: text, Key: text, Operation: text, Fingerprint: idem.Fingerprint{31: 1}, RequestID: text, Reference: text},
				idem.Update{Kind: idem.Complete, Result: idem.Result{Type: text, Body: []byte(text)}, Checkpoint: []byte(text)},
			)
		}
	}},

	{"every field can be at its limit at once", func(f *fixture) {
		f.roundTrip(idem.Request{
			Scope: noise(idem.MaxScopeBytes), Key: noise(idem.MaxKeyBytes + 1)[1:], Operation: noise(idem.MaxOperationBytes),
			Fingerprint: idem.FingerprintOf(nil), RequestID: noise(idem.MaxRequestIDBytes), Reference: noise(idem.MaxReferenceBytes),
		}, idem.Update{
			Kind: idem.Complete, Checkpoint: []byte(noise(idem.MaxCheckpointBytes)), Reason: noise(idem.MaxReasonBytes),
			Result: idem.Result{Type: noise(idem.MaxResultTypeBytes), Body: []byte(noise(idem.DefaultMaxResultBytes))},
		})
	}},

	{"the longest lease and retention are exact", func(f *fixture) {
		const year = 365 * 24 * time.Hour
		claim := f.acquire("k", withLease(year), retainedFor(100*year-tick))
		f.sameTime(epoch.Add(year), f.get("k").LeaseUntil)
		f.report(claim, idem.Complete)
		f.beforeAndAfterReopen(func() { f.sameTime(epoch.Add(100*year-tick), f.get("k").ExpiresAt) })
	}},

	{"a bad request is refused and claims nothing", func(f *fixture) {
		over := func(limit int) string { return strings.Repeat("x", limit+1) }
		for want, options := range map[error][]option{
			idem.ErrInvalid: {
				inScope(""), withLease(-1), retainedFor(-1), waiting(-1), withLease(1 << 62), retainedFor(1 << 62),
				func(req *idem.Request) { req.Key = "" },
				func(req *idem.Request) { req.Fingerprint = idem.Fingerprint{} },
				func(req *idem.Request) { req.IfAttempt = "1-0" },
			},
			idem.ErrTooLarge: {
				inScope(over(idem.MaxScopeBytes)), withID(over(idem.MaxRequestIDBytes)), withReference(over(idem.MaxReferenceBytes)),
				func(req *idem.Request) { req.Key = over(idem.MaxKeyBytes) },
				func(req *idem.Request) { req.Operation = over(idem.MaxOperationBytes) },
			},
		} {
			for _, bad := range options {
				f.refused(want, "k", bad)
			}
		}
		f.inState(idem.StateFree, "k")
		_, err := f.store.Get(f.ctx, scope, "")
		f.ErrorIs(err, idem.ErrInvalid)
		_, err = f.store.Get(f.ctx, over(idem.MaxScopeBytes), "k")
		f.ErrorIs(err, idem.ErrTooLarge)
	}},

	{"a bad update is refused and leaves the attempt its record", func(f *fixture) {
		f.reopenWith(Config{MaxResultBytes: 100})
		claim := f.acquire("k")
		for want, updates := range map[error][]idem.Update{
			idem.ErrInvalid: {
				{}, {Kind: idem.Void + 1}, {Kind: idem.Release, Result: resultOf("k")}, {Kind: idem.Renew, NoResult: true},
				{Kind: idem.Complete, Result: resultOf("k"), NoResult: true},
			},
			idem.ErrTooLarge: {
				{Kind: idem.Complete, Result: idem.Result{Body: make([]byte, 101)}},
				{Kind: idem.Complete, Result: idem.Result{Type: noise(idem.MaxResultTypeBytes + 1)}},
				{Kind: idem.Renew, Checkpoint: make([]byte, idem.MaxCheckpointBytes+1)},
				{Kind: idem.Renew, Reference: noise(idem.MaxReferenceBytes + 1)},
				{Kind: idem.Void, Reason: noise(idem.MaxReasonBytes + 1)},
			},
		} {
			for i, u := range updates {
				_, err := f.store.Update(f.ctx, claim.Token, u)
				f.ErrorIs(err, want, "update %d", i)
			}
		}
		_, err := f.store.Update(f.ctx, idem.Token{}, idem.Update{Kind: idem.Complete})
		f.ErrorIs(err, idem.ErrInvalid)
		f.same(claim.Record, f.get("k"))
		f.update(claim, idem.Update{Kind: idem.Complete, Result: idem.Result{Body: make([]byte, 100)}})
	}},

	{"errors show neither key nor result", func(f *fixture) {
		const secret = "s3cr3t"
		claim := f.put(secret, idem.Complete)
		for _, req := range []idem.Request{request(secret), request(secret, otherPayload), request(strings.Repeat(secret, 1000))} {
			_, err := f.store.Claim(f.ctx, req)
			f.Error(err)
			f.NotContains(err.Error(), secret)
		}
		_, err := f.store.Update(f.ctx, claim.Token, updateOf(idem.Fail, secret))
		f.Error(err)
		f.NotContains(err.Error(), secret)
		_, err = f.store.Get(f.ctx, scope, secret+"2")
		f.Error(err)
		f.NotContains(err.Error(), secret)
	}},
}
