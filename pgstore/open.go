package pgstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// Open opens the store in pool's database, and creates or migrates its tables.
// Any number of replicas can do so at once. Close the store before the pool.
func Open(ctx context.Context, pool *pgxpool.Pool, opts Options) (*Store, error) {
	if pool == nil {
		return nil, fmt.Errorf("%w: the pool is nil", idem.ErrInvalid)
	}
	shared, err := opts.resolve()
	if err != nil {
		return nil, err
	}
	names, err := namesIn(opts.Schema)
	if err != nil {
		return nil, err
	}
	db := &database{
		opts: opts, callers: pool, names: names, lockSeed: xxh3.HashString(names.Replace("{schema}")),
		loadWhole: names.Replace(loadSQL(withPayload)), loadOne: names.Replace(loadOneSQL), statements: newStatements(names),
		placeSQL: names.Replace(placeSQL),
	}
	if err := db.open(ctx); err != nil {
		return nil, err
	}
	store, err := driver.New(db, shared)
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return &Store{store, db}, nil
}

// OpenDSN is Open for a connection string, which is a URL or a list of keyword=value.
// The store makes the pool, which connects only for DoTx, and closes it.
func OpenDSN(ctx context.Context, dsn string, opts Options) (*Store, error) {
	pool, err := pgxpool.New(context.WithoutCancel(ctx), dsn)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", idem.ErrInvalid, err)
	}
	return openWithOwnPool(ctx, pool, opts)
}

// OpenDB is OpenDSN with the settings of one of db's connections. db must use pgx's
// driver, as GORM does. The store makes connections of its own, and does not keep db.
//
// It cannot see db's hooks. If one of them supplies a password that expires, give
// that hook to a pgxpool.Pool too, and use Open.
func OpenDB(ctx context.Context, db *sql.DB, opts Options) (*Store, error) {
	if db == nil {
		return nil, errNilDB
	}
	settings, err := settingsOf(ctx, db)
	if err != nil {
		return nil, err
	}
	pool, err := poolWith(context.WithoutCancel(ctx), settings)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", idem.ErrInvalid, err)
	}
	return openWithOwnPool(ctx, pool, opts)
}

func settingsOf(ctx context.Context, db *sql.DB) (config *pgx.ConnConfig, err error) {
	conn, err := db.Conn(ctx)
	if err != nil {
		return nil, unavailable(ctx, err)
	}
	defer conn.Close()
	err = conn.Raw(func(driverConn any) error {
		// Importing pgx's package stdlib for its type would register a driver in every program.
		withPgx, ok := driverConn.(interface{ Conn() *pgx.Conn })
		if !ok {
			return fmt.Errorf("%w: a %T does not tell its settings; use OpenDSN", idem.ErrInvalid, driverConn)
		}
		config = withPgx.Conn().Config()
		return nil
	})
	return config, err
}

// poolWith returns a pool of the kind that fits settings. pgx panics if the two kinds are mixed.
func poolWith(ctx context.Context, settings *pgx.ConnConfig) (*pgxpool.Pool, error) {
	if settings.Connect2Options != nil {
		return pgxpool.New2(ctx, settings.ConnString(), pgxpool.Options{Connection: *settings.Connect2Options})
	}
	config, err := pgxpool.ParseConfig("")
	if err != nil {
		return nil, err
	}
	config.ConnConfig = settings
	return pgxpool.NewWithConfig(ctx, config)
}

func openWithOwnPool(ctx context.Context, pool *pgxpool.Pool, opts Options) (*Store, error) {
	store, err := Open(ctx, pool, opts)
	if err != nil {
		pool.Close()
		return nil, err
	}
	store.db.ownsCallers = true
	return store, nil
}
