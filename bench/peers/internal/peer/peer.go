// Package peer opens the stores under comparison. README.md tells how each is tuned.
package peer

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/bench/peers/internal/report"
	"github.com/idemkv/idemkv/internal/workload"
)

// ErrNotInstalled means that a peer's server is not on this machine.
var ErrNotInstalled = errors.New("a server is missing")

// A Peer is a store that can be compared.
type Peer struct {
	report.Identity
	// Open creates an empty store. dir is an empty directory for its files.
	Open func(ctx context.Context, dir string) (*Store, error)
}

// All lists the peers in the order of the report.
var All = []Peer{
	{report.Identity{ID: "idemkv", Name: "idemkv", Ours: true, Durable: true}, openEngine},
	{report.Identity{ID: "pebble", Name: "plain Pebble", Durable: true}, openPlainPebble},
	{report.Identity{ID: "pebble-grouped", Name: "grouped Pebble", Durable: true}, openGroupedPebble},
	{report.Identity{ID: "badger", Name: "Badger", Durable: true}, openBadger},
	{report.Identity{ID: "badger-vlog", Name: "Badger, value log", Durable: true}, openBadgerWithValueLog},
	{report.Identity{ID: "bbolt", Name: "bbolt", Durable: true}, openBolt},
	{report.Identity{ID: "redis", Name: "Redis", Durable: true}, openRedis},
	{report.Identity{ID: "postgres", Name: "PostgreSQL by hand", Durable: true}, openHandWritten},
	{report.Identity{ID: "pgstore", Name: "pgstore", Ours: true, Durable: true}, openPGStore},
	{report.Identity{ID: "mongodb", Name: "MongoDB by hand", Durable: true}, openMongoByHand},
	{report.Identity{ID: "mongostore", Name: "mongostore", Ours: true, Durable: true}, openMongoStore},
	{report.Identity{ID: "idemhttp", Name: "idemhttp", Ours: true, Durable: true, HTTP: true}, openIdemHTTP},
	{report.Identity{ID: "fiber", Name: "Fiber", HTTP: true}, openFiber},
}

// IDs returns the ID of each peer.
func IDs() (ids []string) {
	for _, p := range All {
		ids = append(ids, p.ID)
	}
	return ids
}

// Find returns the peer with an ID.
func Find(id string) (Peer, error) {
	if i := slices.Index(IDs(), id); i >= 0 {
		return All[i], nil
	}
	return Peer{}, fmt.Errorf("%q is not one of %s", id, strings.Join(IDs(), ", "))
}

// A Store is an open peer.
type Store struct {
	workload.Contender
	Version string
	// DataDir holds the records. It is empty if they are only in memory.
	DataDir string
	// KeyDivisor, if set, divides the number of keys for a store that is too slow to load them all.
	KeyDivisor int
	// Preload, if set, leaves the records that serving the requests would, but sooner.
	Preload func(ctx context.Context, completed Completed) error
	// Tidy, if set, does the upkeep that the store is spared while it is timed.
	Tidy func(ctx context.Context) error
}

// Completed yields requests with their results.
type Completed = iter.Seq2[idemkv.Request, []byte]

// moduleVersion returns the version of a module in this binary.
func moduleVersion(path string) string {
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range build.Deps {
			if module.Path == path {
				return module.Version
			}
		}
	}
	return ""
}

func openEngine(_ context.Context, dir string) (*Store, error) {
	eng, err := idemkv.Open(dir, idemkv.Options{})
	if err != nil {
		return nil, err
	}
	return &Store{Contender: workload.Engine{Engine: eng}, DataDir: dir}, nil
}
