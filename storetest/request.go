package storetest

import (
	"fmt"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// An option varies a request.
type option func(*idem.Request)

func takeOver(req *idem.Request)     { req.TakeOver = true }
func keyOnly(req *idem.Request)      { req.Fingerprint = idem.KeyOnly }
func otherPayload(req *idem.Request) { req.Fingerprint[len(req.Fingerprint)-1] ^= 1 }

func inScope(s string) option            { return func(req *idem.Request) { req.Scope = s } }
func withID(id string) option            { return func(req *idem.Request) { req.RequestID = id } }
func withReference(ref string) option    { return func(req *idem.Request) { req.Reference = ref } }
func withLease(d time.Duration) option   { return func(req *idem.Request) { req.Lease = d } }
func retainedFor(d time.Duration) option { return func(req *idem.Request) { req.Retention = d } }
func waiting(d time.Duration) option     { return func(req *idem.Request) { req.Wait = d } }

func request(key string, options ...option) idem.Request {
	req := idem.Request{Scope: scope, Key: key, Operation: "POST /charges", Fingerprint: idem.FingerprintOf([]byte("payload"))}
	for _, vary := range options {
		vary(&req)
	}
	return req
}

func resultOf(key string) idem.Result {
	return idem.Result{Type: "text/plain", Body: []byte("result of " + key)}
}

// updateOf returns a valid update of that kind, with key's result if it takes one.
func updateOf(kind idem.UpdateKind, key string) idem.Update {
	if kind == idem.Complete || kind == idem.Fail {
		return idem.Update{Kind: kind, Result: resultOf(key)}
	}
	return idem.Update{Kind: kind}
}

var allKinds = []idem.UpdateKind{idem.Renew, idem.Complete, idem.Fail, idem.Release, idem.Abandon, idem.Void}

func numbered(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprint(prefix, i)
	}
	return keys
}

// A situation is a way for a key to have a record, and what a retry then gets.
type situation struct {
	key     string
	kind    idem.UpdateKind
	state   idem.State
	refusal error
}

var situations = []situation{
	{"in-flight", idem.Renew, idem.StateInFlight, idem.ErrInFlight},
	{"completed", idem.Complete, idem.StateCompleted, idem.ErrCompleted},
	{"failed", idem.Fail, idem.StateFailed, idem.ErrFailed},
	{"abandoned", idem.Abandon, idem.StateIndeterminate, idem.ErrIndeterminate},
	{"lapsed", idem.Renew, idem.StateIndeterminate, idem.ErrIndeterminate},
}

// arrange creates each situation, with a checkpoint, and returns the claims by key.
func (f *fixture) arrange() map[string]idem.Claim {
	claims := make(map[string]idem.Claim)
	for _, s := range situations {
		req := []option{withID("id of " + s.key), withReference("order")}
		if s.key == "lapsed" {
			req = append(req, withLease(time.Second))
		}
		u := updateOf(s.kind, s.key)
		u.Checkpoint = []byte("checkpoint of " + s.key)
		claims[s.key] = f.acquire(s.key, req...)
		f.update(claims[s.key], u)
	}
	f.advance(time.Second)
	return claims
}
