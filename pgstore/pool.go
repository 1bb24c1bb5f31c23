package pgstore

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	// hostPatience is how long one of several listed hosts may take to accept a
	// connection, unless connect_timeout says otherwise.
	hostPatience = 3 * time.Second
	// describedStatements is pgx's default, and more than the store has.
	describedStatements = 512
)

// newPool returns a pool that connects as the caller's does, hooks included. It
// passes over standbys, since one that lags would say "not found" of a paid key.
// pgx has two kinds of pool, whose settings have the same names and other types.
func (db *database) newPool(size int) (*pgxpool.Pool, error) {
	config := db.callers.Config()
	// An idle connection that a firewall has dropped must not use up a call's time.
	config.PingTimeout = cmp.Or(config.PingTimeout, db.opts.Timeout/4)
	config.MaxConns = int32(size)
	if config.New2Options != nil {
		return db.likeNew2(config)
	}
	return db.likeNew(config)
}

func (db *database) likeNew(config *pgxpool.Config) (*pgxpool.Pool, error) {
	config.MinConns, config.MinIdleConns, config.ShouldPing = 0, 0, nil
	beforeConnect := config.BeforeConnect
	config.BeforeConnect = func(ctx context.Context, conn *pgx.ConnConfig) error {
		if beforeConnect != nil { // first, because it may set any field
			if err := beforeConnect(ctx, conn); err != nil {
				return err
			}
		}
		conn.OnNotice = noteCancelledReplication(conn.OnNotice)
		validate := conn.ValidateConnect
		conn.ValidateConnect = func(ctx context.Context, c *pgconn.PgConn) error {
			if err := pgconn.ValidateConnectTargetSessionAttrsPrimary(ctx, c); err != nil || validate == nil {
				return err
			}
			return validate(ctx, c)
		}
		if db.describes {
			conn.DefaultQueryExecMode, conn.DescriptionCacheCapacity = pgx.QueryExecModeCacheDescribe, describedStatements
		}
		if hasSeveralHosts(conn) && config.ConnConfig.ConnectTimeout == 0 {
			conn.ConnectTimeout = hostPatience
		}
		return nil
	}
	return pgxpool.NewWithConfig(context.Background(), config)
}

func hasSeveralHosts(conn *pgx.ConnConfig) bool {
	return slices.ContainsFunc(conn.Fallbacks, func(f *pgconn.FallbackConfig) bool { return f.Host != conn.Host || f.Port != conn.Port })
}

func (db *database) likeNew2(config *pgxpool.Config) (*pgxpool.Pool, error) {
	opts := config.New2Options
	opts.MaxConns, opts.PingTimeout = config.MaxConns, &config.PingTimeout
	opts.MinConns, opts.MinIdleConns, opts.ShouldPing = new(int32), new(int32), nil
	conn := &opts.Connection
	conn.OnNotice = noteCancelledReplication(conn.OnNotice)
	validate := conn.ValidateConnect
	conn.ValidateConnect = func(ctx context.Context, c *pgconn.PgConn, info pgconn.ConnectionInfo) error {
		if err := pgconn.ValidateConnectTargetSessionAttrsPrimary(ctx, c); err != nil || validate == nil {
			return err
		}
		return validate(ctx, c, info)
	}
	if db.describes {
		conn.DefaultQueryExecMode, conn.DescriptionCacheCapacity = new(pgx.QueryExecModeCacheDescribe), new(describedStatements)
	}
	return pgxpool.New2(context.Background(), config.ConnString(), *opts)
}
