package disk

import (
	"errors"
	"io"
	"io/fs"

	"github.com/cockroachdb/pebble/v2/vfs"
)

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

// MkdirAll creates a directory and its missing parents, durably.
func MkdirAll(fsys vfs.FS, dir string) error {
	parent := fsys.PathDir(dir)
	_, err := fsys.Stat(dir)
	if !errors.Is(err, fs.ErrNotExist) || parent == dir {
		return fsys.MkdirAll(dir, DirMode)
	}
	if _, err := fsys.Stat(parent); errors.Is(err, fs.ErrNotExist) {
		if err := MkdirAll(fsys, parent); err != nil {
			return err
		}
	}
	if err := fsys.MkdirAll(dir, DirMode); err != nil {
		return err
	}
	return SyncDir(fsys, parent)
}
