package peer

import (
	"bytes"
	"context"
	"errors"
	"path/filepath"
	"slices"

	"go.etcd.io/bbolt"
)

type boltDB struct{ *bbolt.DB }

var boltBucket = []byte("requests")

func openBolt(_ context.Context, dir string) (*Store, error) {
	db, err := bbolt.Open(filepath.Join(dir, "bolt.db"), 0o600, &bbolt.Options{
		NoFreelistSync: true, FreelistType: bbolt.FreelistMapType, NoStatistics: true,
		InitialMmapSize: 16 << 30, // growing the map would stop every reader
	})
	if err != nil {
		return nil, err
	}
	err = db.Update(func(tx *bbolt.Tx) error {
		_, err := tx.CreateBucket(boltBucket)
		return err
	})
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return groupedStore(boltDB{db}, "go.etcd.io/bbolt", dir), nil
}

func (db boltDB) view(key []byte, use func([]byte)) error {
	return db.View(func(tx *bbolt.Tx) error {
		if value := tx.Bucket(boltBucket).Get(key); value != nil {
			use(value)
		}
		return nil
	})
}

func (db boltDB) commit(pairs []pair) error {
	// Nodes split only at the commit, so keys out of order would shift ever longer slices.
	slices.SortFunc(pairs, func(a, b pair) int { return bytes.Compare(a.key, b.key) })
	return db.Update(func(tx *bbolt.Tx) error {
		bucket := tx.Bucket(boltBucket)
		for _, p := range pairs {
			if err := bucket.Put(p.key, p.value); err != nil {
				return err
			}
		}
		return nil
	})
}
