// Package mongotest starts private MongoDB deployments for tests and benchmarks. It needs mongod
// in PATH, and mongos for shards. The servers listen on 127.0.0.1, at first without authentication,
// and on Linux they die with the process that started them.
package mongotest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
)

// ErrNotInstalled means that mongod or mongos is not in PATH.
var ErrNotInstalled = errors.New("MongoDB is not installed; try micromamba create -p DIR -c conda-forge mongodb=7.0.34, and add DIR/bin to PATH")

// Config describes a deployment. The zero value is a replica set of one member.
type Config struct {
	// Members is the size of the replica set, or of each shard. The default is 1.
	Members int
	// Shards, if it is not 0, asks for that many shards, a config server and a mongos.
	Shards int
	// Standalone asks for one server outside any replica set, in place of all that.
	Standalone bool
	// Unjournaled sets writeConcernMajorityJournalDefault to false.
	Unjournaled bool
	// ElectionTimeout is how long a set does without its primary. The default is MongoDB's 10 seconds.
	ElectionTimeout time.Duration
	// CacheGB is the cache of each mongod. The default is 0.25.
	CacheGB float64
	// Dir is where the deployment makes its directory. The default is os.TempDir.
	Dir string
}

// A Cluster is a running deployment.
type Cluster struct {
	// URI is the connection string, and Client is connected to it.
	URI    string
	Client *mongo.Client
	// Sets has the replica set, or the shards.
	Sets []*Set
	// Router is the mongos, if there is one.
	Router *Node

	config Config
	dir    string
	nodes  []*Node
}

// A Set is a replica set.
type Set struct {
	// Name is also that of its shard.
	Name    string
	Members []*Node
}

// New is Start for a test, at whose end it closes the cluster.
func New(tb testing.TB, config Config) *Cluster {
	tb.Helper()
	c, err := Start(tb.Context(), config)
	Require(tb, err)
	tb.Cleanup(func() { Require(tb, c.Close()) })
	return c
}

// Require ends a test after an error of Start. It skips the test if MongoDB is not
// installed, unless IDEMKV_REQUIRE_SERVERS is set.
func Require(tb testing.TB, err error) {
	tb.Helper()
	if errors.Is(err, ErrNotInstalled) && os.Getenv("IDEMKV_REQUIRE_SERVERS") == "" {
		tb.Skip(err)
	} else if err != nil {
		tb.Fatal(err)
	}
}

