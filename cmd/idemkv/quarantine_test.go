package main

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/admin"
)

// noise returns bytes that do not compress, so that a test can find them in a table.
func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data) // never fails
	return data
}

// These are large enough that each has a block to itself, apart from its record's claim.
var lostResult, lostCheckpoint = noise(1, 60<<10), noise(2, 60<<10)

// sealedStore makes a stopped store whose first segment is sealed and in a table. That holds
// "http-paid", completed with lostResult, and "open", abandoned with lostCheckpoint. The next
// segment holds the completed "intact" and the indeterminate "lapsed".
func sealedStore(t *testing.T, dir string) {
	opts := idemkv.Options{
		MinFreeBytes: 1,                                                      // makes segments as small as they get, which is 4 MiB
		Now:          func() time.Time { return time.Now().Add(-time.Hour) }, // so that leases and quiet periods are over
	}
	engine := openEngine(t, dir, opts)
	write := func(key string, u idemkv.Update) {
		req := request(key)
		req.Lease = time.Minute
		claim, err := engine.Claim(t.Context(), req)
		require.NoError(t, err)
		// This keeps the claim out of the update's block.
		putResult(t, engine, "between-"+key, noise(3, 60<<10))
		_, err = engine.Update(t.Context(), claim.Token, u)
		require.NoError(t, err)
	}
	write("http-paid", idemkv.Update{Kind: idemkv.Complete, Result: idemkv.Result{Body: lostResult}})
	write("open", idemkv.Update{Kind: idemkv.Abandon, Checkpoint: lostCheckpoint})
	for i := range 5 {
		putResult(t, engine, fmt.Sprint("filler-", i), noise(4, 1<<20))
	}
	require.NoError(t, put(t.Context(), engine, "intact", idemkv.Complete))
	require.NoError(t, put(t.Context(), engine, "lapsed", idemkv.Abandon))
	require.NoError(t, engine.Close())
	require.NoError(t, openEngine(t, dir, opts).Close()) // moves the entries into tables
}

func putResult(t *testing.T, store idemkv.Store, key string, body []byte) {
	claim, err := store.Claim(t.Context(), request(key))
	require.NoError(t, err)
	_, err = store.Update(t.Context(), claim.Token, idemkv.Update{Kind: idemkv.Complete, Result: idemkv.Result{Body: body}})
	require.NoError(t, err)
}

// flipByte damages the table that holds data. at chooses the byte, given where data is and the table's size.
func flipByte(t *testing.T, dir string, data []byte, at func(found, size int) int) {
	for path, content := range filesIn(t, dir) {
		if found := bytes.Index(content, data[len(data)/2:][:16]); found >= 0 && filepath.Ext(path) == ".sst" {
			content[at(found, len(content))] ^= 1
			require.NoError(t, os.WriteFile(path, content, 0o600))
			return
		}
	}
	require.Fail(t, "no table holds the data")
}

func inItsBlock(found, _ int) int { return found }
func inTheFooter(_, size int) int { return size - 20 }

// onDamagedStores runs a test through an admin URL and on a directory, once Verify has found the damage.
func onDamagedStores(t *testing.T, damage func(t *testing.T, dir string), test func(*testing.T, deployment)) {
	damaged := func(t *testing.T) string {
		dir := t.TempDir()
		sealedStore(t, dir)
		damage(t, dir)
		return dir
	}
	t.Run("engine by URL", func(t *testing.T) {
		engine := openEngine(t, damaged(t), idemkv.Options{})
		require.ErrorIs(t, engine.Verify(t.Context(), nil), idemkv.ErrQuarantined)
		test(t, running(serve(t, adminHandler(t, engine)), engine))
	})
	t.Run("directory", func(t *testing.T) {
		dir := damaged(t)
		d := stopped(t, dir)
		d.exits(exitDamaged, "verify", dir, "--save")
		test(t, d)
	})
}

func damageTwoBlocks(t *testing.T, dir string) {
	flipByte(t, dir, lostResult, inItsBlock)
	flipByte(t, dir, lostCheckpoint, inItsBlock)
}

func damageAFooter(t *testing.T, dir string) { flipByte(t, dir, lostResult, inTheFooter) }

