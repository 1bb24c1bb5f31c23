package disk

import (
	"errors"
	"io/fs"
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// A Guard is a file system on which no change fails. It latches the first
// error, reports success, and discards that change and every later one. The
// directory stays as a crash at that moment would have left it.
//
// So success means nothing by itself: a change took place only if Err is
// still nil after it, with no Reset in between.
type Guard struct {
	vfs.FS
	failure atomic.Pointer[error]
	failed  chan struct{}

	// naming keeps Blank from recreating a file that is being reused or removed. It is a leaf lock.
	naming  sync.Mutex
	noReuse atomic.Int32

	spares     spares
	openTables atomic.Int64
	tableShare int64
}

// NewGuard returns a Guard over fsys.
func NewGuard(fsys vfs.FS) *Guard {
	return &Guard{FS: fsys, failed: make(chan struct{}, 1), tableShare: int64(TableShare())}
}

// Err returns the latched error, or nil.
func (g *Guard) Err() error {
	if err := g.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// Failed returns a channel that wakes one receiver when an error is latched.
func (g *Guard) Failed() <-chan struct{} { return g.failed }

// Fail latches err, unless it is nil or an earlier error is latched.
func (g *Guard) Fail(err error) {
	if err == nil {
		return
	}
	latched := err // a copy, so that only this branch allocates
	if g.failure.CompareAndSwap(nil, &latched) {
		select {
		case g.failed <- struct{}{}:
		default:
		}
	}
}

// Reset lets changes through again. Every file that was opened for writing must be
// closed first, since it may lack what was discarded.
func (g *Guard) Reset() { g.failure.Store(nil) }

// change runs do unless an error is latched, and latches its error.
func (g *Guard) change(do func() error) error {
	if g.Err() == nil {
		g.Fail(do())
	}
	return nil
}

// open is change for the calls that return a file to write to.
func (g *Guard) open(do func() (vfs.File, error)) (vfs.File, error) {
	if g.Err() == nil {
		f, err := withSpares(&g.spares, do)
		if err == nil {
			return &guardedFile{File: f, guard: g}, nil
		}
		g.Fail(err)
	}
	f, err := phantom()
	return &guardedFile{File: f, guard: g}, err
}

// phantom returns an empty file that is on no disk.
func phantom() (vfs.File, error) {
	return vfs.NewMem().Create("phantom", vfs.WriteCategoryUnspecified)
}

// Unwrap implements vfs.FS.
func (g *Guard) Unwrap() vfs.FS { return g.FS }

// Create implements vfs.FS.
func (g *Guard) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	// Pebble points a marker at a new manifest with no sync of the directory in
	// between, so a power loss could keep the marker and lose the manifest.
	if strings.HasPrefix(g.PathBase(name), "marker.") {
		_ = SyncDir(g, g.PathDir(name))
	}
	f, err := g.open(func() (vfs.File, error) { return g.FS.Create(name, category) })
	return tuned(name, f), err
}

// tuned wraps WALs and tables so that their writes are cheaper for the kernel.
func tuned(name string, f vfs.File) vfs.File {
	switch {
	case IsWAL(name):
		return newWALFile(f)
	case IsTable(name):
		return newBufferedFile(f)
	}
	return f
}

// Open implements vfs.FS.
func (g *Guard) Open(name string, opts ...vfs.OpenOption) (vfs.File, error) {
	if IsTable(name) {
		return g.openTable(name, opts)
	}
	return withSpares(&g.spares, func() (vfs.File, error) { return g.FS.Open(name, opts...) })
}

// OpenReadWrite implements vfs.FS.
func (g *Guard) OpenReadWrite(name string, category vfs.DiskWriteCategory, opts ...vfs.OpenOption) (vfs.File, error) {
	return g.open(func() (vfs.File, error) { return g.FS.OpenReadWrite(name, category, opts...) })
}

// OpenDir implements vfs.FS.
func (g *Guard) OpenDir(name string) (vfs.File, error) {
	return g.open(func() (vfs.File, error) { return g.FS.OpenDir(name) })
}

// ReuseForWrite implements vfs.FS.
func (g *Guard) ReuseForWrite(oldname, newname string, category vfs.DiskWriteCategory) (vfs.File, error) {
	if g.noReuse.Load() > 0 {
		_ = g.Remove(oldname)
		return g.Create(newname, category)
	}
	g.naming.Lock()
	defer g.naming.Unlock()
	tried := false
	f, err := g.open(func() (vfs.File, error) {
		if tried { // it has renamed the file, and then found no descriptor
			return g.FS.OpenReadWrite(newname, category)
		}
		tried = true
		return g.FS.ReuseForWrite(oldname, newname, category)
	})
	return tuned(newname, f), err
}

// SuspendReuse makes ReuseForWrite start from an empty file until resume is called.
func (g *Guard) SuspendReuse() (resume func()) {
	g.noReuse.Add(1)
	return func() { g.noReuse.Add(-1) }
}

// Blank replaces a WAL with an empty one, if it still exists.
func (g *Guard) Blank(name string) {
	g.naming.Lock()
	defer g.naming.Unlock()
	_ = g.change(func() error {
		if _, err := g.Stat(name); err != nil {
			return ignoreMissing(err)
		}
		f, _ := g.open(func() (vfs.File, error) { return g.FS.Create(name, vfs.WriteCategoryUnspecified) })
		return f.Close()
	})
}

// Link implements vfs.FS.
func (g *Guard) Link(oldname, newname string) error {
	return g.change(func() error { return g.FS.Link(oldname, newname) })
}

// Rename implements vfs.FS.
func (g *Guard) Rename(oldname, newname string) error {
	return g.change(func() error { return g.FS.Rename(oldname, newname) })
}

// Remove implements vfs.FS.
func (g *Guard) Remove(name string) error {
	if IsWAL(name) { // removing a table is slow, and must not hold up the next WAL
		g.naming.Lock()
		defer g.naming.Unlock()
	}
	return g.change(func() error { return ignoreMissing(g.FS.Remove(name)) })
}

// RemoveAll implements vfs.FS.
func (g *Guard) RemoveAll(name string) error {
	return g.change(func() error { return g.FS.RemoveAll(name) })
}

// MkdirAll implements vfs.FS.
func (g *Guard) MkdirAll(dir string, perm os.FileMode) error {
	return g.change(func() error { return g.FS.MkdirAll(dir, perm) })
}

// GetDiskUsage implements vfs.FS. Pebble takes any error but ErrUnsupported for
// a failure, though it can do without the answer.
func (g *Guard) GetDiskUsage(path string) (vfs.DiskUsage, error) {
	usage, err := g.FS.GetDiskUsage(path)
	if err != nil {
		return usage, vfs.ErrUnsupported
	}
	return usage, nil
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

type guardedFile struct {
	vfs.File
	guard *Guard
}

func (f *guardedFile) Write(p []byte) (int, error) {
	return len(p), f.guard.change(func() error { return errorOf(f.File.Write(p)) })
}

func (f *guardedFile) WriteAt(p []byte, offset int64) (int, error) {
	return len(p), f.guard.change(func() error { return errorOf(f.File.WriteAt(p, offset)) })
}

func errorOf(_ int, err error) error { return err }

// Stat changes nothing, but Pebble calls it on a reused WAL and cannot survive an error there.
func (f *guardedFile) Stat() (vfs.FileInfo, error) {
	info, err := f.File.Stat()
	if err == nil {
		return info, nil
	}
	f.guard.Fail(err)
	empty, err := phantom()
	if err != nil {
		return nil, err
	}
	return empty.Stat()
}

func (f *guardedFile) Sync() error     { return f.guard.change(f.File.Sync) }
func (f *guardedFile) SyncData() error { return f.guard.change(f.File.SyncData) }

func (f *guardedFile) SyncTo(length int64) (fullSync bool, err error) {
	err = f.guard.change(func() (err error) {
		fullSync, err = f.File.SyncTo(length)
		return err
	})
	return fullSync, err
}

// Preallocate does nothing, so that a small store takes little disk. It would
// not spare a sync the metadata write either; walFile does that.
func (f *guardedFile) Preallocate(_, _ int64) error { return nil }

func (f *guardedFile) Close() error {
	f.guard.Fail(f.File.Close())
	f.guard.spares.refill()
	return nil
}
