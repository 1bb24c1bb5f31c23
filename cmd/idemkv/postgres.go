package main

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv/pgstore"
)

func (t *target) connectPostgres(ctx context.Context, address string) (connection, error) {
	config, err := parsePostgres(address)
	if err != nil {
		return connection{}, err
	}
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, 10*time.Second)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return connection{}, err
	}
	store, err := pgstore.Open(ctx, pool, pgstore.Options{Tool: true, Schema: t.Schema, DurableWithoutFsync: t.DurableWithoutFsync, Observer: audit})
	if err != nil {
		pool.Close()
		return connection{}, err
	}
	return connectLocal(store, func() error {
		defer pool.Close()
		return store.Close()
	})
}

// parsePostgres keeps a password out of errors. pgx masks one only where it expects
// it, and an unescaped @ or / moves a part of it into the host or the database.
func parsePostgres(address string) (*pgxpool.Config, error) {
	config, err := pgxpool.ParseConfig(address)
	if passwordForm.MatchString(address) && (err != nil || strings.Contains(config.ConnConfig.Host+config.ConnConfig.Database, "@")) {
		return nil, usage("the PostgreSQL address is not valid; put its password in PGPASSWORD, which needs no escaping and lets errors show the rest")
	}
	if err != nil {
		return nil, usage("%w", err)
	}
	return config, nil
}