// retryGets requires the answer that the service gets for a key.
func (d deployment) retryGets(key string, want error) {
	d.Helper()
	_, err := d.retry(key)
	require.ErrorIs(d, err, want)
}

func (sh shell) records(args ...string) []admin.Record {
	sh.Helper()
	return decode[listing](sh, args...).Records
}

func keysOf(records []admin.Record) (keys []admin.Name) {
	for _, rec := range records {
		keys = append(keys, rec.Key)
	}
	return keys
}

func TestQuarantinedRecordsAreShown(t *testing.T) {
	onDamagedStores(t, damageTwoBlocks, func(t *testing.T, d deployment) {
		paid := d.ok("get", scope, "http-paid")
		for _, text := range []string{"quarantined: ", "order-http-paid", "POST /charges", "completed or failed before", "--allow-rerun"} {
			require.Contains(t, paid, text)
		}
		require.NotContains(t, d.ok("get", scope, "open"), "completed or failed before")
		require.ElementsMatch(t, []admin.Name{"http-paid", "open"}, keysOf(d.records("find", "--state", "quarantined")))
		require.Equal(t, []admin.Name{"http-paid"}, keysOf(d.records("find", "--reference", "order-http-paid")))
		require.EqualValues(t, 2, decode[idemkv.Stats](d.shell, "stats").Quarantined)
		require.Regexp(t, `quarantined +2\n`, d.ok("stats"))

		unresolved := d.exits(exitOK, "unresolved")
		require.Regexp(t, `^CREATED.*\n.* indeterminate .* lapsed .*\n(.* quarantined .*\n){2}$`, unresolved.stdout)
		require.Equal(t, []admin.Name{"lapsed"}, keysOf(d.records("unresolved", "--limit", "1")))
		for _, out := range []output{
			unresolved, d.exits(exitOK, "unresolved", "--scope", "another"), d.exits(exitOK, "find", "--reference", "order-intact"),
			d.exits(exitNotFound, "get", scope, "unused"), d.exits(exitNotFound, "find", "--reference", "order-unused"),
		} {
			require.Contains(t, out.stderr, "Quarantined in the whole store: 2.")
		}
		require.Contains(t, d.exits(exitDamaged, "erase", scope, "http-paid", "--reason", "asked").stderr, "only a completed or failed record")
	})
}

func TestQuarantinedRecordsAreResolved(t *testing.T) {
	onDamagedStores(t, damageTwoBlocks, func(t *testing.T, d deployment) {
		before := d.ok("get", scope, "http-paid")
		require.Contains(t, d.exits(exitUsage, d.resolving("http-paid", "void")...).stderr, "was completed or failed")
		d.exits(exitUsage, d.resolving("http-paid", "complete", "--no-result", "--allow-rerun")...)
		d.exits(exitUsage, d.resolving("http-paid", "complete", "--result-file", d.file("result", "{}"))...)
		require.Equal(t, before, d.ok("get", scope, "http-paid"))
		d.retryGets("http-paid", idemkv.ErrQuarantined)
		d.ok(d.resolving("http-paid", "complete", "--result-file", "result", "--http-status", "201")...)
		d.retryGets("http-paid", idemkv.ErrCompleted)

		require.Contains(t, d.exits(exitUsage, d.resolving("open", "void")...).stderr, "twice")
		require.Contains(t, d.ok(d.resolving("open", "void", "--allow-rerun")...), "runs again")
		d.retryGets("open", nil)
		require.NotContains(t, d.exits(exitNotFound, "find", "--state", "quarantined").stderr, "Quarantined in")
	})
}

