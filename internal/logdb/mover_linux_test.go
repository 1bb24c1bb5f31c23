package logdb

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/faultfs"
)

func TestOnlyOldTablesOfEntriesAreEvicted(t *testing.T) {
	cfg := testConfig(t, firstSegment)
	l, _ := open(t, cfg)
	for range 2 {
		write(t, l, "entry", 0)
		require.NoError(t, l.Seal(1))
	}
	require.NoError(t, l.db.Flush())
	assert.EqualValues(t, 1, l.mover.gate.memTables.Load(), "a miscount would switch the gate off")
	tables, err := l.tables()
	require.NoError(t, err)

	evicted := 0
	cfg.Disk = disk.NewGuard(&faultfs.FS{FS: cfg.Disk.Unwrap(), Hook: func(op faultfs.Op, _ string, do func() error) error {
		if op == faultfs.Open {
			evicted++
		}
		err := do()
		assert.NoError(t, err)
		return err
	}})
	m, derived := newMover(&cfg), 0
	for _, table := range tables {
		if frameOfKey(table.Smallest.UserKey).index() == labelsFrame {
			derived++
		}
		table.Size = cachedTableBytes / 2
		m.evictBehind(table.TableInfo)
	}
	require.Equal(t, 2, derived)
	require.Positive(t, evicted)
	assert.Equal(t, len(tables)-derived-2, evicted)
}
