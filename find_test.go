package idemkv

import (
	"sync/atomic"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/faultfs"
)

func TestFindByKeyAloneReadsOnlyItsRecords(t *testing.T) {
	var reads atomic.Int64
	f := newFixture(t, sealByHand(Options{FS: &faultfs.FS{FS: vfs.NewMem(), Hook: faultfs.Before(func(op faultfs.Op, name string) error {
		if op == faultfs.Read && disk.IsTable(name) {
			reads.Add(1)
		}
		return nil
	})}}))
	inScope := func(scope string) Token {
		req := request("wanted")
		req.Scope = scope
		return f.acquire(req)
	}
	require.NoError(t, f.Complete(ctx, inScope("sealed"), Result{}))
	f.putMany("other", 1000, 4000)
	f.seal()
	require.NoError(t, f.Fail(ctx, inScope("active"), Result{}))
	inScope("open")
	f.reopen()

	reads.Store(0)
	var scopes []string
	for rec, err := range f.Find(ctx, Query{Key: "wanted"}) {
		require.NoError(t, err)
		scopes = append(scopes, rec.Scope)
	}
	assert.ElementsMatch(t, []string{"sealed", "active", "open"}, scopes)
	byKey := reads.Swap(0)
	assert.Empty(t, f.keys(f.Find(ctx, Query{Scope: "nobody"})))
	assert.Less(t, 10*byKey, reads.Load(), "against a listing")
}
