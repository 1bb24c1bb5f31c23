package storetest

import (
	"math/rand/v2"
	"strings"
	"time"

	"github.com/idemkv/idemkv"
)

// noise returns bytes that do not compress.
func noise(n int) string {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8)}).Read(b) // never fails
	return string(b)
}

// roundTrip stores a request's and an update's fields over two attempts, and checks each.
func (f *fixture) roundTrip(req idemkv.Request, u idemkv.Update) {
	f.t.Helper()
	first, second := func(r *idemkv.Request) { *r = req }, withID(req.RequestID[1:])
	f.put(req.Key, idemkv.Abandon, first)
	f.update(f.acquire(req.Key, first, second, takeOver), u)
	want := idemkv.Record{
		Scope: req.Scope, Key: req.Key, Operation: req.Operation, Fingerprint: req.Fingerprint, State: idemkv.StateCompleted,
		Result: u.Result, RequestIDs: []string{req.RequestID, req.RequestID[1:]}, Reference: req.Reference, Attempt: 2, Checkpoint: u.Checkpoint,
		CreatedAt: f.now(), UpdatedAt: f.now(), ExpiresAt: f.now().Add(retention),
	}
	f.beforeAndAfterReopen(func() { f.same(want, f.refused(idemkv.ErrCompleted, req.Key, first)) })
	if finder, ok := f.store.(idemkv.Finder); ok {
		for _, id := range want.RequestIDs {
			f.yields(finder.Find(f.ctx, idemkv.Query{Scope: req.Scope, Reference: req.Reference, RequestID: id}), req.Key)
		}
	}
}

var inputTests = []test{
	{"every field is opaque bytes", func(f *fixture) {
		for _, text := range []string{"\x00\x00", "\xff\xfe\x80", `'); --`, `{"a",NULL}\\x00$1`, " \r\n\t", "NULL", "注文"} {
			f.roundTrip(
				idemkv.Request{Scope: text, Key: text, Operation: text, Fingerprint: idemkv.Fingerprint{31: 1}, RequestID: text, Reference: text},
				idemkv.Update{Kind: idemkv.Complete, Result: idemkv.Result{Type: text, Body: []byte(text)}, Checkpoint: []byte(text)},
			)
		}
	}},

	{"every field can be at its limit at once", func(f *fixture) {
		f.roundTrip(idemkv.Request{
			Scope: noise(idemkv.MaxScopeBytes), Key: noise(idemkv.MaxKeyBytes + 1)[1:], Operation: noise(idemkv.MaxOperationBytes),
			Fingerprint: idemkv.FingerprintOf(nil), RequestID: noise(idemkv.MaxRequestIDBytes), Reference: noise(idemkv.MaxReferenceBytes),
		}, idemkv.Update{
			Kind: idemkv.Complete, Checkpoint: []byte(noise(idemkv.MaxCheckpointBytes)), Reason: noise(idemkv.MaxReasonBytes),
			Result: idemkv.Result{Type: noise(idemkv.MaxResultTypeBytes), Body: []byte(noise(idemkv.DefaultMaxResultBytes))},
		})
	}},

	{"the longest lease and retention are exact", func(f *fixture) {
		const year = 365 * 24 * time.Hour
		claim := f.acquire("k", withLease(year), retainedFor(100*year-tick))
		f.sameTime(epoch.Add(year), f.get("k").LeaseUntil)
		f.report(claim, idemkv.Complete)
		f.beforeAndAfterReopen(func() { f.sameTime(epoch.Add(100*year-tick), f.get("k").ExpiresAt) })
	}},

	{"a bad request is refused and claims nothing", func(f *fixture) {
		over := func(limit int) string { return strings.Repeat("x", limit+1) }
		for want, options := range map[error][]option{
			idemkv.ErrInvalid: {
				inScope(""), withLease(-1), retainedFor(-1), waiting(-1), withLease(1 << 62), retainedFor(1 << 62),
				func(req *idemkv.Request) { req.Key = "" },
				func(req *idemkv.Request) { req.Fingerprint = idemkv.Fingerprint{} },
				func(req *idemkv.Request) { req.IfAttempt = "1-0" },
			},
			idemkv.ErrTooLarge: {
				inScope(over(idemkv.MaxScopeBytes)), withID(over(idemkv.MaxRequestIDBytes)), withReference(over(idemkv.MaxReferenceBytes)),
				func(req *idemkv.Request) { req.Key = over(idemkv.MaxKeyBytes) },
				func(req *idemkv.Request) { req.Operation = over(idemkv.MaxOperationBytes) },
			},
		} {
			for _, bad := range options {
				f.refused(want, "k", bad)
			}
		}
		f.inState(idemkv.StateFree, "k")
		_, err := f.store.Get(f.ctx, scope, "")
		f.ErrorIs(err, idemkv.ErrInvalid)
		_, err = f.store.Get(f.ctx, over(idemkv.MaxScopeBytes), "k")
		f.ErrorIs(err, idemkv.ErrTooLarge)
	}},

	{"a bad update is refused and leaves the attempt its record", func(f *fixture) {
		f.reopenWith(Config{MaxResultBytes: 100})
		claim := f.acquire("k")
		for want, updates := range map[error][]idemkv.Update{
			idemkv.ErrInvalid: {
				{}, {Kind: idemkv.Void + 1}, {Kind: idemkv.Release, Result: resultOf("k")}, {Kind: idemkv.Renew, NoResult: true},
				{Kind: idemkv.Complete, Result: resultOf("k"), NoResult: true},
			},
			idemkv.ErrTooLarge: {
				{Kind: idemkv.Complete, Result: idemkv.Result{Body: make([]byte, 101)}},
				{Kind: idemkv.Complete, Result: idemkv.Result{Type: noise(idemkv.MaxResultTypeBytes + 1)}},
				{Kind: idemkv.Renew, Checkpoint: make([]byte, idemkv.MaxCheckpointBytes+1)},
				{Kind: idemkv.Renew, Reference: noise(idemkv.MaxReferenceBytes + 1)},
				{Kind: idemkv.Void, Reason: noise(idemkv.MaxReasonBytes + 1)},
			},
		} {
			for i, u := range updates {
				_, err := f.store.Update(f.ctx, claim.Token, u)
				f.ErrorIs(err, want, "update %d", i)
			}
		}
		_, err := f.store.Update(f.ctx, idemkv.Token{}, idemkv.Update{Kind: idemkv.Complete})
		f.ErrorIs(err, idemkv.ErrInvalid)
		f.same(claim.Record, f.get("k"))
		f.update(claim, idemkv.Update{Kind: idemkv.Complete, Result: idemkv.Result{Body: make([]byte, 100)}})
	}},

	{"errors show neither key nor result", func(f *fixture) {
		const secret = "s3cr3t"
		claim := f.put(secret, idemkv.Complete)
		for _, req := range []idemkv.Request{request(secret), request(secret, otherPayload), request(strings.Repeat(secret, 1000))} {
			_, err := f.store.Claim(f.ctx, req)
			f.Error(err)
			f.NotContains(err.Error(), secret)
		}
		_, err := f.store.Update(f.ctx, claim.Token, updateOf(idemkv.Fail, secret))
		f.Error(err)
		f.NotContains(err.Error(), secret)
		_, err = f.store.Get(f.ctx, scope, secret+"2")
		f.Error(err)
		f.NotContains(err.Error(), secret)
	}},
}
