package idemkv

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv/internal/storedir"
)

// FuzzDecoders gives the same bytes to the decoders of entries, tokens and
// descriptors. None may panic, and what one accepts must survive a round trip.
func FuzzDecoders(f *testing.F) {
	req := request("key")
	rules := Rules{IndeterminateRetention: time.Hour}
	require.NoError(f, rules.Resolve())
	claimed, err := rules.Claim(nil, &req, Fence{1}, epoch)
	require.NoError(f, err)
	completed, _, err := rules.Update(&claimed, claimed.Token(), &Update{Kind: Complete, Result: resultOf("key"), Checkpoint: []byte("c")}, epoch)
	require.NoError(f, err)
	token, _ := claimed.Token().MarshalText()
	binaryToken, _ := claimed.Token().MarshalBinary()
	descriptor := (&storedir.Descriptor{Format: storedir.LatestFormat, ID: 1, Seed: 2, Shards: 3}).Encode()
	_, err = storedir.DecodeDescriptor(descriptor)
	require.NoError(f, err, "the seed must get past the checks")
	for _, sample := range [][]byte{wholeEntry(&claimed), wholeEntry(&completed), token, binaryToken, descriptor, bytes.Split(descriptor, []byte("\n"))[1]} {
		f.Add(sample)
	}
	f.Add([]byte(`{"shards":65}`))

	f.Fuzz(func(t *testing.T, data []byte) {
		var s, again Stored
		if decodeEntry(data, &s) == nil {
			require.True(t, hasIdentity(data, s.Scope, s.Key))
			require.Equal(t, s.State, stateOfEntry(data))
			require.NoError(t, decodeEntry(wholeEntry(&s), &again))
			require.Equal(t, s, again)
		}
		var tok, back Token
		if tok.UnmarshalBinary(data) == nil || tok.UnmarshalText(data) == nil {
			text, err := tok.MarshalText()
			require.NoError(t, err)
			require.NoError(t, back.UnmarshalText(text))
			require.True(t, tok == back)
		}
		// No fuzzer guesses a checksum, so data also serves as the JSON line under a correct one.
		text := fmt.Appendf(nil, "idemkv format 1\n%s\n", data)
		for _, text := range [][]byte{data, fmt.Appendf(text, "crc32 %08x\n", crc32.ChecksumIEEE(text))} {
			if desc, err := storedir.DecodeDescriptor(text); err == nil {
				require.True(t, desc.Shards >= 1 && desc.Shards <= storedir.MaxShards)
				same, err := storedir.DecodeDescriptor(desc.Encode())
				require.NoError(t, err)
				require.Equal(t, desc.Format, same.Format)
				require.Equal(t, desc.Encode(), same.Encode())
			}
		}
	})
}

func wholeEntry(s *Stored) []byte {
	entry := encodeEntry(s, new([]byte))
	return append(entry.Head, entry.Body...)
}

// FuzzOperations runs calls, ticks, compactions and restarts against the model.
func FuzzOperations(f *testing.F) {
	for stream := range 12 {
		script, random := make([]byte, 1+3*300), seeded(stream)
		for i := range script {
			script[i] = byte(random.Uint32())
		}
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		if len(script) == 0 {
			return
		}
		opts := modelOptions(Options{FS: vfs.NewMem(), Shards: 1 + int(script[0]&1)})
		if script[0]&2 != 0 {
			opts.tuning.hashMask = collide
		}
		if script[0]&4 != 0 {
			opts.EncryptionKey = testKey(1)
		}
		if script[0]&8 != 0 {
			opts = packEagerly(opts)
		}
		store := newFixture(t, opts)
		var model [5]modelKey
		var grants []grant
		check := func(c call, tok Token) {
			var want answer
			model[c.key], want = model[c.key].step(c)
			got, tok := perform(ctx, store.Engine, c, tok)
			require.Equal(t, want, got, "%+v", c)
			if c.verb == verbClaim && got.err == nil {
				grants = append(grants, grant{c.id, c.key, tok})
			}
		}
		for at := 1; at+3 <= len(script); at += 3 {
			switch choice := [3]byte(script[at:]); {
			case choice[0] >= 252:
				store.reopen()
			case choice[0] >= 248:
				require.NoError(t, store.Compact(ctx))
			case choice[0] >= 232:
				store.tick()
			case choice[0] >= 208:
				store.time.Advance(time.Second)
				for key := range model {
					model[key], _ = model[key].step(call{verb: verbTick})
				}
			default:
				check(pickCall(at, choice, len(model), grants))
			}
		}

		require.NoError(t, store.Verify(ctx, nil))
		require.NoError(t, store.Compact(ctx))
		live := 0
		for key := range model {
			check(call{verb: verbGet, key: key}, Token{})
			if model[key].state != StateFree {
				live++
			}
		}
		require.EqualValues(t, live, store.stats().Records)
		require.Len(t, store.keys(store.Find(ctx, Query{})), live)
	})
}

