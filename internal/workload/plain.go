package workload

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv"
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
