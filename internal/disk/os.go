// Package disk stands between Pebble and the file system. It keeps files
// private, locks directories, and hides write errors from Pebble, which would
// answer them by exiting, panicking or hanging.
package disk

import (
	"errors"
	"io"
	"os"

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

// MkdirAll also narrows a directory that exists. That fails on a mount point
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
