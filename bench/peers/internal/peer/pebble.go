package peer

import (
	"context"
	"errors"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"

	"github.com/idemkv/idemkv/internal/workload"
)

const pebbleModule = "github.com/cockroachdb/pebble/v2"

func openPlainPebble(_ context.Context, dir string) (*Store, error) {
	plain, err := workload.OpenPlain(dir, nil)
	if err != nil {
		return nil, err
	}
	return &Store{Contender: plain, Version: moduleVersion(pebbleModule), DataDir: dir}, nil
}

type pebbleDB struct{ *pebble.DB }

func openGroupedPebble(_ context.Context, dir string) (*Store, error) {
	opts := &pebble.Options{
		CacheSize: 256 << 20, MemTableSize: 64 << 20, MemTableStopWritesThreshold: 4,
		L0StopWritesThreshold: 1000, LBaseMaxBytes: 512 << 20,
		FormatMajorVersion: pebble.FormatNewest, Logger: errorsOnly{pebble.DefaultLogger},
	}
	for i := range opts.Levels {
		opts.Levels[i].FilterPolicy = bloom.FilterPolicy(10)
	}
	db, err := pebble.Open(dir, opts)
	if err != nil {
		return nil, err
	}
	return groupedStore(pebbleDB{db}, pebbleModule, dir), nil
}

type errorsOnly struct{ pebble.Logger }

func (errorsOnly) Infof(string, ...any) {}

func (db pebbleDB) view(key []byte, use func([]byte)) error {
	value, closer, err := db.Get(key)
	if errors.Is(err, pebble.ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	use(value)
	return closer.Close()
}

func (db pebbleDB) commit(pairs []pair) error {
	batch := db.NewBatch()
	defer batch.Close()
	for _, p := range pairs {
		if err := batch.Set(p.key, p.value, nil); err != nil {
			return err
		}
	}
	return batch.Commit(pebble.Sync)
}
