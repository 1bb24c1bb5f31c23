// Package storedir is a store's directory: its lock, its descriptor, and the markers
// that make creating or restoring a store atomic. The logs inside belong to package logdb.
package storedir

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/disk"
)

// The names in a store's directory. The descriptor appears last and atomically,
// so a store either exists whole or not at all.
const (
	DescriptorName = "IDEMKV"
	nextName       = "IDEMKV.next" // a new descriptor, before its rename
	Creating       = "CREATING"    // marks a store that has no descriptor and no records yet
	Restoring      = "RESTORING"   // marks a store that has no descriptor, and part of a backup
	lockName       = "LOCK"
	shardPrefix    = "shard-"
)

// A Dir is a store's locked directory.
type Dir struct {
	Path  string
	Disk  *disk.Guard
	Found Contents // what it held when it was locked
	lock  io.Closer
}

func (d *Dir) join(name string) string { return d.Disk.PathJoin(d.Path, name) }

// ShardPath returns the directory of a shard's log.
func (d *Dir) ShardPath(i int) string { return d.join(fmt.Sprintf("%s%02d", shardPrefix, i)) }

// Contents is what a directory holds.
type Contents uint8

// The contents that Lock accepts.
const (
	HoldsNothing Contents = iota
	HoldsStore
	HoldsPartialRestore
)

// Lock locks path, which it creates only if mayCreate. It leaves nothing
// behind in a directory that it refuses.
func Lock(fsys vfs.FS, path string, mayCreate bool) (d *Dir, err error) {
	if path == "" {
		return nil, fmt.Errorf("%w: the directory's name is empty", idem.ErrInvalid)
	}
	if fsys == disk.OS { // Pebble keeps opening files by name, even after the working directory changes
		if path, err = filepath.Abs(path); err != nil {
			return nil, err
		}
	}
	d = &Dir{Path: path, Disk: disk.NewGuard(fsys)}
	if d.Found, err = d.inspect(); err != nil {
		return nil, err
	}
	if d.Found == HoldsNothing {
		if !mayCreate {
			return nil, fmt.Errorf("%w: there is none at %s", idem.ErrNotStore, path)
		}
		if err := fsys.MkdirAll(path, disk.DirMode); err != nil {
			return nil, err
		}
		if err := disk.SyncPath(fsys, path); err != nil {
			return nil, err
		}
	}
	if d.lock, err = d.Disk.Lock(d.join(lockName)); err != nil {
		return nil, err
	}
	if d.Found, err = d.inspect(); err != nil { // someone may have created it meanwhile
		return nil, errors.Join(err, d.Unlock())
	}
	return d, nil
}

// Unlock releases the directory.
func (d *Dir) Unlock() error { return d.lock.Close() }

func (d *Dir) inspect() (Contents, error) {
	info, err := d.Disk.Stat(d.Path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return HoldsNothing, nil
	case err != nil:
		return 0, err
	case !info.IsDir():
		return 0, fmt.Errorf("%w: %s is a file (a backup has to be restored first)", idem.ErrNotStore, d.Path)
	}
	names, err := d.list(d.Path)
	switch {
	case err != nil:
		return 0, err
	case slices.Contains(names, DescriptorName):
		return HoldsStore, nil
	case slices.Contains(names, Restoring):
		return HoldsPartialRestore, nil
	case slices.Contains(names, Creating):
		return HoldsNothing, nil
	}
	for _, name := range names {
		if name == lockName || name == nextName {
			continue
		}
		if !strings.HasPrefix(name, shardPrefix) {
			return 0, fmt.Errorf("%w: %s holds other files, such as %q; use an empty directory", idem.ErrNotStore, d.Path, name)
		}
		// An empty shard directory is a disk that was mounted or linked there for a new store.
		if inside, err := d.list(d.join(name)); err != nil {
			return 0, err
		} else if len(inside) > 0 {
			return d.recheck()
		}
	}
	return HoldsNothing, nil
}

// recheck tells a store that lost its descriptor from one that is just being created.
func (d *Dir) recheck() (Contents, error) {
	if _, err := d.Disk.Stat(d.join(Creating)); err == nil {
		return HoldsNothing, nil
	}
	if _, err := d.Disk.Stat(d.join(DescriptorName)); err == nil {
		return HoldsStore, nil
	}
	return 0, fmt.Errorf("%w: %s has shards, but no %s file", idem.ErrDamaged, d.Path, DescriptorName)
}

// list returns the sorted names in path, without those that file systems and tools add.
func (d *Dir) list(path string) ([]string, error) {
	names, err := d.Disk.List(path)
	slices.Sort(names)
	return slices.DeleteFunc(names, func(name string) bool {
		return slices.Contains([]string{"lost+found", ".DS_Store", ".gitkeep", ".keep", ".gitignore", ".snapshot"}, name)
	}), err
}

// Begin writes the marker Creating or Restoring, and clears out any earlier attempt.
func (d *Dir) Begin(marker string) error {
	if err := disk.WriteFile(d.Disk, d.join(marker), nil); err != nil {
		return err
	}
	return d.ClearShards()
}

// ClearShards empties the shard directories. It keeps them, since they may be mount points.
func (d *Dir) ClearShards() error {
	for i := range MaxShards {
		names, err := d.list(d.ShardPath(i))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		for _, name := range names {
			err = errors.Join(err, d.Disk.RemoveAll(d.Disk.PathJoin(d.ShardPath(i), name)))
		}
		if err != nil {
			return err
		}
	}
	return d.Disk.Err()
}

// ReadDescriptor reads and checks the descriptor.
func (d *Dir) ReadDescriptor() (Descriptor, error) {
	text, err := disk.ReadFile(d.Disk, d.join(DescriptorName), maxDescriptorBytes)
	if err != nil {
		return Descriptor{}, err
	}
	return DecodeDescriptor(text)
}

// WriteDescriptor replaces the descriptor, atomically and durably.
func (d *Dir) WriteDescriptor(desc *Descriptor) error {
	return errors.Join(
		disk.WriteFile(d.Disk, d.join(nextName), desc.Encode()),
		disk.Rename(d.Disk, d.join(nextName), d.join(DescriptorName)),
		d.Disk.Err(),
	)
}

// Finish removes the markers, durably and before the store takes its first write.
// If one stayed, a lost descriptor would later pass for an unfinished store.
func (d *Dir) Finish() error {
	return errors.Join(
		d.Disk.Remove(d.join(Creating)),
		d.Disk.Remove(d.join(Restoring)),
		disk.SyncDir(d.Disk, d.Path),
		d.Disk.Err(),
	)
}
