package storetest

import (
	"time"

	"github.com/idemkv/idemkv"
)

// A situation is a way for a key to have a record, and what a retry then gets.
type situation struct {
	key     string
	kind    idemkv.UpdateKind
	state   idemkv.State
	refusal error
}

var situations = []situation{
	{"in-flight", idemkv.Renew, idemkv.StateInFlight, idemkv.ErrInFlight},
	{"completed", idemkv.Complete, idemkv.StateCompleted, idemkv.ErrCompleted},
	{"failed", idemkv.Fail, idemkv.StateFailed, idemkv.ErrFailed},
	{"abandoned", idemkv.Abandon, idemkv.StateIndeterminate, idemkv.ErrIndeterminate},
	{"lapsed", idemkv.Renew, idemkv.StateIndeterminate, idemkv.ErrIndeterminate},
}

// arrange creates each situation, with a checkpoint, and returns the claims by key.
func (f *fixture) arrange() map[string]idemkv.Claim {
	claims := make(map[string]idemkv.Claim)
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
