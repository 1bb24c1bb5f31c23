package disk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/host"
)

// IsTable reports whether name is that of one of Pebble's tables.
func IsTable(name string) bool { return strings.HasSuffix(name, ".sst") }

// TableShare returns how many tables a store's cache keeps open. The rest of the process's
// descriptors are for its sockets.
func TableShare() int { return int(min(max(host.OpenFiles()/8, 16), 1000)) }

// closeGrace bounds how long opening a table waits for others to be closed.
const closeGrace = 20 * time.Millisecond

// openTable opens a table for reading. Pebble's cache closes tables in the background, and on
// a busy machine falls behind by hundreds. So past the store's share, this lets it catch up.
func (g *Guard) openTable(name string, opts []vfs.OpenOption) (vfs.File, error) {
	for start := time.Now(); g.openTables.Load() > g.tableShare*3/2 && time.Since(start) < closeGrace; {
		time.Sleep(closeGrace / 200)
	}
	f, err := g.FS.Open(name, opts...)
	if err != nil {
		return nil, err
	}
	g.openTables.Add(1)
	return &checkedTable{f, name, g}, nil
}

// A checkedTable verifies a block's checksum before Pebble sees the block. On a mismatch
// Pebble would look for the flipped bit, by checksumming the block again for each of
// its first 327,680 bits. For a block of 4 MiB that takes minutes.
type checkedTable struct {
	vfs.File
	name  string
	guard *Guard
}

func (t *checkedTable) Close() error {
	defer t.guard.openTables.Add(-1)
	return t.File.Close()
}

// minCheckedRead tells a block from the footer. Pebble reads either with one call, and
// nothing else. Its search of a smaller block takes no time.
const minCheckedRead = 512

func (t *checkedTable) ReadAt(p []byte, offset int64) (int, error) {
	n, err := t.File.ReadAt(p, offset)
	switch {
	case errors.Is(err, io.EOF) && n < len(p):
		return n, fmt.Errorf("%w: %s ends before byte %d", idem.ErrDamaged, t.name, offset+int64(len(p)))
	case err == nil && n >= minCheckedRead && Checksum(p[:n-4]) != binary.LittleEndian.Uint32(p[n-4:]):
		return 0, fmt.Errorf("%w: the block at byte %d of %s fails its checksum", idem.ErrDamaged, offset, t.name)
	}
	return n, err
}
