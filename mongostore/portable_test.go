package mongostore_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/mongostore"
)

// stored returns a record as another store would export it.
func stored(key string, state idem.State, updated time.Time) idem.Stored {
	updated = time.UnixMicro(updated.UnixMicro())
	s := idem.Stored{Fence: idem.Fence{1, 2, 3}, Lease: time.Minute, Retention: 24 * time.Hour, Record: idem.Record{
		Scope: scope, Key: key, Operation: "charge", Fingerprint: request(key).Fingerprint, State: state, Attempt: 2,
		RequestIDs: []string{"first", "second"}, Reference: "order", Checkpoint: []byte("sent"),
		Restored: true, Resolution: idem.Resolution{Actor: "ann", Reason: "found"},
		CreatedAt: updated.Add(-time.Second), UpdatedAt: updated,
	}}
	if state.Settled() {
		s.Result, s.ExpiresAt = idem.Result{Type: "text", Body: []byte("receipt")}, updated.Add(s.Retention)
	} else {
		s.LeaseUntil = updated.Add(s.Lease)
	}
	return s
}

func importAll(t *testing.T, store *mongostore.Store, want idem.Match, records ...idem.Stored) {
	t.Helper()
	matches, err := store.Import(t.Context(), records, false)
	require.NoError(t, err)
	for _, match := range matches {
		require.Equal(t, want, match)
	}
}

func export(t *testing.T, store *mongostore.Store, span idem.Span) (records []idem.Stored, resumes []string) {
	t.Helper()
	for page, err := range store.Export(t.Context(), span) {
		require.NoError(t, err)
		if records = append(records, page.Records...); page.Resume != "" {
			resumes = append(resumes, page.Resume)
		}
	}
	return records, resumes
}

func exportedKeys(t *testing.T, store *mongostore.Store, span idem.Span) (keys []string) {
	t.Helper()
	records, _ := export(t, store, span)
	for _, rec := range records {
		keys = append(keys, rec.Key)
	}
	return keys
}

func mark(t *testing.T, store *mongostore.Store, track bool) idem.Mark {
	t.Helper()
	mark, err := store.Mark(t.Context(), track)
	require.NoError(t, err)
	return mark
}

func TestImportKeepsEveryStateAsItIs(t *testing.T) {
	store, then := open(t, newDatabase(t), mongostore.Options{}), time.Now().Add(-time.Hour)
	settled := []idem.Stored{stored("a", idem.StateCompleted, then), stored("b", idem.StateFailed, then), stored("forever", idem.StateFailed, then)}
	settled[2].ExpiresAt = time.Time{}
	unsettled := []idem.Stored{stored("c", idem.StateInFlight, then), stored("d", idem.StateIndeterminate, then)}
	for span, records := range map[idem.Span][]idem.Stored{{}: settled, {Open: true}: unsettled} {
		importAll(t, store, idem.MatchLacking, records...)
		importAll(t, store, idem.MatchSame, records...)
		exported, _ := export(t, store, span)
		require.ElementsMatch(t, records, exported)
	}
	found := 0
	for rec, err := range store.Find(t.Context(), idem.Query{Reference: "order"}) {
		require.NoError(t, err)
		require.True(t, rec.Restored)
		require.Equal(t, settled[0].Resolution, rec.Resolution)
		found++
	}
	require.Equal(t, 5, found)
}

func TestExportFindsWhatHasChanged(t *testing.T) {
	t.Parallel()
	checkExport(t, newDatabase(t))
}

func checkExport(t *testing.T, db *mongo.Database) {
	ctx, store, then := t.Context(), open(t, db, mongostore.Options{}), time.Now().Add(-time.Hour)
	old := make([]idem.Stored, 2500)
	for i := range old {
		old[i] = stored(fmt.Sprint("old-", i), idem.StateCompleted, then.Add(time.Duration(i/7)*time.Microsecond))
	}
	importAll(t, store, idem.MatchLacking, old...)
	require.NoError(t, store.SetBookmark(ctx, "source", "done"))
	all, resumes := export(t, store, idem.Span{})
	require.Len(t, all, len(old))
	require.Len(t, exportedKeys(t, store, idem.Span{Resume: resumes[0]}), len(old)-1001, "a page ends between two times")

	var from string
	require.Eventually(t, func() bool { // the mark passes the import
		from = mark(t, store, false).Point
		return len(exportedKeys(t, store, idem.Span{From: from})) == 0
	}, patience, time.Second)
	complete(t, store, "new")
	claim(t, store, "open")
	_, err := store.Erase(ctx, scope, "old-7", "asked for")
	require.NoError(t, err)
	complete(t, open(t, db, mongostore.Options{Now: func() time.Time { return then }}), "late") // like a write that was long on its way
	changed := []string{"new", "old-7", "late"}
	require.ElementsMatch(t, changed, exportedKeys(t, store, idem.Span{From: from}))
	require.NotContains(t, exportedKeys(t, store, idem.Span{From: from, To: from}), "new")

	mark(t, store, true)
	profiled := db.RunCommand(ctx, bson.M{"profile": 2}).Err() == nil // mongos has no profiler
	require.ElementsMatch(t, changed, exportedKeys(t, store, idem.Span{From: from}))
	if profiled {
		var costliest struct{ KeysExamined, DocsExamined int }
		tooMany := bson.M{"$gt": 10}
		err := db.Collection("system.profile").FindOne(ctx, bson.M{"$or": []bson.M{{"keysExamined": tooMany}, {"docsExamined": tooMany}}}).Decode(&costliest)
		require.ErrorIs(t, err, mongo.ErrNoDocuments, "a query has read %+v", costliest)
	}
}

func TestAWatermarkStaysBeforeARunningUpdate(t *testing.T) {
	ctx, store := t.Context(), open(t, newDatabase(t), mongostore.Options{Timeout: patience})
	token, done := claim(t, store, "slow"), make(chan error, 1)
	t.Cleanup(func() { require.NoError(t, <-done) }) // which runs once the fail point is off
	failDuring(t, "hangDuringBatchUpdate", "alwaysOn", bson.M{})
	go func() { done <- store.Complete(ctx, token, idem.Result{}) }()
	time.Sleep(3 * time.Second) // longer than the watermark's margin
	mark, err := mongostore.BackendOf(store).(driver.Portable).Watermark(ctx, false)
	require.NoError(t, err)
	require.Greater(t, mark.Now.Sub(mark.Durable), 3*time.Second)
}

func TestABookmarkMovesTheHorizon(t *testing.T) {
	ctx, db, now := t.Context(), newDatabase(t), time.Unix(2e9, 0)
	first := open(t, db, mongostore.Options{Now: func() time.Time { return now }})
	later := open(t, db, mongostore.Options{Tool: true, Now: func() time.Time { return now.Add(time.Hour) }})
	require.NoError(t, later.SetBookmark(ctx, "$a.b", "here\xff"))
	for source, want := range map[string]string{"$a.b": "here\xff", "other": ""} {
		text, err := first.Bookmark(ctx, source)
		require.NoError(t, err)
		require.Equal(t, want, text)
	}
	horizon, err := later.Horizon(ctx)
	require.NoError(t, err)
	require.Equal(t, now.Add(time.Hour), horizon.Since)
	require.NotEqual(t, mark(t, first, false).Store, mark(t, open(t, db, mongostore.Options{Collection: "other"}), false).Store)
}
