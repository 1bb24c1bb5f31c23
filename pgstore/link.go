package pgstore

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// A link is the store's own connections, which a failover replaces all at once.
// Resetting a pool would not do: a silent connection keeps its slot in a pgx pool for
// 15 seconds, and a silent attempt to connect for two minutes.
type link struct {
	work     *pgxpool.Pool // for loads, swaps and housekeeping
	searches *pgxpool.Pool // apart, because a search may read the whole table
	witness  *pgxpool.Pool // one connection that is only pinged; see monitor.go

	alive context.Context // ends when the link is replaced
	cut   context.CancelFunc
}

const searchConnections = 4

// newLink connects to nothing until it is used.
func (db *database) newLink() (*link, error) {
	work, workErr := db.newPool(db.opts.Connections - 1)
	searches, searchesErr := db.newPool(searchConnections)
	witness, witnessErr := db.newPool(1)
	if err := cmp.Or(workErr, searchesErr, witnessErr); err != nil {
		closePools(work, searches, witness)
		return nil, err
	}
	alive, cut := context.WithCancel(context.Background())
	return &link{work: work, searches: searches, witness: witness, alive: alive, cut: cut}, nil
}

func (l *link) close() { closePools(l.work, l.searches, l.witness) }

func closePools(pools ...*pgxpool.Pool) {
	for _, pool := range pools {
		if pool != nil {
			pool.Close()
		}
	}
}

// run interrupts statements with errSilent if the link is cut.
func (l *link) run(ctx context.Context, statements func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.alive, cancel)()
	err := statements(ctx)
	if err != nil && l.alive.Err() != nil {
		return errSilent
	}
	return err
}

// connect gives the store its first link, with the witness connected.
func (db *database) connect(ctx context.Context) error {
	l, err := db.newLink()
	if err != nil {
		return unavailable(ctx, err)
	}
	db.link.Store(l)
	// Only a connection knows the query mode of a pool from pgxpool.New2.
	var mode, wanted pgx.QueryExecMode
	err = db.bounded(ctx, func(ctx context.Context) error {
		return l.witness.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
			config := conn.Conn().Config()
			mode, wanted = config.DefaultQueryExecMode, binaryMode(config)
			return nil
		})
	})
	if err != nil {
		l.close()
		return err
	}
	// Outside a transaction, PgBouncer can split the two round trips of describe_exec.
	if mode != wanted || mode == pgx.QueryExecModeDescribeExec {
		l.close()
		db.describes = true
		return db.connect(ctx)
	}
	return nil
}

const (
	// hostPatience is how long one of several listed hosts may take to accept a
	// connection, unless connect_timeout says otherwise.
	hostPatience = 3 * time.Second
	// describedStatements is the size of a connection's cache of statement descriptions. It is
	// pgx's default, and more than the store has statements.
	describedStatements = 512
)

// newPool returns a pool that connects as the caller's does, hooks included. It
// passes over standbys, since one that lags would say "not found" of a completed key.
// pgx has two kinds of pool, from New and New2, whose settings share names but not types.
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
	if conn.ConnStringAllowedKeys != nil {
		conn.ConnStringAllowedKeys = append(conn.ConnStringAllowedKeys, "connect_timeout")
	}
	return pgxpool.New2(context.Background(), withHostPatience(config.ConnString()), *opts)
}

// withHostPatience is for New2, which takes a host's time limit only from the connection string.
func withHostPatience(connString string) string {
	parsed, err := pgx.ParseConfig(connString)
	if err != nil || !hasSeveralHosts(parsed) || parsed.ConnectTimeout != 0 {
		return connString
	}
	// Where a setting goes depends on the string's form, of which pgx's parser is the judge.
	setting := fmt.Sprintf("connect_timeout=%d", hostPatience/time.Second)
	for _, longer := range []string{connString + "&" + setting, connString + "?" + setting, connString + setting, setting + " " + connString} {
		if parsed, err := pgx.ParseConfig(longer); err == nil && parsed.ConnectTimeout == hostPatience {
			return longer
		}
	}
	return connString
}
