package pgstore

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv/driver"
)

// A Store keeps records in PostgreSQL. It is safe for concurrent use, and any number of
// processes can open the same one. Most of its methods are those of [driver.Store].
type Store struct {
	*driver.Store
	db *database
}

// A database is the driver.Remote under a Store.
type database struct {
	opts Options
	// callers is the pool given to Open. It serves DoTx. The link copies its settings, and serves the rest.
	callers     *pgxpool.Pool
	ownsCallers bool // the store has made that pool, and closes it
	link        atomic.Pointer[link]

	names              *strings.Replacer
	placeSQL           string
	statements         *statements
	loadWhole, loadOne string
	lockSeed           uint64

	// open learns these from the server; see session.go.
	describes  bool   // the link uses the query mode cache_describe in place of the pool's
	overrides  []step // start each transaction on the link
	prefersLZ4 bool

	place      atomic.Pointer[string] // see placeSQL
	replicated atomic.Pointer[watermark]

	life       context.Context // ends when Close begins
	endLife    context.CancelFunc
	background sync.WaitGroup
}

var (
	_ driver.Remote   = (*database)(nil)
	_ driver.Sweeper  = (*database)(nil)
	_ driver.Portable = (*database)(nil)
)

func (db *database) open(ctx context.Context) (err error) {
	if err := db.connect(ctx); err != nil {
		return err
	}
	if err = db.adaptToSession(ctx); err == nil {
		err = db.prepareDatabase(ctx)
	}
	if err == nil {
		err = db.NoteRetention(ctx)
	}
	if err == nil {
		err = db.findPlace(ctx)
	}
	if err != nil {
		db.link.Load().close()
		return err
	}
	db.life, db.endLife = context.WithCancel(context.Background())
	db.background.Go(db.monitor)
	return nil
}

// maxGroup keeps a transaction within the 64 locks that PostgreSQL sets aside for each.
const maxGroup = 64

// Limits leaves one connection for the witness and, if there are enough, one that
// writes cannot take.
func (db *database) Limits() driver.Limits {
	return driver.Limits{Writers: max(db.opts.Connections-2, 1), Group: maxGroup, Timeout: db.opts.Timeout}
}

func (db *database) Close() error {
	db.endLife()
	db.background.Wait()
	db.link.Load().close()
	if db.ownsCallers {
		db.callers.Close()
	}
	return nil
}

// clock returns the argument behind {now}, which is NULL for the database's clock.
func (db *database) clock() pgtype.Timestamptz {
	if db.opts.Now == nil {
		return pgtype.Timestamptz{}
	}
	return pgtype.Timestamptz{Time: db.opts.Now(), Valid: true}
}

// lockOf returns a key's advisory lock. Correctness rests on revisions, and locks only keep
// writes from waiting, so a collision can at worst make a key look busy.
func (db *database) lockOf(id driver.ID) int64 {
	return int64(xxh3.HashStringSeed(id.Key, xxh3.HashStringSeed(id.Scope, db.lockSeed)))
}
