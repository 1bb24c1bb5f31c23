package idemkv

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/storedir"
)

func TestDirectoryInUseUnderAnySpelling(t *testing.T) {
	f := newFixture(t, Options{})
	link := filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.Symlink(f.path, link))
	t.Chdir(filepath.Dir(f.path))
	for _, spelling := range []string{f.path, f.path + "/", f.path + "/shard-00/..", "store", "./store", link} {
		for _, opts := range []Options{{}, {ReadOnly: true}} {
			_, err := Open(spelling, opts)
			assert.ErrorIs(t, err, ErrInUse, spelling)
		}
	}
	f.put("still works", 0)
}

func TestOpenWaitsForADirectoryInUse(t *testing.T) {
	old := newFixture(t, Options{})
	tok := old.acquire(request("k"))
	_, err := Open(old.path, Options{LockWait: 30 * time.Millisecond})
	require.ErrorIs(t, err, ErrInUse)

	go func() {
		time.Sleep(20 * time.Millisecond)
		assert.NoError(t, errors.Join(old.Complete(ctx, tok, resultOf("k")), old.Shutdown(ctx)))
	}()
	next := &fixture{t: t, path: old.path, given: Options{LockWait: time.Hour, Now: old.time.Now}}
	next.start()
	defer next.Close()
	next.requireReplay("k")
}

func TestRestartsLeaveNothingBehind(t *testing.T) {
	skipUnderRace(t)
	for _, writing := range []bool{false, true} {
		f := newFixture(t, Options{FS: vfs.NewMem(), tuning: tuning{manualCompaction: true}})
		restarts := rounds(100, 960)
		for i := range restarts {
			if f.reopen(); writing {
				f.put(fmt.Sprint(i), 0)
			}
			names, err := f.given.FS.List("store/shard-00")
			require.NoError(t, err)
			require.Less(t, len(names), 40)
		}
		for i := 0; writing && i < restarts; i++ {
			f.requireReplay(fmt.Sprint(i))
		}
	}
}

func TestDescriptorOfOtherShardsIsRefused(t *testing.T) {
	for name, change := range map[string]func(*storedir.Descriptor){
		"seed":   func(d *storedir.Descriptor) { d.Seed++ },
		"shards": func(d *storedir.Descriptor) { d.Shards-- },
	} {
		// An encrypted store has a signature, unless it is old. The others tell by their records.
		for _, store := range []struct{ encrypted, signed bool }{{false, false}, {true, false}, {true, true}} {
			opts := small(Options{Shards: 2})
			if store.encrypted {
				opts.EncryptionKey = testKey(1)
			}
			f := newFixture(t, opts)
			if !store.signed {
				f.putMany("k", 50, 100)
			}
			require.NoError(t, f.Close())
			if change(&f.saved); !store.signed {
				f.saved.Signature = nil
			}
			require.NoError(t, os.WriteFile(filepath.Join(f.path, storedir.DescriptorName), f.saved.Encode(), 0o600))
			f.given.Shards = 0
			_, err := Open(f.path, f.given)
			assert.ErrorIs(t, err, ErrDamaged, name)
		}
	}
}

func TestRelativeDirectorySurvivesChdir(t *testing.T) {
	t.Chdir(t.TempDir())
	e, err := Open("a/b", Options{})
	require.NoError(t, err)
	t.Chdir(t.TempDir())
	assert.NoError(t, e.Compact(ctx))
	assert.NoError(t, e.Close())
}

func TestOpenRefusesWhatIsNotAStore(t *testing.T) {
	dir := t.TempDir()
	notes := filepath.Join(dir, "notes.txt")
	require.NoError(t, os.WriteFile(notes, []byte("mine"), 0o600))
	for path, opts := range map[string]Options{dir: {}, notes: {}, dir + "/typo": {MustExist: true}, dir + "/typo2": {ReadOnly: true}} {
		_, err := Open(path, opts)
		assert.ErrorIs(t, err, ErrNotStore, path)
	}
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, entries, 1, "a refusal creates nothing")
}

