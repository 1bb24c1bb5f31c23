package main

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"go.mongodb.org/mongo-driver/v2/x/mongo/driver/connstring"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/mongostore"
	"github.com/idemkv/idemkv/pgstore"
)

// This file opens the stores that live in a database.

const connectTimeout = 10 * time.Second

// A connectedStore closes its database's client after the store.
type connectedStore struct {
	store
	disconnect func()
}

func (s connectedStore) Close() error {
	defer s.disconnect()
	return s.store.Close()
}

func (l *location) openPostgres(ctx context.Context, address string) (store, error) {
	config, err := parsePostgres(address)
	if err != nil {
		return nil, err
	}
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, connectTimeout)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	opts := pgstore.Options{Tool: true, Schema: l.schema.value, DurableWithoutFsync: l.DurableWithoutFsync, Observer: audit}
	opened, err := pgstore.Open(ctx, pool, opts)
	if l.create && errors.Is(err, idemkv.ErrNotStore) {
		opts.Tool = false
		opened, err = pgstore.Open(ctx, pool, opts)
	}
	if err != nil {
		pool.Close()
		return nil, err
	}
	return connectedStore{opened, pool.Close}, nil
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

func (l *location) openMongo(ctx context.Context, address string) (store, error) {
	parsed, err := connstring.ParseAndValidate(address)
	switch {
	// An unescaped @ or / moves a part of the password to where the driver's errors would show it.
	case passwordForm.MatchString(address) && (err != nil || strings.Count(address, "@") > 1 || !parsed.PasswordSet):
		return nil, usage("the MongoDB address is not valid; escape @, :, / and ? in its password as in any URL")
	case err != nil:
		return nil, usage("%w", err)
	case parsed.Database == "":
		return nil, usage("a MongoDB address names the store's database, as in mongodb://host/payments")
	}
	client, err := mongo.Connect(options.Client().SetServerSelectionTimeout(connectTimeout).ApplyURI(address))
	if err != nil {
		return nil, usage("%w", err)
	}
	disconnect := func() { _ = client.Disconnect(context.WithoutCancel(ctx)) } // every write is acknowledged by then
	// The service checks the shards when it opens the store, with credentials that the command lacks.
	opts := mongostore.Options{Tool: true, AssumeDurable: true, Collection: l.schema.value, Observer: audit}
	opened, err := mongostore.Open(ctx, client.Database(parsed.Database), opts)
	if l.create && errors.Is(err, idemkv.ErrNotStore) {
		opts.Tool = false
		opened, err = mongostore.Open(ctx, client.Database(parsed.Database), opts)
	}
	if err != nil {
		disconnect()
		return nil, err
	}
	return connectedStore{opened, disconnect}, nil
}
