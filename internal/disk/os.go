// Package disk stands between Pebble and the file system. It keeps files
// private, locks directories, and hides write errors from Pebble, which would
// answer them by exiting, panicking or hanging.
package disk

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/gofrs/flock"
)

// Permissions of everything that a store creates.
const (
	DirMode  = 0o700
	fileMode = 0o600
)

// ErrLocked is returned by Lock for a file that someone else holds.
var ErrLocked = errors.New("directory is in use")

// OS is the operating system's file system, with files private to their owner
// and locks that hold under any spelling of a path.
var OS vfs.FS = osFS{vfs.Default}

type osFS struct{ vfs.FS }

func (fs osFS) Unwrap() vfs.FS { return fs.FS }

func (fs osFS) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	f, err := fs.FS.Create(name, category)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(name, fileMode); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// MkdirAll also makes an existing directory private. That fails on a mount point
// that belongs to someone else, where the files' own mode has to do.
func (fs osFS) MkdirAll(dir string, _ os.FileMode) error {
	if err := os.MkdirAll(dir, DirMode); err != nil {
		return err
	}
	_ = os.Chmod(dir, DirMode)
	return nil
}

// Lock uses flock, which belongs to the open file. Pebble's fcntl lock belongs
// to the process, and so lets one process open a directory under two names.
func (fs osFS) Lock(name string) (io.Closer, error) {
	lock := flock.New(name, flock.SetPermissions(fileMode))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, err
	}
	if !locked {
		return nil, ErrLocked
	}
	return lock, nil
}

// ReadFile returns at most the first limit bytes of a file.
func ReadFile(fsys vfs.FS, name string, limit int64) ([]byte, error) {
	f, err := fsys.Open(name)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(f, limit))
	return data, errors.Join(err, f.Close())
}

// WriteFile creates a file and makes its content and its name durable.
func WriteFile(fsys vfs.FS, name string, data []byte) error {
	f, err := fsys.Create(name, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	if _, err = f.Write(data); err == nil {
		err = f.Sync()
	}
	if err = errors.Join(err, f.Close()); err != nil {
		return err
	}
	return SyncDir(fsys, fsys.PathDir(name))
}

// Rename renames a file within its directory, durably.
func Rename(fsys vfs.FS, from, to string) error {
	if err := fsys.Rename(from, to); err != nil {
		return err
	}
	return SyncDir(fsys, fsys.PathDir(to))
}

// SyncDir makes the names in a directory durable.
func SyncDir(fsys vfs.FS, dir string) error {
	d, err := fsys.OpenDir(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

// SyncPath makes the name of dir, and of each of its parents, durable. It skips the
// directories that it may not open, since this process cannot have changed those either.
func SyncPath(fsys vfs.FS, dir string) error {
	for parent := fsys.PathDir(dir); parent != dir; dir, parent = parent, fsys.PathDir(parent) {
		err := SyncDir(fsys, parent)
		// Read-only file systems, such as a container's image, refuse a sync.
		if err != nil && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, syscall.EINVAL) && !errors.Is(err, syscall.EROFS) {
			return err
		}
	}
	return nil
}
