package pgstore

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// DefaultSchema is the schema that holds the store's tables unless Options names another.
const DefaultSchema = "idemkv"

// Options configures Open. The zero value is safe.
type Options struct {
	// These are the options of every store, which [driver.Options] describes. Without Now,
	// the clock is the database's.
	Retention, Lease, IndeterminateRetention time.Duration
	MaxResultBytes, MaxWaiters               int
	Observer                                 func(idem.Event)
	Logger                                   *slog.Logger
	Now                                      func() time.Time

	// Schema holds the store's tables. Two schemas are two stores. The name is taken
	// exactly, as if quoted, and the default is DefaultSchema.
	Schema string
	// MustExist keeps Open from creating or migrating the tables. If they are
	// missing or out of date, it returns idem.ErrNotStore.
	MustExist bool
	// Tool marks an opener that is not the service, such as a repair script. It implies
	// MustExist, does not sweep, and its Retention is not taken for the service's.
	// It opens a store that would get idem.ErrPartialCopy, so that the copy can be finished.
	Tool bool

	// DurableWithoutFsync vouches that the server keeps its commits through a power
	// cut although it runs with fsync = off, as services with storage of their own
	// do. Without it, Open refuses such a server with ErrNotDurable.
	DurableWithoutFsync bool

	// Connections limits the connections that the store opens for its records, with
	// the pool's configuration. They are apart from the pool, so that a lease is
	// renewed while your transactions hold all of yours. One of them only watches for
	// a failover. The default is 5, and the least 2. Searches open up to 4 more.
	Connections int
	// Timeout limits each statement other than a search, and how long an update waits
	// for a transaction that holds its key. While the database is away, an update is
	// tried for this long, and an outcome also until its lease ends. The default is
	// 10 seconds.
	Timeout time.Duration
	// SweepEvery is the pause between two calls of Sweep in the background. The
	// default is 10 seconds.
	SweepEvery time.Duration
}

// resolve checks the options and fills in defaults.
func (o *Options) resolve() (driver.Options, error) {
	shared := driver.Options{
		Retention: o.Retention, Lease: o.Lease, IndeterminateRetention: o.IndeterminateRetention,
		MaxResultBytes: o.MaxResultBytes, MaxWaiters: o.MaxWaiters, Tool: o.Tool, Observer: o.Observer, Logger: o.Logger, Now: o.Now,
	}
	_, err := shared.Resolve()
	o.Retention, o.Logger = shared.Retention, shared.Logger
	o.MustExist = o.MustExist || o.Tool
	o.Connections = cmp.Or(o.Connections, 5)
	o.Timeout = cmp.Or(o.Timeout, 10*time.Second)
	o.SweepEvery = cmp.Or(o.SweepEvery, 10*time.Second)
	switch {
	case o.Timeout < 0:
		err = fmt.Errorf("%w: Timeout is negative", idem.ErrInvalid)
	case o.SweepEvery < 0:
		err = fmt.Errorf("%w: SweepEvery is negative", idem.ErrInvalid)
	case o.Connections < 2 || o.Connections > maxConnections:
		err = fmt.Errorf("%w: Connections is %d, and must be 0 (the default) or 2 to %d", idem.ErrInvalid, o.Connections, maxConnections)
	}
	return shared, err
}

const maxConnections = 256
