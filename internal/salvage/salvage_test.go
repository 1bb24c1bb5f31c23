package salvage

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/sstable/block"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/disk"
)

type quietLogger struct{ pebble.Logger }

func (quietLogger) Infof(string, ...any) {}

// A sample is a file that Pebble wrote, and the values in it.
type sample struct {
	name   string
	data   []byte
	values [][]byte
}

// samples returns a WAL and a table with values of these sizes, of which every other one can be compressed.
func samples(t *testing.T, sizes ...int) (wal, table sample) {
	fs := vfs.NewMem()
	opts := &pebble.Options{FS: fs, FormatMajorVersion: pebble.FormatValueSeparation, Logger: quietLogger{}}
	opts.Levels[0].BlockSize, opts.Levels[0].IndexBlockSize = 200, 1<<20
	opts.ApplyCompressionSettings(func() pebble.DBCompressionSettings {
		return pebble.UniformDBCompressionSettings(block.MinLZCompression)
	})
	db, err := pebble.Open("", opts)
	require.NoError(t, err)
	defer db.Close()
	require.NoError(t, db.Flush()) // the first WAL has an older format
	var values [][]byte
	random := rand.NewChaCha8([32]byte{})
	for i, size := range sizes {
		value := bytes.Repeat([]byte{byte(i + 1)}, size)
		if i%2 == 0 {
			_, _ = random.Read(value)
		}
		values = append(values, value)
		require.NoError(t, db.Set(binary.BigEndian.AppendUint64(nil, uint64(i)), value, pebble.Sync))
	}
	only := func(suffix string) sample {
		names, err := fs.List("")
		require.NoError(t, err)
		name := slices.Max(slices.DeleteFunc(names, func(name string) bool { return !strings.HasSuffix(name, suffix) }))
		data, err := disk.ReadFile(fs, name, 1<<30)
		require.NoError(t, err)
		return sample{name, data, values}
	}
	wal = only(".log")
	require.NoError(t, db.Flush())
	return wal, only(".sst")
}

// read returns which of the sample's values are found in data, and requires that they are right.
func (s sample) read(t *testing.T, data []byte) (found []int, f *File) {
	fs := vfs.NewMem()
	written := disk.WriteFile(fs, s.name, slices.Clone(data))
	f, err := Read(fs, s.name)
	require.NoError(t, errors.Join(written, err))
	for _, r := range f.Records {
		i := int(binary.BigEndian.Uint64(r.Key))
		require.True(t, bytes.Equal(s.values[i], r.Value))
		require.Equal(t, f.Records[0].Sequence+uint64(i)-binary.BigEndian.Uint64(f.Records[0].Key), r.Sequence)
		found = append(found, i)
	}
	return found, f
}

func TestEveryFlippedBitIsSurvived(t *testing.T) {
	wal, table := samples(t, 250, 250, 10)
	for _, s := range []sample{wal, table} {
		for bit := range 8 * len(s.data) {
			s.data[bit/8] ^= 1 << (bit % 8)
			found, _ := s.read(t, s.data)
			require.Len(t, found, 3, "%s, bit %d", s.name, bit)
			s.data[bit/8] ^= 1 << (bit % 8)
		}
	}
}

func TestLargeValues(t *testing.T) {
	wal, table := samples(t, 300, 300, 100_000, 300, 300)
	for _, s := range []sample{wal, table} {
		s.data[50_000] ^= 1
	}
	found, f := wal.read(t, wal.data)
	assert.Len(t, found, 5)
	assert.Equal(t, 1, f.Corrected)
	found, f = table.read(t, table.data)
	assert.Equal(t, []int{0, 1, 3, 4}, found, "a block above MaxCorrectable is lost")
	assert.Zero(t, f.Corrected)
}

func TestReadingGoesOnAfterDamage(t *testing.T) {
	wal, table := samples(t, 300, 300, 300, 300, 300)
	for _, s := range []sample{wal, table} {
		clear(s.data[bytes.Index(s.data, s.values[2][100:120]):][:8])
		found, _ := s.read(t, s.data)
		assert.Equal(t, []int{0, 1, 3, 4}, found, s.name)
	}
}

func TestAFileThatIsCutShortGivesItsStart(t *testing.T) {
	wal, table := samples(t, 300, 300, 300, 300, 300)
	for _, s := range []sample{wal, table} {
		found, _ := s.read(t, s.data[:bytes.Index(s.data, s.values[4][100:120])])
		assert.Equal(t, []int{0, 1, 2, 3}, found, s.name)
	}
}

func TestAReusedWALHidesItsFormerLife(t *testing.T) {
	wal, _ := samples(t, 300, 300)
	for _, wal.name = range []string{"000003.log", "000099.log"} {
		found, _ := wal.read(t, wal.data)
		assert.Empty(t, found)
	}
}
