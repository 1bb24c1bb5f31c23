package mongostore_test

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/mongostore"
	"github.com/idemkv/idemkv/mongostore/mongotest"
)

func TestAGroupTellsWhichSwapsApplied(t *testing.T) { checkGroup(t, newDatabase(t)) }

func TestShardedGroupsAndExports(t *testing.T) {
	needsShards(t)
	client := mongotest.New(t, mongotest.Config{Shards: 2}).Client
	checkGroup(t, client.Database("group"))
	checkExport(t, client.Database("export"))
}

func checkGroup(t *testing.T, db *mongo.Database) {
	ctx, store := t.Context(), open(t, db, mongostore.Options{})
	backend := mongostore.BackendOf(store)
	load := func(key string) *driver.Row {
		row := driver.RowFor(driver.ID{Scope: scope, Key: key})
		require.NoError(t, backend.Load(ctx, []*driver.Row{row}))
		return row
	}
	tokens, rows := map[string]idem.Token{}, map[string]*driver.Row{}
	for _, key := range []string{"same", "changed", "gone", "deleted", "kept", "taken", "new"} {
		tokens[key] = claim(t, store, key)
		rows[key] = load(key)
	}
	for _, key := range []string{"changed", "kept"} {
		require.NoError(t, store.Abandon(ctx, tokens[key]))
	}
	for _, key := range []string{"gone", "new"} {
		require.NoError(t, store.Release(ctx, tokens[key]))
	}

	var swaps []*driver.Swap
	var want []bool
	add := func(key string, isNew bool, state idem.State, applies bool) {
		w := &driver.Swap{Old: rows[key], New: *rows[key]}
		if w.New.State, w.New.Revision = state, int64(len(swaps)+1); isNew {
			w.Old = driver.RowFor(w.New.ID())
		}
		swaps, want = append(swaps, w), append(want, applies)
	}
	add("changed", false, idem.StateCompleted, false)
	add("same", false, idem.StateCompleted, true)
	add("gone", false, idem.StateCompleted, false)
	add("deleted", false, idem.StateFree, true)
	add("kept", false, idem.StateFree, false)
	add("taken", true, idem.StateInFlight, false)
	add("taken", true, idem.StateCompleted, false)
	add("new", true, idem.StateInFlight, true)
	require.NoError(t, backend.Swap(ctx, swaps))
	for i, w := range swaps {
		require.Equal(t, want[i], w.Applied, w.New.Key)
	}
	for key, state := range map[string]idem.State{
		"same": idem.StateCompleted, "changed": idem.StateIndeterminate, "gone": idem.StateFree, "deleted": idem.StateFree,
		"kept": idem.StateIndeterminate, "taken": idem.StateInFlight, "new": idem.StateInFlight,
	} {
		require.Equal(t, state, load(key).State, key)
	}
}

// noMajority has the server make a write, and then deny that a majority has it.
func noMajority(command string) bson.M {
	return bson.M{"failCommands": bson.A{command}, "writeConcernError": bson.M{"code": 64, "errmsg": "waiting for secret-key timed out"}}
}

func TestAClaimInDoubtIsRefusedAndUndone(t *testing.T) {
	db, fail := failingDatabase(t)
	store := open(t, db, mongostore.Options{})
	fail(1, noMajority("insert"))
	_, err := store.Claim(t.Context(), request("secret-key"))
	require.ErrorIs(t, err, idem.ErrUnavailable)
	require.NotContains(t, fmt.Sprintf("%+v %#v", err, err), "secret")
	require.Eventually(t, func() bool {
		_, err := store.Claim(t.Context(), request("secret-key"))
		return err == nil
	}, patience, 10*time.Millisecond)
}

func TestADuplicateWithoutAMajorityProvesNothing(t *testing.T) {
	db, fail := failingDatabase(t)
	store := open(t, db, mongostore.Options{})
	complete(t, store, "secret-key")
	fail(1, noMajority("insert"))
	_, err := store.Claim(t.Context(), request("secret-key"))
	require.ErrorIs(t, err, idem.ErrUnavailable)
	require.NotContains(t, err.Error(), "secret")
	require.NotContains(t, err.Error(), "dup key")
}

func TestAnOutcomeIsRepeatedUntilItIsConfirmed(t *testing.T) {
	db, fail := failingDatabase(t)
	store := open(t, db, mongostore.Options{})
	for i, fault := range []bson.M{noMajority("update"), {"failCommands": bson.A{"update"}, "closeConnection": true}} {
		key := fmt.Sprint(i)
		fail(2, fault)
		complete(t, store, key)
		_, err := store.Claim(t.Context(), request(key))
		require.ErrorIs(t, err, idem.ErrCompleted)
	}
}

func TestAFailedReadIsNotAMissingRecord(t *testing.T) {
	db, fail := failingDatabase(t)
	store := open(t, db, mongostore.Options{})
	fail(1, bson.M{"failCommands": bson.A{"find"}, "errorCode": 8})
	_, err := store.Get(t.Context(), scope, "k")
	require.ErrorIs(t, err, idem.ErrUnavailable)
}

func TestAResultIsNotReplayedBeforeAMajorityHasIt(t *testing.T) {
	t.Parallel()
	ctx, cluster := t.Context(), mongotest.New(t, mongotest.Config{Members: 2, ElectionTimeout: time.Minute})
	db, secondary := cluster.Client.Database("payments"), cluster.Sets[0].Members[1]
	open(t, db, mongostore.Options{})
	hasty := open(t, db, mongostore.WithoutMajority(mongostore.Options{}))
	store := open(t, db, mongostore.Options{Timeout: 3 * time.Second})
	require.NoError(t, secondary.Pause())
	complete(t, hasty, "k")

	rec, err := store.Get(ctx, scope, "k")
	require.NoError(t, err)
	require.Equal(t, idem.StateCompleted, rec.State)
	row := driver.RowFor(driver.ID{Scope: scope, Key: "k"})
	require.NoError(t, mongostore.BackendOf(store).Load(ctx, []*driver.Row{row}))
	require.True(t, row.Unconfirmed)
	require.ErrorIs(t, mongostore.BackendOf(store).Confirm(ctx, []*driver.Row{row}), idem.ErrUnavailable)

	require.NoError(t, secondary.Resume())
	require.Eventually(t, func() bool {
		replay, _ := store.Claim(ctx, request("k"))
		return string(replay.Record.Result.Body) == "receipt"
	}, patience, 10*time.Millisecond)
}

func TestTheLargestResultsFit(t *testing.T) {
	ctx, store := t.Context(), open(t, newDatabase(t), mongostore.Options{MaxResultBytes: mongostore.ResultBytesLimit, Timeout: patience})
	largest := idem.Update{
		Kind: idem.Complete, Checkpoint: make([]byte, idem.MaxCheckpointBytes),
		Result: idem.Result{Body: bytes.Repeat([]byte{1}, mongostore.ResultBytesLimit)},
	}
	for _, answer := range store.UpdateBatch(ctx, []idem.TokenUpdate{{Token: claim(t, store, "a"), Update: largest}, {Token: claim(t, store, "b"), Update: largest}}) {
		require.NoError(t, answer.Err)
	}
	rec, err := store.Get(ctx, scope, "b")
	require.NoError(t, err)
	require.True(t, bytes.Equal(largest.Result.Body, rec.Result.Body))

	tooLarge := stored("c", idem.StateCompleted, time.Now())
	tooLarge.Result.Body = append(largest.Result.Body, 1)
	_, err = store.Import(ctx, []idem.Stored{tooLarge}, false)
	require.ErrorIs(t, err, idem.ErrTooLarge)
}