func TestOpenRefusesBadOptions(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "store")
	for field, opts := range map[string]Options{
		"Retention": {Retention: -1}, "Lease": {Lease: year + 1}, "Shards": {Shards: 65}, "MaxRecords": {MaxRecords: -1},
		"MaxResultBytes": {MaxResultBytes: 1 << 30}, "Now": {Now: func() time.Time { return time.Time{} }},
	} {
		_, err := Open(dir, opts)
		require.ErrorIs(t, err, ErrInvalid)
		assert.ErrorContains(t, err, field)
	}
	assert.NoDirExists(t, dir)
}

func TestOpenRefusesANewerFormat(t *testing.T) {
	f := newFixture(t, Options{})
	require.NoError(t, f.Close())
	require.NoError(t, os.WriteFile(filepath.Join(f.path, storedir.DescriptorName), []byte("idemkv format 4\nanything"), 0o600))
	_, err := Open(f.path, Options{})
	require.ErrorIs(t, err, ErrNewerFormat)
	assert.ErrorContains(t, err, "format 4")
}

func TestShards(t *testing.T) {
	// A fresh volume, with the second shard on another disk.
	dir, otherDisk := t.TempDir(), t.TempDir()
	shard := func(i int) string { return filepath.Join(dir, fmt.Sprintf("shard-%02d", i)) }
	require.NoError(t, os.Mkdir(filepath.Join(dir, "lost+found"), 0o700))
	require.NoError(t, os.Symlink(otherDisk, shard(1)))
	f := &fixture{t: t, path: dir, given: Options{Shards: 3}}
	f.start()
	for k := range 60 {
		f.put(fmt.Sprint(k), 0)
	}
	for i := range f.shards {
		assert.Positive(t, sum(f.shards[i].log.Segments()).Bytes)
	}
	f.given.Shards = 0
	f.reopen()
	for k := range 60 {
		f.requireReplay(fmt.Sprint(k))
	}
	require.NoError(t, f.Close())
	assert.FileExists(t, filepath.Join(otherDisk, "HEAD"))

	_, err := Open(dir, Options{Shards: 2})
	require.ErrorIs(t, err, ErrInvalid)
	assert.ErrorContains(t, err, "Shards is 2, but the store at "+dir+" was created with 3")

	require.NoError(t, os.Rename(shard(0), shard(9)))
	require.NoError(t, os.Mkdir(shard(0), 0o700))
	_, err = Open(dir, Options{})
	assert.ErrorIs(t, err, ErrDamaged, "a disk that is not mounted is not an empty shard")

	require.NoError(t, os.Remove(shard(0)))
	require.NoError(t, os.Rename(shard(2), shard(0)))
	require.NoError(t, os.Rename(shard(9), shard(2)))
	_, err = Open(dir, Options{})
	assert.ErrorContains(t, err, "belongs to another shard")
}

func TestFilesArePrivateAndNothingIsPrinted(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("no Unix file modes")
	}
	var printed bytes.Buffer
	log.SetOutput(&printed) // where Pebble and slog print by default
	defer log.SetOutput(os.Stderr)
	f := newFixture(t, small(Options{}))
	f.put("k", 0)
	require.NoError(t, f.Compact(ctx))
	f.reopen()
	require.NoError(t, f.Close())

	assert.Empty(t, printed.String())
	require.NoError(t, filepath.Walk(f.path, func(path string, info fs.FileInfo, err error) error {
		assert.Zero(t, info.Mode().Perm()&0o077, path)
		return err
	}))
}

func TestReadOnlyChangesNothing(t *testing.T) {
	f := newFixture(t, Options{})
	f.put("k", 0)
	require.NoError(t, f.Close())
	before := readTree(t, f.path)

	f.given.ReadOnly = true
	f.start()
	f.requireReplay("k")
	assert.NoError(t, f.Verify(ctx, nil))
	assert.EqualValues(t, 1, f.stats().Records)
	_, err := f.Claim(ctx, request("new"))
	assert.ErrorIs(t, err, ErrUnavailable)
	assert.ErrorIs(t, f.Compact(ctx), ErrUnavailable)
	require.NoError(t, f.Close())
	assert.Equal(t, before, readTree(t, f.path))
}
