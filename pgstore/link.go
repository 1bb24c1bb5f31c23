package pgstore

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// A link is the store's own connections, which a failover replaces all at once.
// Resetting a pool would not do: pgx keeps a silent connection's place in it for
// 15 seconds, and that of a silent attempt to connect for two minutes.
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
