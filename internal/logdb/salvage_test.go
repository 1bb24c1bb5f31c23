package logdb

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
)

// spoil overwrites a text in the log's WALs.
func spoil(t *testing.T, cfg Config, text []byte) {
	names, err := cfg.Disk.List(cfg.Dir)
	require.NoError(t, err)
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return !disk.IsWAL(name) }) {
		path := cfg.Disk.PathJoin(cfg.Dir, name)
		data, err := disk.ReadFile(cfg.Disk, path, 1<<30)
		require.NoError(t, err)
		require.NoError(t, disk.WriteFile(cfg.Disk, path, bytes.ReplaceAll(data, text, bytes.Repeat([]byte{'?'}, len(text)))))
	}
}

// salvaged returns the current entries of the log that a salvage makes.
func salvaged(t *testing.T, cfg Config) (s *Salvage, entries []string) {
	s, err := NewSalvage(t.Context(), cfg)
	require.NoError(t, err)
	cfg.Dir = "salvaged"
	require.NoError(t, s.Import(t.Context(), cfg.Dir))
	require.NoError(t, Deduplicate(t.Context(), cfg, func(a, b []byte) bool { return a[1] == b[1] }))
	l, loaded := open(t, cfg)
	for _, pos := range loaded {
		entry, err := l.Read(pos)
		require.NoError(t, err)
		entries = append(entries, string(entry))
	}
	slices.Sort(entries)
	return s, entries
}

func TestSalvageIgnoresFramesThatWereRolledBack(t *testing.T) {
	for _, spoiled := range [][]string{nil, {"x new"}, {"x new", "y new"}} {
		cfg := testConfig(t, firstSegment)
		l, _ := open(t, cfg)
		from := locate(write(t, l, "a kept", 0), firstSegment) + 1
		for key := range strings.FieldsSeq("b c d e") {
			write(t, l, key+" rolled back", 0)
		}
		require.NoError(t, l.Close())
		db, err := cfg.openPebble(accessWrite, nil)
		require.NoError(t, err)
		require.NoError(t, db.Excise(t.Context(), pebble.KeyRange{Start: from.key(), End: frameOf(9, 0).key()}))
		require.NoError(t, db.Close())
		require.NoError(t, disk.WriteFile(cfg.Disk, cfg.headPath(), encodeHead(cfg.ID, from-1)))
		l, _ = open(t, cfg)
		write(t, l, "x new", 0)
		write(t, l, "y new", 0)
		require.NoError(t, l.Close())

		for _, text := range spoiled {
			spoil(t, cfg, []byte(text))
		}
		s, entries := salvaged(t, cfg)
		assert.Equal(t, spoiled != nil, len(s.Lost) > 0, "frames that were rolled back must not hide a loss")
		if len(spoiled) < 2 {
			assert.Equal(t, slices.Concat([]string{"a kept"}, []string{"x new", "y new"}[len(spoiled):]), entries)
		}
	}
}

func TestSalvageLosesNothingWithASeal(t *testing.T) {
	cfg := testConfig(t, firstSegment)
	l, _ := open(t, cfg)
	write(t, l, "a", 0)
	require.NoError(t, l.Seal(1))
	write(t, l, "b", 0)
	require.NoError(t, l.Close())
	spoil(t, cfg, frameOf(firstSegment, summaryFrame).key())
	s, entries := salvaged(t, cfg)
	assert.Equal(t, []string{"a", "b"}, entries)
	assert.Empty(t, s.Lost)
}

func TestSalvageKeepsTheLatestEntryOfEachKey(t *testing.T) {
	cfg := testConfig(t, 1<<segmentBits-1) // the later entries have the lower positions
	l, _ := open(t, cfg)
	first := write(t, l, "a1 first", 0)
	write(t, l, "a2 has the same hash", 0)
	require.NoError(t, l.Seal(1))
	write(t, l, "a1 third", write(t, l, "a1 second", first))
	require.NoError(t, l.Close())
	spoil(t, cfg, []byte("second"))
	s, entries := salvaged(t, cfg)
	assert.Equal(t, []string{"a1 third", "a2 has the same hash"}, entries)
	assert.Len(t, s.Lost, 1)
}

func TestSalvageAdmitsTheLossOfRelocatedEntries(t *testing.T) {
	for _, excised := range []bool{false, true} {
		cfg := testConfig(t, firstSegment)
		l, _ := open(t, cfg)
		old := write(t, l, "a old", 0)
		require.NoError(t, l.Seal(1))
		write(t, l, "b", 0)
		require.NoError(t, l.Close())
		l, _ = open(t, cfg) // what follows stays in a WAL
		require.NoError(t, l.Mark(100))
		write(t, l, "a copied", old)
		if excised {
			require.NoError(t, l.Drop(firstSegment, 200))
		} else {
			require.NoError(t, l.mark(200, firstSegment+1, false))
		}
		require.NoError(t, l.Close())
		spoil(t, cfg, []byte("copied"))
		s, entries := salvaged(t, cfg)
		assert.Equal(t, []string{"b"}, entries)
		assert.Contains(t, s.Lost, Period{100, Unbounded})
		assert.Contains(t, s.Lost, Period{0, 1})
	}
}
