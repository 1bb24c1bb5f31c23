package mongostore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"go.mongodb.org/mongo-driver/v2/mongo/readpref"

	"github.com/idemkv/idemkv/idem"
)

// checkDeployment refuses one that can lose a write in spite of the store's write concern.
// It reports whether the client is connected to mongos.
func (b *backend) checkDeployment(ctx context.Context) (sharded bool, err error) {
	var hello struct {
		Msg      string `bson:"msg"`
		SetName  string `bson:"setName"`
		Writable bool   `bson:"isWritablePrimary"`
	}
	err = b.within(ctx, func(ctx context.Context) error { return b.db.RunCommand(ctx, bson.M{"hello": 1}).Decode(&hello) })
	switch {
	case err != nil:
		return false, err
	case b.db.Name() == "local":
		return false, fmt.Errorf("%w: the database local is not replicated", ErrNotDurable)
	case hello.Msg == "isdbgrid":
		return true, cmp.Or(b.inspect(ctx, b.checkShardKey), b.inspect(ctx, b.checkShards))
	case hello.SetName == "":
		return false, fmt.Errorf("%w: the server is not in a replica set; start it with --replSet, even if it is the only member", ErrNotDurable)
	case !hello.Writable:
		return false, fmt.Errorf("%w: the server is not the primary; connect without directConnection", idem.ErrUnavailable)
	}
	return false, cmp.Or(
		b.inspect(ctx, func(ctx context.Context) error { return checkJournal(ctx, b.admin()) }),
		b.inspect(ctx, b.checkNotShard),
	)
}

func (b *backend) admin() *mongo.Database { return ownDatabase(b.db.Client(), "admin", &b.opts) }

// inspect runs a check that needs the role clusterMonitor.
func (b *backend) inspect(ctx context.Context, check func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, b.opts.Timeout)
	defer cancel()
	switch err := check(limited); {
	case errors.Is(err, ErrNotDurable):
		return err
	case !hasCode(err, unauthorized):
		return unavailable(ctx, err)
	case b.opts.AssumeDurable:
		return nil
	}
	return fmt.Errorf("%w, as far as this user can tell: grant it the role clusterMonitor, on shards "+
		"through Options.ShardClient, or check the settings yourself and set Options.AssumeDurable", ErrNotDurable)
}

// checkJournal asks any member, so that an election in one shard does not keep a service from starting.
func checkJournal(ctx context.Context, admin *mongo.Database) error {
	var reply struct {
		Config struct {
			Name      string `bson:"_id"`
			Journaled bool   `bson:"writeConcernMajorityJournalDefault"`
		} `bson:"config"`
	}
	err := admin.RunCommand(ctx, bson.M{"replSetGetConfig": 1}, options.RunCmd().SetReadPreference(readpref.PrimaryPreferred())).Decode(&reply)
	if err == nil && !reply.Config.Journaled {
		return fmt.Errorf("%w: the replica set %q has writeConcernMajorityJournalDefault: false", ErrNotDurable, reply.Config.Name)
	}
	return err
}

// checkNotShard refuses a way around mongos, by which a key could be claimed on two shards.
func (b *backend) checkNotShard(ctx context.Context) error {
	var state struct {
		Enabled bool `bson:"enabled"`
	}
	err := b.admin().RunCommand(ctx, bson.M{"shardingState": 1}).Decode(&state)
	if err == nil && state.Enabled {
		return fmt.Errorf("%w: the replica set is a shard; connect to mongos", ErrNotDurable)
	}
	return err
}

// checkShardKey makes sure that _id is unique across shards, as only the shard key is.
func (b *backend) checkShardKey(ctx context.Context) error {
	sharded, err := aggregate[struct {
		Key bson.D `bson:"key"`
	}](ctx, ownDatabase(b.db.Client(), "config", &b.opts).Collection("collections"), bson.M{"$match": bson.M{"_id": b.namespace()}})
	if len(sharded) > 0 && (len(sharded[0].Key) != 1 || sharded[0].Key[0].Key != "_id") {
		return fmt.Errorf("%w: %s has a shard key other than _id", ErrNotDurable, b.namespace())
	}
	return err
}

func (b *backend) checkShards(ctx context.Context) error {
	if b.opts.AssumeDurable {
		return nil
	}
	var reply struct {
		Shards []struct {
			Host string `bson:"host"` // as in set/a:27018,b:27018
		} `bson:"shards"`
	}
	if err := b.admin().RunCommand(ctx, bson.M{"listShards": 1}).Decode(&reply); err != nil {
		return err
	}
	for _, shard := range reply.Shards {
		err := b.checkShard(ctx, shard.Host)
		if errors.Is(err, ErrNotDurable) || hasCode(err, unauthorized) {
			return err
		} else if err != nil { // inspect's own conversion would drop the shard's name
			return fmt.Errorf("checking the shard %s through Options.ShardClient, which Options.AssumeDurable would skip: %w",
				shard.Host, unavailable(context.WithoutCancel(ctx), err))
		}
	}
	return nil
}

func (b *backend) checkShard(ctx context.Context, address string) error {
	set, hosts, _ := strings.Cut(address, "/")
	client, err := mongo.Connect(cmp.Or(b.opts.ShardClient, options.Client()), options.Client().SetReplicaSet(set).SetHosts(strings.Split(hosts, ",")))
	if err != nil {
		return err
	}
	defer func() { _ = client.Disconnect(ctx) }() // it has only read
	return checkJournal(ctx, ownDatabase(client, "admin", &b.opts))
}
