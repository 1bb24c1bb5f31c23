package storetest

import (
	"time"

	"github.com/idemkv/idemkv/idem"
)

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