// Start returns a deployment that takes writes.
func Start(ctx context.Context, config Config) (*Cluster, error) {
	config.Members, config.CacheGB = cmp.Or(config.Members, 1), cmp.Or(config.CacheGB, 0.25)
	config.ElectionTimeout = cmp.Or(config.ElectionTimeout, 10*time.Second)
	dir, err := os.MkdirTemp(config.Dir, "mongotest")
	if err != nil {
		return nil, err
	}
	c := &Cluster{config: config, dir: dir}
	switch {
	case config.Standalone:
		err = c.startStandalone(ctx)
	case config.Shards > 0:
		err = c.startSharded(ctx)
	default:
		err = c.startReplicaSet(ctx)
	}
	if err == nil {
		c.Client, err = mongo.Connect(options.Client().ApplyURI(c.URI))
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Close kills the servers and removes their files.
func (c *Cluster) Close() error {
	ended, end := context.WithCancel(context.Background())
	end() // so that no client tries to take leave of a server
	if c.Client != nil {
		_ = c.Client.Disconnect(ended)
	}
	for _, n := range c.nodes {
		n.Kill()
		_ = n.Client.Disconnect(ended)
	}
	return os.RemoveAll(c.dir)
}

// RestartWithAuth makes the servers ask for credentials, and waits until each set has a primary.
// Create the users first, since the clients of the Cluster and of its nodes have none.
func (c *Cluster) RestartWithAuth(ctx context.Context) error {
	keyFile := filepath.Join(c.dir, "key")
	if err := os.WriteFile(keyFile, []byte(rand.Text()), 0o600); err != nil {
		return err
	}
	for _, n := range c.nodes { // all at once, since a node with the key refuses one without
		n.Kill()
	}
	for _, n := range c.nodes {
		n.command = append(n.command, "--keyFile", keyFile)
		if err := n.launch(); err != nil {
			return err
		}
	}
	for _, n := range c.nodes {
		if err := n.insist(ctx, bson.M{"ping": 1}); err != nil {
			return err
		}
	}
	for _, set := range c.Sets {
		if _, _, err := set.Primary(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (c *Cluster) has(addr string) bool {
	return slices.ContainsFunc(c.nodes, func(n *Node) bool { return n.Addr == addr })
}

func (c *Cluster) startStandalone(ctx context.Context) error {
	n, err := c.newNode("mongod")
	if err != nil {
		return err
	}
	c.URI = "mongodb://" + n.Addr
	return n.insist(ctx, bson.M{"ping": 1})
}

func (c *Cluster) startReplicaSet(ctx context.Context) error {
	set, err := c.newSet("set", c.config.Members)
	if err != nil {
		return err
	}
	c.Sets, c.URI = []*Set{set}, set.URI()
	return c.initiate(ctx, set, !c.config.Unjournaled)
}

func (c *Cluster) startSharded(ctx context.Context) error {
	config, err := c.newSet("config", 1, "--configsvr")
	if err != nil {
		return err
	}
	for i := range c.config.Shards {
		shard, err := c.newSet(fmt.Sprint("shard", i), c.config.Members, "--shardsvr")
		if err != nil {
			return err
		}
		c.Sets = append(c.Sets, shard)
	}
	if err := c.initiate(ctx, config, true); err != nil {
		return err
	}
	if c.Router, err = c.newNode("mongos", "--configdb", config.Name+"/"+config.hosts()); err != nil {
		return err
	}
	c.URI = "mongodb://" + c.Router.Addr
	for _, shard := range c.Sets {
		if err := c.initiate(ctx, shard, !c.config.Unjournaled); err != nil {
			return err
		}
		if err := c.Router.insist(ctx, bson.M{"addShard": shard.Name + "/" + shard.hosts()}); err != nil {
			return err
		}
	}
	return nil
}

func (c *Cluster) newSet(name string, members int, args ...string) (*Set, error) {
	set := &Set{Name: name}
	for range members {
		n, err := c.newNode("mongod", append([]string{"--replSet", name}, args...)...)
		if err != nil {
			return nil, err
		}
		set.Members = append(set.Members, n)
	}
	return set, nil
}

// initiate makes the first member primary, and waits until all have a write.
func (c *Cluster) initiate(ctx context.Context, set *Set, journaled bool) error {
	var members []bson.M
	for i, n := range set.Members {
		if err := n.insist(ctx, bson.M{"ping": 1}); err != nil {
			return err
		}
		members = append(members, bson.M{"_id": i, "host": n.Addr})
	}
	for _, command := range []any{
		bson.M{"replSetInitiate": bson.M{
			"_id": set.Name, "members": members, "writeConcernMajorityJournalDefault": journaled,
			"settings": bson.M{"electionTimeoutMillis": c.config.ElectionTimeout.Milliseconds(), "heartbeatIntervalMillis": 500},
		}},
		bson.M{"replSetStepUp": 1}, // sooner than an election would come
		bson.D{{Key: "appendOplogNote", Value: 1}, {Key: "data", Value: bson.M{"ready": true}}, {Key: "writeConcern", Value: bson.M{"w": len(members)}}},
	} {
		if err := set.Members[0].insist(ctx, command); err != nil {
			return err
		}
	}
	return nil
}

// URI returns the connection string of the set itself.
func (s *Set) URI() string { return "mongodb://" + s.hosts() + "/?replicaSet=" + s.Name }

func (s *Set) hosts() string {
	var addrs []string
	for _, n := range s.Members {
		addrs = append(addrs, n.Addr)
	}
	return strings.Join(addrs, ",")
}

// Primary waits until the set has one, and also returns the other members. None may be paused.
func (s *Set) Primary(ctx context.Context) (primary *Node, others []*Node, err error) {
	err = eventually(ctx, func() error {
		for i, n := range s.Members {
			hello, err := n.Client.Database("admin").RunCommand(ctx, bson.M{"hello": 1}).Raw()
			if writable, _ := hello.Lookup("isWritablePrimary").BooleanOK(); err == nil && writable {
				primary, others = n, slices.Concat(s.Members[:i], s.Members[i+1:])
				return nil
			}
		}
		return fmt.Errorf("%s has no primary", s.Name)
	})
	return primary, others, err
}