// FuzzRestore reaches every decoder of the log: it changes a backup and repairs
// its checksum. Restore may refuse it, but then leaves nothing that opens.
func FuzzRestore(f *testing.F) {
	backup := golden(f, storedir.LatestFormat, "plain.backup")
	f.Add(backup[:len(backup)-sha256.Size])
	f.Fuzz(func(t *testing.T, body []byte) {
		sum := sha256.Sum256(body)
		opts := small(Options{FS: vfs.NewMem(), Now: new(fakeClock).Now})
		_, restoreErr := Restore(ctx, bytes.NewReader(append(body[:len(body):len(body)], sum[:]...)), "store", opts)
		opts.MustExist = true
		e, err := Open("store", opts)
		require.Equal(t, restoreErr == nil, err == nil, "Restore: %v; Open: %v", restoreErr, err)
		if err != nil {
			return
		}
		defer e.Close()
		if e.Verify(ctx, nil) != nil {
			return
		}
		for _, err := range e.Find(ctx, Query{}) {
			require.NoError(t, err, "a store that verifies must be readable")
		}
	})
}

// FuzzIndexCatalog replaces the list of packs and the log's checkpoint. If the checksum is wrong,
// no key may be lost. Under a right one the file is believed, but must not crash the store.
func FuzzIndexCatalog(f *testing.F) {
	const header, catalog = "idemkv index 3\n", "shard-00/index/CATALOG"
	source := goldenPath(storedir.LatestFormat, "plain")
	whole, err := os.ReadFile(filepath.Join(source, catalog))
	require.NoError(f, err)
	text, err := os.ReadFile(filepath.Join(source, storedir.DescriptorName))
	require.NoError(f, err)
	desc, err := storedir.DecodeDescriptor(text)
	require.NoError(f, err)
	withChecksum := func(body []byte) []byte {
		return binary.LittleEndian.AppendUint64(append([]byte(header), body...), xxh3.HashSeed(body, desc.ID^desc.Seed))
	}
	body := whole[len(header) : len(whole)-8]
	require.Equal(f, whole, withChecksum(body), "the seed must get past the checksum")
	f.Add(body)
	f.Add(body[:len(body)-1])
	f.Add([]byte{0})

	f.Fuzz(func(t *testing.T, body []byte) {
		for _, file := range [][]byte{slices.Concat([]byte(header), body, whole[len(whole)-8:]), withChecksum(body)} {
			dir := t.TempDir()
			require.NoError(t, os.CopyFS(dir, os.DirFS(source)))
			require.NoError(t, os.WriteFile(filepath.Join(dir, catalog), file, 0o600))
			forged := !bytes.Equal(file, whole) && bytes.Equal(file, withChecksum(body))
			e, err := Open(dir, small(Options{Now: func() time.Time { return epoch.Add(2 * time.Second) }}))
			if forged && err != nil {
				continue
			}
			require.NoError(t, err)
			_, getErr := e.Get(ctx, request("").Scope, goldenIDs[0])
			verifyErr, compactErr, closeErr := e.Verify(ctx, nil), e.Compact(ctx), e.Close()
			if !forged {
				require.NoError(t, errors.Join(getErr, compactErr, closeErr))
				require.ErrorIs(t, verifyErr, ErrQuarantined, "the golden store has quarantined records")
			}
		}
	})
}
