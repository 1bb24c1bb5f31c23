package workload

import (
	"bytes"
	"encoding/binary"
	"time"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/wire"
)

// The least that a key-value store must keep for a request: its state,
// fingerprint, expiry, operation, request ID and result. Unlike idemkv's records,
// these have no token, so a completion checks nothing.

// Key returns a request's key in a key-value store.
func Key(req *idemkv.Request) []byte {
	return append(wire.AppendField(make([]byte, 0, 2+len(req.Scope)+len(req.Key)), req.Scope), req.Key...)
}

// ClaimedValue returns the value of a request in flight.
func ClaimedValue(req *idemkv.Request) []byte { return value(idemkv.StateInFlight, req, nil) }

// CompletedValue returns the value of a completed request.
func CompletedValue(req *idemkv.Request, result []byte) []byte {
	return value(idemkv.StateCompleted, req, result)
}

func value(state idemkv.State, req *idemkv.Request, result []byte) []byte {
	b := make([]byte, 0, 48+len(req.Operation)+len(req.RequestID)+len(result))
	b = append(append(b, byte(state)), req.Fingerprint[:]...)
	b = binary.LittleEndian.AppendUint64(b, uint64(time.Now().Add(idemkv.DefaultRetention).UnixNano()))
	return append(wire.AppendField(wire.AppendField(b, req.Operation), req.RequestID), result...)
}

// Answer returns what a retry gets from a stored value.
func Answer(req *idemkv.Request, value []byte) (Outcome, []byte, error) {
	r := wire.NewReader(value)
	state, fingerprint, expires := idemkv.State(r.Byte()), r.Bytes(32), int64(r.Uint64())
	operation, _, result := r.Field(), r.Field(), r.Rest()
	switch {
	case r.Bad() || expires <= time.Now().UnixNano():
		return 0, nil, idemkv.ErrNotFound
	case !bytes.Equal(fingerprint, req.Fingerprint[:]) || string(operation) != req.Operation:
		return 0, nil, idemkv.ErrConflict
	case state == idemkv.StateInFlight:
		return InFlight, nil, nil
	}
	return Replayed, bytes.Clone(result), nil
}
