package idemkv

import (
	"bytes"
	"encoding/hex"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/storedir"
)

// The files under testdata are what users have on disk. They must open
// in every later release, so they are never written again. A new format gets a
// directory of its own, from go test -run WriteGolden -write-golden DIR.
var writeGolden = flag.String("write-golden", "", "write golden files of the present format into this new directory")

func goldenPath(format int, name string) string {
	return filepath.Join("testdata", fmt.Sprint("format", format), name)
}

func golden(tb testing.TB, format int, name string) []byte {
	tb.Helper()
	data, err := os.ReadFile(goldenPath(format, name))
	require.NoError(tb, err)
	return data
}

func testKey(n byte) []byte { return bytes.Repeat([]byte{n}, 32) }

var goldenKeys = map[string][]byte{"plain": nil, "encrypted": testKey(1)}

func TestWriteGolden(t *testing.T) {
	if *writeGolden == "" {
		t.Skip("needs -write-golden")
	}
	for name, key := range goldenKeys {
		f := newFixture(t, small(Options{Shards: 2, EncryptionKey: key}))
		f.spoil("quarantined", inResult)
		f.spoil("nameless", inFooter)
		f.spoil("resolved", inFooter)
		f.resolve("resolved", Update{Kind: Complete, Result: resultOf("resolved")})
		f.put("copied", 0)
		f.put("expired", time.Second)
		f.put("erased", 0)
		f.time.Advance(time.Second)
		require.NoError(t, f.Compact(ctx))
		for k := range 20 {
			f.put(fmt.Sprint(k), 0)
		}
		_, err := f.Erase(ctx, "merchant", "erased", "")
		require.NoError(t, err)
		require.NoError(t, f.Fail(ctx, f.acquire(Request{Scope: "\x00\xff", Key: "failed", Fingerprint: KeyOnly}), resultOf("failed")))
		for _, id := range goldenIDs {
			req := request(id)
			req.RequestID = id
			require.NoError(t, f.Complete(ctx, f.acquire(req), resultOf(id)))
		}
		released := f.acquire(request("released"))
		f.putMany("ballast", 8, 300)
		for range 2 { // the second drop restates what the first one did
			f.seal()
			_ = f.Release(ctx, released) // stale the second time
			f.seal()
			f.tick()
		}
		require.True(t, hasHole(f.Engine))
		req := request("open")
		_, err = f.Update(ctx, f.acquire(req), Update{Kind: Abandon, Checkpoint: []byte("step 1"), Reference: "order-1"})
		require.NoError(t, err)
		req.TakeOver, req.RequestID = true, "second"
		token, _ := f.acquire(req).MarshalText()
		var backup bytes.Buffer
		_, err = f.Backup(ctx, &backup)
		require.NoError(t, err)
		f.given = packEagerly(f.given)
		f.reopen() // tables, packs,
		f.put("last", 0)
		require.NoError(t, f.Close()) // and a WAL

		require.NoError(t, os.CopyFS(filepath.Join(*writeGolden, name), os.DirFS(f.path)))
		require.NoError(t, os.WriteFile(filepath.Join(*writeGolden, name+".token"), token, 0o644))
		require.NoError(t, os.WriteFile(filepath.Join(*writeGolden, name+".backup"), backup.Bytes(), 0o644))
	}
}

// goldenIDs have the forms in which format 3 packs keys and request IDs.
var goldenIDs = []string{"9f86d081884c7d65", "123e4567-e89b-12d3-a456-426614174000", "123E4567-E89B-12D3-A456-426614174000"}