func TestRecordsThatLostTheirNamesAreResolved(t *testing.T) {
	onDamagedStores(t, damageAFooter, func(t *testing.T, d deployment) {
		nameless := d.records("find", "--scope", idemkv.QuarantineScope)
		require.Contains(t, d.exits(exitOK, "unresolved").stderr, "lost its name")
		require.Contains(t, d.exits(exitNotFound, "find", "--reference", "order-http-paid").stderr, "A search misses")
		paid := decode[admin.Record](d.shell, "get", scope, "http-paid")
		require.Equal(t, idemkv.StateQuarantined, paid.State)
		require.Empty(t, paid.Operation)

		// Without the operation, a result that has no status may be a slip.
		withResult := []string{"--result-file", d.file("result", "{}")}
		require.Contains(t, d.exits(exitUsage, d.resolving("http-paid", "complete", withResult...)...).stderr, "shows no operation")
		d.ok(d.resolving("http-paid", "complete", append(withResult, "--http-status", "201")...)...)
		d.ok(d.resolving("filler-0", "complete", append(withResult, "--as-given")...)...)
		d.retryGets("http-paid", idemkv.ErrCompleted)
		d.retryGets("filler-0", idemkv.ErrCompleted)

		left := d.records("find", "--state", "quarantined")
		require.Len(t, left, len(nameless)-2)
		require.Contains(t, d.ok("get", idemkv.QuarantineScope, string(left[0].Key)), "made up")
		for _, rec := range left {
			resolve := []string{"resolve", idemkv.QuarantineScope, string(rec.Key), "--attempt", rec.Attempt, "--reason", "given up", "--outcome"}
			require.Contains(t, d.exits(exitUsage, append(resolve, "complete", "--no-result")...).stderr, "real scope and key")
			require.Contains(t, d.exits(exitUsage, append(resolve, "void")...).stderr, "twice")
			d.ok(append(resolve, "void", "--allow-rerun")...)
		}
		d.retryGets("filler-1", nil)
		d.retryGets("intact", idemkv.ErrCompleted)
	})
}

func TestVerifyListsQuarantinedRecords(t *testing.T) {
	dir := t.TempDir()
	sealedStore(t, dir)
	flipByte(t, dir, lostResult, inItsBlock)
	d, before := stopped(t, dir), filesIn(t, dir)
	out := d.exits(exitDamaged, "verify", dir)
	require.Regexp(t, `^CREATED.*\n.* quarantined .* http-paid .*\n$`, out.stdout)
	require.Contains(t, out.stderr, "idemkv resolve")
	require.Regexp(t, `(?s)idemkv repair.*idemkv resolve`, out.stderr)
	require.NotRegexp(t, `http-paid|--save|unavailable|lost its name`, out.stderr)
	require.Contains(t, d.exits(exitDamaged, "verify", dir, "--json").stdout, `"damaged":true,"quarantined":[{`)
	require.True(t, maps.EqualFunc(before, filesIn(t, dir), bytes.Equal))

	// The attempt that verify showed holds for the next process, which finds the damage anew.
	attempt := strings.Fields(strings.Split(out.stdout, "\n")[1])[4]
	d.ok("resolve", scope, "http-paid", "--attempt", attempt, "--outcome", "complete", "--no-result", "--reason", "ticket 1")
	require.Contains(t, d.ok("verify", dir), "No damage")
}

func TestABackupKeepsTheQuarantine(t *testing.T) {
	sh := newShell(t)
	sealedStore(t, sh.path("store"))
	damageTwoBlocks(t, sh.path("store"))
	require.Contains(t, sh.exits(exitOK, "backup", "backup", "-s", "store").stderr, "Quarantined records in the backup: 2.")
	require.Contains(t, sh.ok("restore", "backup", "restored"), "Quarantined in the whole store: 2.")
	require.Contains(t, sh.ok("get", scope, "http-paid", "-s", "restored"), "completed or failed before")
	out := sh.exits(exitDamaged, "verify", "restored")
	require.Contains(t, out.stdout, "http-paid")
	require.NotRegexp(t, `idemkv repair|--save|unavailable`, out.stderr)
}

func TestABackupCountsQuarantinedRecords(t *testing.T) {
	onDamagedStores(t, damageTwoBlocks, func(t *testing.T, d deployment) {
		require.Equal(t, new(int64(2)), decode[backedUp](d.shell, "backup", "backup").Quarantined)
		require.Contains(t, d.exits(exitOK, "backup", "-").stderr, "Quarantined records in the backup: 2.")
	})
}

func TestRepairCorrectsWhatVerifyFinds(t *testing.T) {
	sh := newShell(t)
	sealedStore(t, sh.path("store"))
	damageTwoBlocks(t, sh.path("store"))
	sh.exits(exitDamaged, "verify", "store")
	require.Contains(t, sh.ok("repair", "store", "--yes"), "No key will be forgotten")
	require.Contains(t, sh.ok("verify", "store"), "No damage")
}
