package storetest_test

import (
	"bytes"
	"testing"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/storetest"
)

func engineWith(opts idemkv.Options) func(*testing.T) storetest.Opener {
	return func(t *testing.T) storetest.Opener {
		dir := t.TempDir()
		return func(c storetest.Config) (storetest.Store, error) {
			opts.Retention, opts.Lease, opts.IndeterminateRetention = c.Retention, c.Lease, c.IndeterminateRetention
			opts.MaxResultBytes, opts.MaxWaiters, opts.Observer, opts.Now = c.MaxResultBytes, c.MaxWaiters, c.Observer, c.Now
			opts.Tool = c.Tool
			return idemkv.Open(dir, opts)
		}
	}
}

func TestEngine(t *testing.T) {
	for name, opts := range map[string]idemkv.Options{
		"one shard":    {},
		"three shards": {Shards: 3},
		"encrypted":    {EncryptionKey: bytes.Repeat([]byte{7}, 32)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			storetest.Run(t, engineWith(opts))
		})
	}
}

// A store with only the three methods must pass too.
func TestBareStore(t *testing.T) {
	t.Parallel()
	storetest.Run(t, func(t *testing.T) storetest.Opener {
		open := engineWith(idemkv.Options{})(t)
		return func(c storetest.Config) (storetest.Store, error) {
			store, err := open(c)
			return struct{ storetest.Store }{store}, err
		}
	})
}
