package main

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv/pgstore"
)

func (t *target) connectPostgres(ctx context.Context, address string) (connection, error) {
	config, err := pgxpool.ParseConfig(address)
	if err != nil {
		return connection{}, usage("%w", err) // pgx masks the password
	}
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, 10*time.Second)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return connection{}, err
	}
	store, err := pgstore.Open(ctx, pool, pgstore.Options{Tool: true, Schema: t.Schema, Observer: audit})
	if err != nil {
		pool.Close()
		return connection{}, err
	}
	return connectLocal(store, func() error {
		defer pool.Close()
		return store.Close()
	})
}
