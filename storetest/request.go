package storetest

import (
	"fmt"
	"time"

	"github.com/idemkv/idemkv"
)

// An option varies a request.
type option func(*idemkv.Request)

func takeOver(req *idemkv.Request)     { req.TakeOver = true }
func keyOnly(req *idemkv.Request)      { req.Fingerprint = idemkv.KeyOnly }
func otherPayload(req *idemkv.Request) { req.Fingerprint[len(req.Fingerprint)-1] ^= 1 }

func inScope(s string) option            { return func(req *idemkv.Request) { req.Scope = s } }
func withID(id string) option            { return func(req *idemkv.Request) { req.RequestID = id } }
func withReference(ref string) option    { return func(req *idemkv.Request) { req.Reference = ref } }
func withLease(d time.Duration) option   { return func(req *idemkv.Request) { req.Lease = d } }
func retainedFor(d time.Duration) option { return func(req *idemkv.Request) { req.Retention = d } }
func waiting(d time.Duration) option     { return func(req *idemkv.Request) { req.Wait = d } }

func request(key string, options ...option) idemkv.Request {
	req := idemkv.Request{Scope: scope, Key: key, Operation: "POST /charges", Fingerprint: idemkv.FingerprintOf([]byte("payload"))}
	for _, vary := range options {
		vary(&req)
	}
	return req
}

func resultOf(key string) idemkv.Result {
	return idemkv.Result{Type: "text/plain", Body: []byte("result of " + key)}
}

// updateOf returns a valid update of that kind, with key's result if it takes one.
func updateOf(kind idemkv.UpdateKind, key string) idemkv.Update {
	if kind == idemkv.Complete || kind == idemkv.Fail {
		return idemkv.Update{Kind: kind, Result: resultOf(key)}
	}
	return idemkv.Update{Kind: kind}
}

var allKinds = []idemkv.UpdateKind{idemkv.Renew, idemkv.Complete, idemkv.Fail, idemkv.Release, idemkv.Abandon, idemkv.Void}

func numbered(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = fmt.Sprint(prefix, i)
	}
	return keys
}
