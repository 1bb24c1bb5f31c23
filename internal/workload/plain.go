package workload

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/wire"
)

// Plain is the baseline: Pebble used directly, with the idempotency key as its key.
// It has 4,096 mutex stripes, Get, Set with Sync, Bloom filters, a 64 MB memtable
// and a 256 MB cache.
type Plain struct {
	db      *pebble.DB
	stripes [4096]sync.Mutex
}

// OpenPlain opens the baseline in dir. A nil fs is the operating system's.
func OpenPlain(dir string, fs vfs.FS) (*Plain, error) {
	opts := &pebble.Options{
		FS: fs, CacheSize: 256 << 20, MemTableSize: 64 << 20,
		FormatMajorVersion: pebble.FormatValueSeparation, Logger: quiet{pebble.DefaultLogger},
	}
	for i := range opts.Levels {
		opts.Levels[i].FilterPolicy = bloom.FilterPolicy(10)
	}
	db, err := pebble.Open(dir, opts)
	return &Plain{db: db}, err
}

type quiet struct{ pebble.Logger }

func (quiet) Infof(string, ...any) {}

// Serve implements Contender.
func (p *Plain) Serve(_ context.Context, req idemkv.Request, result []byte) (Outcome, []byte, error) {
	key := Key(&req)
	stripe := &p.stripes[xxh3.Hash(key)%uint64(len(p.stripes))]
	if outcome, stored, err := p.claim(stripe, key, &req); outcome != Won || err != nil {
		return outcome, stored, err
	}
	stripe.Lock()
	defer stripe.Unlock()
	return Won, nil, p.db.Set(key, CompletedValue(&req, result), pebble.Sync)
}

func (p *Plain) claim(stripe *sync.Mutex, key []byte, req *idemkv.Request) (Outcome, []byte, error) {
	stripe.Lock()
	defer stripe.Unlock()
	value, closer, err := p.db.Get(key)
	if errors.Is(err, pebble.ErrNotFound) {
		return Won, nil, p.db.Set(key, ClaimedValue(req), pebble.Sync)
	}
	if err != nil {
		return 0, nil, err
	}
	defer func() { _ = closer.Close() }()
	return Answer(req, value)
}

// Settle waits until Pebble has no flush or compaction to run.
func (p *Plain) Settle() {
	for quiet := 0; quiet < 3; time.Sleep(50 * time.Millisecond) {
		if m := p.db.Metrics(); m.Compact.NumInProgress+m.Flush.NumInProgress > 0 {
			quiet = 0
		} else {
			quiet++
		}
	}
}

// Close implements Contender.
func (p *Plain) Close() error { return p.db.Close() }

// The functions below encode the least that a key-value store must keep for a
// request: its state, fingerprint, expiry, operation, request ID and result. Unlike
// idemkv's records, these have no token, so a completion checks nothing.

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
