package peer

import (
	"context"
	"errors"
	"math"

	"github.com/dgraph-io/badger/v4"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

// badgerDB is in managed mode, where a read does not wait for the commits of other keys.
type badgerDB struct {
	*badger.DB
	version uint64
}

func openBadger(_ context.Context, dir string) (*Store, error) {
	return openBadgerWith(badger.DefaultOptions(dir))
}

// openBadgerWithValueLog keeps the results, but not the claims, out of the tree.
func openBadgerWithValueLog(_ context.Context, dir string) (*Store, error) {
	return openBadgerWith(badger.DefaultOptions(dir).WithValueThreshold(workload.ResultSize / 2))
}

func openBadgerWith(opts badger.Options) (*Store, error) {
	db, err := badger.OpenManaged(opts.WithSyncWrites(true).WithDetectConflicts(false).WithMetricsEnabled(false).WithLoggingLevel(badger.ERROR))
	if err != nil {
		return nil, err
	}
	return groupedStore(&badgerDB{DB: db}, "github.com/dgraph-io/badger/v4", opts.Dir), nil
}

func (db *badgerDB) view(key []byte, use func([]byte)) error {
	txn := db.NewTransactionAt(math.MaxUint64, false)
	defer txn.Discard()
	item, err := txn.Get(key)
	if errors.Is(err, badger.ErrKeyNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	return item.Value(func(value []byte) error {
		use(value)
		return nil
	})
}

func (db *badgerDB) commit(pairs []pair) error {
	txn := db.NewTransactionAt(db.version, true)
	defer txn.Discard()
	for _, p := range pairs {
		if err := txn.SetEntry(badger.NewEntry(p.key, p.value).WithTTL(idemkv.DefaultRetention)); err != nil {
			return err
		}
	}
	db.SetDiscardTs(db.version) // lets compactions drop the claims that were overwritten
	db.version++
	return txn.CommitAt(db.version, nil)
}
