package idemkv

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEncryptedStoreShowsNothing(t *testing.T) {
	for _, key := range [][]byte{nil, testKey(1)} {
		f := newFixture(t, small(Options{EncryptionKey: key}))
		for k := range 30 {
			tok := f.acquire(Request{
				Scope: "the-scope", Key: fmt.Sprint("the-key", k), Operation: "the-operation", Fingerprint: KeyOnly,
				RequestID: "the-request", Reference: "the-reference",
			})
			_, err := f.Update(ctx, tok, Update{Kind: Complete, Checkpoint: []byte("the-checkpoint"), Result: Result{Body: []byte("the-result")}})
			require.NoError(t, err)
			if k == 20 {
				f.reopen()
			}
		}
		assert.Len(t, f.keys(f.Find(ctx, Query{Reference: "the-reference"})), 30)
		backup := f.backup()
		require.NoError(t, f.Close())
		files := slices.Concat(slices.Collect(maps.Values(readTree(t, f.path)))...)
		for _, text := range []string{"scope", "key", "operation", "request", "reference", "checkpoint", "result"} {
			assert.Equal(t, key == nil, bytes.Contains(files, []byte("the-"+text)), text)
			assert.Equal(t, key == nil, bytes.Contains(backup, []byte("the-"+text)), text)
		}
	}
}

func TestKeysAndTheirRotation(t *testing.T) {
	f := newFixture(t, small(Options{FS: vfs.NewMem(), EncryptionKey: testKey(1)}))
	refused := func(key []byte, message string) {
		t.Helper()
		_, err := Open(f.path, Options{FS: f.given.FS, EncryptionKey: key})
		require.ErrorIs(t, err, ErrEncryptionKey)
		assert.ErrorContains(t, err, message)
	}
	f.put("old", 0)
	backup := f.backup()
	require.NoError(t, f.Close())
	refused(nil, "no key was given")
	refused(testKey(2), "another key")
	refused([]byte{}, "has 0 bytes")
	refused(bytes.Repeat([]byte("01"), 32), "decode hex")

	f.given.EncryptionKey, f.given.OldEncryptionKeys = testKey(2), [][]byte{testKey(9), testKey(1)}
	f.start()
	f.put("new", 0)
	f.given.OldEncryptionKeys = nil
	f.reopen()
	f.requireReplay("old")
	f.requireReplay("new")
	require.NoError(t, f.Close())
	refused(testKey(1), "another key")

	_, err := Restore(ctx, bytes.NewReader(backup), "elsewhere", f.given)
	require.ErrorIs(t, err, ErrEncryptionKey)
	r, _ := f.restored(backup, Options{EncryptionKey: testKey(2), OldEncryptionKeys: [][]byte{testKey(1)}})
	r.requireReplay("old")
}

func TestPlainStoreIsEncryptedByARestore(t *testing.T) {
	f := newFixture(t, Options{FS: vfs.NewMem()})
	f.put("k", 0)
	r, _ := f.restored(f.backup(), Options{EncryptionKey: testKey(1)})
	r.requireReplay("k")
	assert.NotContains(t, string(r.backup()), "result of")

	require.NoError(t, f.Close())
	_, err := Open(f.path, Options{FS: f.given.FS, EncryptionKey: testKey(1)})
	assert.ErrorIs(t, err, ErrEncryptionKey, "a key must not be ignored")
}
