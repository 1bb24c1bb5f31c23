package mongostore

import (
	"cmp"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"go.mongodb.org/mongo-driver/v2/mongo/writeconcern"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

const (
	// DefaultCollection holds the records unless Options names another.
	DefaultCollection = "idemkv"
	// ResultBytesLimit is the most that MaxResultBytes can be. It leaves a MiB of
	// MongoDB's largest document for the rest of the record.
	ResultBytesLimit = 15 << 20

	metaSuffix = ".meta"
)

// Options configures Open. The zero value is safe.
type Options struct {
	// These are the options of every store, which [driver.Options] describes. Without Now,
	// the clock is MongoDB's. MaxResultBytes can be at most ResultBytesLimit.
	Retention, Lease, IndeterminateRetention time.Duration
	MaxResultBytes, MaxWaiters               int
	Observer                                 func(idem.Event)
	Logger                                   *slog.Logger
	Now                                      func() time.Time

	// Collection holds the records, and two names are two stores. A second collection, with
	// ".meta" after the name, describes the store. The default is DefaultCollection.
	Collection string
	// MustExist keeps Open from creating the store. If it is missing, Open returns idem.ErrNotStore.
	MustExist bool
	// Tool marks an opener that is not the service, such as a repair script. It implies MustExist
	// and AssumeDurable, does not sweep, and its Retention is not taken for the service's.
	// It opens a store that would get idem.ErrPartialCopy, so that the copy can be finished.
	Tool bool

	// ShardClient has the credentials and TLS settings with which Open connects to each shard
	// to check it, since mongos does not tell their settings. Leave out the hosts.
	ShardClient *options.ClientOptions
	// AssumeDurable vouches for the settings that the client may not read, and for those of the
	// shards. Without it, Open refuses what it cannot check with ErrNotDurable. It never admits
	// a setting that Open can see to be unsafe.
	AssumeDurable bool

	// Timeout limits each command other than a search. While MongoDB is away, an update is tried
	// for this long, and an outcome also until its lease ends. The default is 10 seconds.
	Timeout time.Duration
	// SweepEvery is the pause between two calls of Sweep in the background. The
	// default is 10 seconds.
	SweepEvery time.Duration

	// acknowledge is the write concern. Only tests set it, to show what a weaker one loses.
	acknowledge *writeconcern.WriteConcern
}

// resolve checks the options and fills in defaults.
func (o *Options) resolve() (driver.Options, error) {
	shared := driver.Options{
		Retention: o.Retention, Lease: o.Lease, IndeterminateRetention: o.IndeterminateRetention,
		MaxResultBytes: o.MaxResultBytes, MaxWaiters: o.MaxWaiters, Tool: o.Tool, Observer: o.Observer, Logger: o.Logger, Now: o.Now,
	}
	_, err := shared.Resolve()
	o.Retention, o.Logger = shared.Retention, shared.Logger
	o.MustExist, o.AssumeDurable = o.MustExist || o.Tool, o.AssumeDurable || o.Tool
	o.Collection = cmp.Or(o.Collection, DefaultCollection)
	o.Timeout = cmp.Or(o.Timeout, 10*time.Second)
	o.SweepEvery = cmp.Or(o.SweepEvery, 10*time.Second)
	o.acknowledge = cmp.Or(o.acknowledge, &writeconcern.WriteConcern{W: writeconcern.WCMajority, Journal: new(true)})
	switch {
	case o.Timeout < 0:
		err = fmt.Errorf("%w: Timeout is negative", idem.ErrInvalid)
	case o.SweepEvery < 0:
		err = fmt.Errorf("%w: SweepEvery is negative", idem.ErrInvalid)
	case o.MaxResultBytes > ResultBytesLimit:
		err = fmt.Errorf("%w: MaxResultBytes is %d, and a MongoDB document has room for %d", idem.ErrInvalid, o.MaxResultBytes, ResultBytesLimit)
	case strings.ContainsAny(o.Collection, "$\x00"), strings.HasPrefix(o.Collection, "system."), strings.HasSuffix(o.Collection, metaSuffix):
		err = fmt.Errorf(`%w: Collection cannot contain "$" or NUL, begin with "system." or end with %q`, idem.ErrInvalid, metaSuffix)
	}
	return shared, err
}
