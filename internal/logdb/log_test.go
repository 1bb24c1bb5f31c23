package logdb

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
)

func testConfig(t *testing.T, firstSegment uint64) Config {
	cfg := Config{
		Dir: "log", Disk: disk.NewGuard(vfs.NewMem()), SegmentBytes: 32 << 20, Caches: NewCaches(1<<20, 1),
		Logger: slog.New(slog.DiscardHandler), Committed: func(int, int, time.Duration) {},
		Describe: func(entry []byte, meta *Meta) error {
			*meta = Meta{Hash: uint64(entry[0]), Labels: []uint32{uint32(entry[0])}}
			return nil
		},
	}
	t.Cleanup(cfg.Caches.Close)
	require.NoError(t, createAt(cfg, firstSegment, 1))
	return cfg
}

func open(t *testing.T, cfg Config) (l *Log, loaded []Position) {
	l, err := Open(cfg, func(item Item) { loaded = append(loaded, item.Position) })
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, l.Close()) })
	return l, loaded
}

func write(t *testing.T, l *Log, text string, replaces Position) Position {
	ticket, err := l.Append(Entry{Head: []byte(text)}, nil, Ref{Position: replaces}, 1)
	require.NoError(t, err)
	require.NoError(t, ticket.Wait())
	return ticket.Position
}

func TestPositionsWrapAround(t *testing.T) {
	const first = 1<<segmentBits - 1
	cfg := testConfig(t, first)
	l, _ := open(t, cfg)
	kept, old := write(t, l, "kept", 0), write(t, l, "old", 0)
	require.NoError(t, l.Seal(1))
	current := write(t, l, "new", old)
	require.Less(t, current, old)
	require.NoError(t, l.Close())

	l, loaded := open(t, cfg)
	assert.ElementsMatch(t, []Position{kept, current}, loaded)
	require.NoError(t, l.Drop(first, 1))
	_, err := l.Read(kept)
	assert.ErrorIs(t, err, ErrDropped)
	entry, err := l.Read(current)
	require.NoError(t, err)
	assert.Equal(t, "new", string(entry))
}

func TestSegmentEndsWhenItRunsOutOfFrames(t *testing.T) {
	cfg := testConfig(t, firstSegment)
	l, _ := open(t, cfg)
	var want []Position
	for i := range lastDataFrame + 10 {
		want = append(want, write(t, l, fmt.Sprint(i), 0))
	}
	require.NoError(t, l.Close())
	l, loaded := open(t, cfg)
	assert.Len(t, l.Segments(), 2)
	assert.Len(t, loaded, len(want))
	assert.NoError(t, l.Verify(firstSegment))
}

func TestLogThatEndsRightAfterADamagedSummary(t *testing.T) {
	cfg := testConfig(t, firstSegment)
	cfg.SegmentBytes = 1
	l, _ := open(t, cfg)
	pos := write(t, l, "entry", 0)
	require.NoError(t, l.Close())
	l, _ = open(t, cfg)
	levels, err := l.db.SSTables()
	require.NoError(t, err)
	require.NoError(t, l.Close())
	tables := slices.Concat(levels...)
	i := slices.IndexFunc(tables, func(table pebble.SSTableInfo) bool { return frameOfKey(table.Smallest.UserKey).index() == labelsFrame })
	f, err := cfg.Disk.OpenReadWrite(fmt.Sprintf("log/%s.sst", tables[i].FileNum), vfs.WriteCategoryUnspecified)
	require.NoError(t, err)
	_, _ = f.WriteAt([]byte("damage"), 20)
	require.NoError(t, f.Close())

	l, loaded := open(t, cfg)
	assert.Equal(t, []Position{pos}, loaded)
	assert.ErrorIs(t, l.Verify(firstSegment), ErrDamaged)
}

func TestOpenFinishesTheSealOfAFullSegment(t *testing.T) {
	cfg := testConfig(t, firstSegment)
	cfg.Dir = "crashed"
	im, err := NewImporter(cfg, nil)
	require.NoError(t, err)
	for i := range lastDataFrame + 1 {
		im.writer.put(frameOf(firstSegment, i), frame{kind: kindEntries, oldest: firstSegment})
	}
	require.NoError(t, im.Close())

	l, _ := open(t, cfg)
	assert.Equal(t, frameOf(firstSegment+1, 1), locate(write(t, l, "next", 0), firstSegment))
	assert.NoError(t, l.Verify(firstSegment))
}

func TestNoTableIsRewrittenOrLeftInLevelZero(t *testing.T) {
	cfg := testConfig(t, firstSegment)
	cfg.SegmentBytes = 300 << 10
	l, _ := open(t, cfg)
	for range 100 {
		write(t, l, string(make([]byte, 100<<10)), 0)
	}
	for _, segment := range []uint64{1, 2, 5, 7, 6} {
		require.NoError(t, l.Drop(segment, 1))
	}
	require.Eventually(t, func() bool { return l.db.Metrics().Levels[0].TablesCount == 0 }, time.Minute, time.Millisecond)
	metrics := l.db.Metrics()
	assert.Positive(t, metrics.Levels[6].TablesCount)
	assert.Zero(t, metrics.Levels[6].VirtualTablesCount, "a drop must remove whole files")
	footprint, err := l.Footprint()
	require.NoError(t, err)
	assert.Zero(t, footprint.RewrittenBytes)
}

// Tables that stay in level 0 make each later move slower, so a large restore would be quadratic.
func TestImportLeavesLevelZeroEmpty(t *testing.T) {
	cfg := testConfig(t, firstSegment)
	l, _ := open(t, cfg)
	for range 20 {
		write(t, l, "entry", 0)
		require.NoError(t, l.Seal(1))
	}
	snapshot, err := l.Snapshot()
	require.NoError(t, err)
	defer snapshot.Close()
	cfg.Dir, cfg.ReadOnly = "copy", true
	im, err := NewImporter(cfg, nil)
	require.NoError(t, err)
	for number, value, err := snapshot.Next(nil); number != 0 || err != nil; number, value, err = snapshot.Next(nil) {
		require.NoError(t, errors.Join(err, im.Add(number, value)))
	}
	require.NoError(t, im.Close())

	imported, loaded := open(t, cfg)
	assert.Len(t, loaded, 20)
	levels, err := imported.db.SSTables()
	require.NoError(t, err)
	assert.Empty(t, levels[0])
}