func TestGoldenStoresOpen(t *testing.T) {
	for format := storedir.FirstFormat; format <= storedir.LatestFormat; format++ {
		for name, key := range goldenKeys {
			for _, form := range []string{"directory", "backup", "directory with a new hole", "backup with a new hole"} {
				t.Run(fmt.Sprintf("format%d/%s/%s", format, name, form), func(t *testing.T) {
					f := &fixture{t: t, path: t.TempDir(), given: small(Options{EncryptionKey: key, Now: func() time.Time { return epoch.Add(2 * time.Second) }})}
					form, newHole := strings.CutSuffix(form, " with a new hole")
					if form == "backup" {
						_, err := Restore(ctx, bytes.NewReader(golden(t, format, name+".backup")), f.path, f.given)
						require.NoError(t, err)
					} else {
						require.NoError(t, os.CopyFS(f.path, os.DirFS(goldenPath(format, name))))
					}
					f.start()
					defer func() { _ = f.Close() }()
					assert.Equal(t, storedir.LatestFormat, f.desc.Format)
					if format >= 3 && form == "directory" {
						assert.NotEmpty(t, f.shards[0].packed.Packs())
					}
					assert.Equal(t, format >= 2, hasHole(f.Engine))

					if newHole {
						f.seal()
						f.seal()
						f.tick()
						f.reopen()
						require.True(t, hasHole(f.Engine))
					}
					if form == "directory" {
						f.requireReplay("last")
					}
					// Segments from before format 3 have no labels for their keys.
					assert.Equal(t, []string{"failed"}, f.keys(f.Find(ctx, Query{Key: "failed"})))
					if format >= 3 {
						assert.Equal(t, "charge", f.requireQuarantined("quarantined").Operation)
						assert.Empty(t, f.requireQuarantined("nameless").Operation)
						f.requireReplay("resolved")
						for _, id := range goldenIDs {
							f.requireReplay(id)
							assert.Equal(t, []string{id}, f.keys(f.Find(ctx, Query{RequestID: id})))
						}
						f.resolve("quarantined", Update{Kind: Fail})
						f.resolve("nameless", Update{Kind: Fail})
					}
					checkGoldenRecords(t, f, golden(t, format, name+".token"), form == "backup")
				})
			}
		}
	}
}

func checkGoldenRecords(t *testing.T, f *fixture, token []byte, restored bool) {
	require.NoError(t, f.Verify(ctx, nil))
	for k := range 20 {
		f.requireReplay(fmt.Sprint(k))
		assert.Equal(t, []string{fmt.Sprint(k)}, f.keys(f.Find(ctx, Query{RequestID: fmt.Sprint("req-", k)})))
	}
	f.requireReplay("copied")
	assert.Equal(t, StateFree, f.state("expired"))
	assert.Equal(t, StateFree, f.state("released"))
	_, err := f.Claim(ctx, request("erased"))
	assert.ErrorIs(t, err, ErrNoResult)
	claim, err := f.Claim(ctx, Request{Scope: "\x00\xff", Key: "failed", Fingerprint: KeyOnly})
	assert.ErrorIs(t, err, ErrFailed)
	assert.Equal(t, resultOf("failed"), claim.Record.Result)

	var tok Token
	require.NoError(t, tok.UnmarshalText(token))
	rec, err := f.Update(ctx, tok, Update{Kind: Complete})
	if restored {
		assert.ErrorIs(t, err, ErrStale)
		assert.Equal(t, StateIndeterminate, f.state("open"))
		return
	}
	require.NoError(t, err)
	at := func(d time.Duration) time.Time { return timeOf(epoch.Add(d).UnixNano()) }
	assert.Equal(t, Record{
		Scope: "merchant", Key: "open", Operation: "charge", Fingerprint: FingerprintOf([]byte("open")), State: StateCompleted,
		RequestIDs: []string{"req-open", "second"}, Reference: "order-1", Attempt: 2, Checkpoint: []byte("step 1"),
		CreatedAt: at(time.Second), UpdatedAt: at(2 * time.Second), ExpiresAt: at(2*time.Second + DefaultRetention),
	}, rec)
}

func TestGoldenFingerprints(t *testing.T) {
	abc := FingerprintOf([]byte("abc"))
	assert.Equal(t, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", hex.EncodeToString(abc[:]))
	assert.Equal(t, bytes.Repeat([]byte{0xff}, 32), KeyOnly[:])
}

// An earlier release must refuse a store before that holds anything which it would misread.
func TestOnlyTheServiceRaisesTheFormat(t *testing.T) {
	f := &fixture{t: t, path: t.TempDir(), given: small(Options{ReadOnly: true})}
	require.NoError(t, os.CopyFS(f.path, os.DirFS(goldenPath(storedir.FirstFormat, "plain"))))
	_, err := Open(f.path, Options{Tool: true})
	require.ErrorContains(t, err, "start the upgraded service", "a tool must not lock an older service out")
	for _, want := range []string{"idemkv format 1\n", "idemkv format 3\n"} {
		f.start()
		assert.True(t, bytes.HasPrefix(readTree(t, f.path)[storedir.DescriptorName], []byte(want)), want)
		require.NoError(t, f.Close())
		f.given.ReadOnly = false
	}
}
