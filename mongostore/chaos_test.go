package mongostore_test

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/mongostore"
	"github.com/idemkv/idemkv/mongostore/mongotest"
)

// Service processes charge for keys while the test breaks MongoDB. A charge is a line in the file
// "ledger", and an answer that a client got is a line in "answers". Afterwards the test retries
// every key, as clients would, and compares the files with the store.

var (
	sharded = flag.Bool("sharded", false, "also run the tests that start a sharded cluster")
	seed    = flag.Uint64("seed", 1, "chooses the keys that the services retry")
)

func needsShards(t *testing.T) {
	if !*sharded {
		t.Skip("needs -sharded")
	}
}

func TestFailover(t *testing.T) {
	t.Parallel()
	withBothConcerns(t, mongotest.Config{}, func(c *chaos) { c.losePrimary(c.cluster.Sets[0]) })
}

func TestShardedFailover(t *testing.T) {
	needsShards(t)
	withBothConcerns(t, mongotest.Config{Shards: 2}, func(c *chaos) {
		c.losePrimary(c.cluster.Sets[0])
		c.moveChunk(c.cluster.Sets[0], c.cluster.Sets[1])
		require.NoError(c.t, c.cluster.Router.Restart(c.t.Context()))
		c.awaitProgress()
		c.losePrimary(c.cluster.Sets[1])
	})
}

// withBothConcerns also shows that the faults are harsh enough to break a weaker store.
func withBothConcerns(t *testing.T, config mongotest.Config, faults func(*chaos)) {
	config.Members, config.ElectionTimeout = 3, 5*time.Second
	t.Run("majority", func(t *testing.T) {
		harm := runChaos(t, config, false, faults)
		require.Zero(t, harm.chargedTwice)
		require.Zero(t, harm.lost)
	})
	t.Run("w1", func(t *testing.T) {
		harm := runChaos(t, config, true, faults)
		require.Positive(t, harm.chargedTwice)
		require.Positive(t, harm.lost)
	})
}

const (
	serviceVariable = "IDEMKV_MONGOSTORE_SERVICE"
	services        = 3
	callers         = 24 // in each service
	// patience only ends a test that would otherwise hang.
	patience = 2 * time.Minute
)

// A service is what a process is told to be.
type service struct {
	URI, Dir string
	Number   int
	Seed     uint64
	Weak     bool
}

// serve charges until the process is killed.
func serve(order string) error {
	var s service
	if err := json.Unmarshal([]byte(order), &s); err != nil {
		return err
	}
	client, err := mongo.Connect(options.Client().ApplyURI(s.URI))
	if err != nil {
		return err
	}
	opts := mongostore.Options{}
	if s.Weak {
		opts = mongostore.WithoutMajority(opts)
	}
	store, err := mongostore.Open(context.Background(), client.Database("payments"), opts)
	if err != nil {
		return err
	}
	var raced, own atomic.Int64
	group, ctx := errgroup.WithContext(context.Background())
	for caller := range callers {
		random := rand.New(rand.NewPCG(s.Seed, uint64(s.Number*callers+caller)))
		group.Go(func() (err error) {
			for err == nil && ctx.Err() == nil {
				switch caller % 4 {
				case 0, 1: // all services go through these keys in the same order
					err = s.charge(ctx, store, fmt.Sprint("raced-", raced.Add(1)))
				case 2: // these never wait for a rival, so they go on for as long as writes are acknowledged
					err = s.charge(ctx, store, fmt.Sprint("own-", s.Number, "-", own.Add(1)))
				case 3: // a client retries at any service
					err = s.charge(ctx, store, fmt.Sprint("own-", random.IntN(services), "-", random.Int64N(own.Load()+1)))
				}
			}
			return err
		})
	}
	return group.Wait()
}

// charge serves one request. It returns only errors that no fault explains.
func (s service) charge(ctx context.Context, store idem.Store, key string) error {
	var ledgerErr error
	result, _, err := idem.Do(ctx, store, request(key), func(context.Context, *idem.Attempt) (idem.Result, error) {
		receipt := fmt.Sprint(os.Getpid(), "-", time.Now().UnixNano())
		ledgerErr = s.note("ledger", key, receipt)
		return idem.Result{Type: receipt, Body: []byte(key)}, ledgerErr
	})
	switch {
	case ledgerErr != nil:
		return ledgerErr
	case err == nil:
		return s.note("answers", key, result.Type)
	case errors.Is(err, idem.ErrInFlight), errors.Is(err, idem.ErrIndeterminate):
		return nil
	case errors.Is(err, idem.ErrUnavailable), errors.Is(err, idem.ErrNotStored):
		time.Sleep(50 * time.Millisecond)
		return nil
	}
	return err
}

