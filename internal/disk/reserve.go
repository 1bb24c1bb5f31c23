package disk

import (
	"errors"
	"sync"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// IsFull reports whether err says that a volume or a quota has no space left.
func IsFull(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) }

// A Reserve is disk space that is set aside in an empty file, where no other program can
// take it. The store works without it, so it bypasses the Guard, and its errors stop nothing.
type Reserve struct {
	fsys vfs.FS
	path string

	mu   sync.Mutex // a leaf lock
	held int64      // what is known to be allocated; an earlier process may have left more
}

// NewReserve returns the reserve of a directory.
func (g *Guard) NewReserve(dir string) *Reserve {
	return &Reserve{fsys: g.FS, path: g.PathJoin(dir, "RESERVE")}
}

// Fill sets aside size bytes, but no more than limit on top of what the reserve holds.
func (r *Reserve) Fill(size, limit int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if size = min(size, r.held+limit); size <= r.held {
		return
	}
	var f vfs.File
	_, err := r.fsys.Stat(r.path)
	if err == nil { // creating it anew would give up what it holds
		f, err = r.fsys.OpenReadWrite(r.path, vfs.WriteCategoryUnspecified)
	} else {
		f, err = r.fsys.Create(r.path, vfs.WriteCategoryUnspecified)
	}
	if err != nil {
		return
	}
	if err := errors.Join(f.Preallocate(0, size), f.Close()); err == nil || errors.Is(err, errors.ErrUnsupported) {
		r.held = size
	}
}

// Spend gives the space to the file system, and reports whether there was a reserve.
func (r *Reserve) Spend() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held = 0
	return r.fsys.Remove(r.path) == nil
}
