package logdb

import (
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/internal/disk"
)

// A flushGate fits Pebble's flushes into the time in which callers wait for a sync. Left alone, a
// flush keeps a core for 15 ms. With two cores, callers and syncs then take turns on the
// other one, and both are partly idle between flushes. The gate gains 15% for 256 callers.
//
// The committer holds it while it waits for callers who are ready to run, and for nothing else.
type flushGate struct {
	sync.Mutex
	memTables atomic.Int32 // those that are not yet flushed, the present one included
}

// pass waits until the gate is open, unless flushes have fallen behind.
func (g *flushGate) pass() {
	if g.memTables.Load() <= 2 {
		g.Lock()
		g.Unlock() //nolint:staticcheck // taking it is the wait
	}
}

// count notes new or flushed memtables. Pebble flushes a very large batch as one more, which was never counted.
func (g *flushGate) count(delta int) {
	if n := g.memTables.Add(int32(delta)); n < 0 {
		g.memTables.Add(-n)
	}
}

// A gatedFS has each write to a table pass a gate.
type gatedFS struct {
	vfs.FS
	gate *flushGate
}

func (fs gatedFS) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	f, err := fs.FS.Create(name, category)
	if err != nil || !disk.IsTable(name) {
		return f, err
	}
	return gatedFile{f, fs.gate}, nil
}

type gatedFile struct {
	vfs.File
	gate *flushGate
}

func (f gatedFile) Write(p []byte) (int, error) {
	f.gate.pass()
	return f.File.Write(p)
}