func (s service) note(name, key, receipt string) error {
	file, err := os.OpenFile(filepath.Join(s.Dir, name), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(key + " " + receipt + "\n")
	return errors.Join(err, file.Close())
}

type chaos struct {
	t       *testing.T
	cluster *mongotest.Cluster
	service
}

// A harm counts keys.
type harm struct{ chargedTwice, lost int }

func runChaos(t *testing.T, config mongotest.Config, weak bool, faults func(*chaos)) harm {
	c := &chaos{t: t, cluster: mongotest.New(t, config)}
	c.service = service{URI: c.cluster.URI, Dir: t.TempDir(), Seed: *seed, Weak: weak}
	store := open(t, c.cluster.Client.Database("payments"), mongostore.Options{})
	var processes []*exec.Cmd
	for c.Number = range services {
		order, err := json.Marshal(c.service)
		require.NoError(t, err)
		process := exec.CommandContext(t.Context(), os.Args[0])
		process.Env = append(os.Environ(), serviceVariable+"="+string(order), "GORACE=halt_on_error=1")
		process.Stderr, process.SysProcAttr = os.Stderr, mongotest.DieWithParent()
		require.NoError(t, process.Start())
		processes = append(processes, process)
	}
	c.awaitProgress()
	faults(c)
	for _, process := range processes {
		require.NoError(t, process.Process.Kill())
		require.EqualError(t, process.Wait(), "signal: killed", "a service has ended by itself")
	}
	return c.audit(store)
}

// receipts returns those in a file, by key.
func (c *chaos) receipts(name string) map[string][]string {
	text, err := os.ReadFile(filepath.Join(c.Dir, name))
	if !errors.Is(err, os.ErrNotExist) {
		require.NoError(c.t, err)
	}
	byKey := map[string][]string{}
	for line := range strings.Lines(string(text)) {
		if key, receipt, _ := strings.Cut(line, " "); strings.HasSuffix(receipt, "\n") {
			byKey[key] = append(byKey[key], strings.TrimSuffix(receipt, "\n"))
		}
	}
	return byKey
}

// awaitProgress returns once the services have answered for many further keys.
func (c *chaos) awaitProgress() {
	goal := len(c.receipts("answers")) + 500
	require.Eventually(c.t, func() bool { return len(c.receipts("answers")) >= goal }, patience, 200*time.Millisecond)
}

// losePrimary first lets the primary get ahead of its secondaries. On loopback they would
// otherwise have every write, whether it waited for them or not. They stop fetching before they
// are paused, or their sockets would take up to 32 MB of writes and deliver them afterwards.
func (c *chaos) losePrimary(set *mongotest.Set) {
	primary, secondaries, err := set.Primary(c.t.Context())
	require.NoError(c.t, err)
	for _, n := range secondaries {
		setFailPoint(c.t, n.Client, "stopReplProducer", "alwaysOn", bson.M{})
		require.NoError(c.t, n.Pause())
	}
	before := len(c.receipts("answers"))
	time.Sleep(3 * time.Second)
	primary.Kill()
	c.t.Logf("%d keys were answered while the secondaries of %s were paused", len(c.receipts("answers"))-before, set.Name)
	for _, n := range secondaries {
		require.NoError(c.t, n.Resume())
		setFailPoint(c.t, n.Client, "stopReplProducer", "off", bson.M{})
	}
	_, _, err = set.Primary(c.t.Context())
	require.NoError(c.t, err)
	require.NoError(c.t, primary.Restart(c.t.Context()))
	c.awaitProgress()
}

func (c *chaos) moveChunk(from, to *mongotest.Set) {
	var chunk struct{ Min, Max bson.Raw }
	ctx, config := c.t.Context(), c.cluster.Client.Database("config")
	collection, err := config.Collection("collections").FindOne(ctx, bson.M{"_id": "payments.idemkv"}).Raw()
	require.NoError(c.t, err)
	require.NoError(c.t, config.Collection("chunks").FindOne(ctx, bson.M{"uuid": collection.Lookup("uuid"), "shard": from.Name}).Decode(&chunk))
	require.NoError(c.t, c.cluster.Client.Database("admin").RunCommand(ctx, bson.D{
		{Key: "moveChunk", Value: "payments.idemkv"}, {Key: "bounds", Value: bson.A{chunk.Min, chunk.Max}}, {Key: "to", Value: to.Name},
	}).Err())
	c.awaitProgress()
}

func (c *chaos) audit(store *mongostore.Store) (h harm) {
	ctx, answers, kept := c.t.Context(), c.receipts("answers"), map[string]string{}
	for rec, err := range store.Find(ctx, idem.Query{State: idem.StateCompleted}) {
		require.NoError(c.t, err)
		kept[rec.Key] = rec.Result.Type
	}
	for key, receipts := range answers {
		for _, receipt := range receipts {
			if receipt != kept[key] {
				h.lost++
				break
			}
		}
	}

	var retries errgroup.Group
	retries.SetLimit(256)
	for key := range c.receipts("ledger") {
		retries.Go(func() error { return c.charge(ctx, store, key) })
	}
	require.NoError(c.t, retries.Wait())
	ledger := c.receipts("ledger")
	for _, charges := range ledger {
		if len(charges) > 1 {
			h.chargedTwice++
		}
	}
	c.t.Logf("seed %d: %d of %d keys were charged twice, and %d of %d acknowledged results were lost",
		c.Seed, h.chargedTwice, len(ledger), h.lost, len(answers))
	return h
}
