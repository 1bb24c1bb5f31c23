package idemkv

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/idemkv/idemkv/internal/disk"
)

// The names in a store's directory. The descriptor appears last and atomically,
// so a store either exists whole or not at all.
const (
	descriptorName = "IDEMKV"
	nextName       = "IDEMKV.next" // the descriptor on its way in
	creatingName   = "CREATING"    // with no descriptor: the shards hold nothing yet
	restoringName  = "RESTORING"   // with no descriptor: the shards hold part of a backup
	lockName       = "LOCK"
	shardPrefix    = "shard-"
)

// A directory is a store's locked directory.
type directory struct {
	path string
	disk *disk.Guard
	lock io.Closer
}

func (d *directory) join(name string) string { return d.disk.PathJoin(d.path, name) }

func (d *directory) shardPath(i int) string { return d.join(fmt.Sprintf("%s%02d", shardPrefix, i)) }

type contents uint8

const (
	holdsNothing contents = iota
	holdsStore
	holdsPartialRestore
)

// lockDirectory locks path, which it creates only if mayCreate. It leaves nothing
// behind in a directory that it refuses.
func lockDirectory(path string, opts *Options, mayCreate bool) (*directory, contents, error) {
	if path == "" {
		return nil, 0, fmt.Errorf("%w: the directory's name is empty", ErrInvalid)
	}
	d := &directory{path: path, disk: disk.NewGuard(opts.FS)}
	var err error
	if opts.FS == disk.OS { // Pebble opens files by name for as long as it runs, whatever the working directory
		if d.path, err = filepath.Abs(path); err != nil {
			return nil, 0, err
		}
	}
	found, err := d.inspect()
	if err != nil {
		return nil, 0, err
	}
	if found == holdsNothing {
		if !mayCreate {
			return nil, 0, fmt.Errorf("%w: there is none at %s", ErrNotStore, d.path)
		}
		if err := opts.FS.MkdirAll(d.path, disk.DirMode); err != nil {
			return nil, 0, err
		}
		if err := disk.SyncPath(opts.FS, d.path); err != nil {
			return nil, 0, err
		}
	}
	if d.lock, err = d.disk.Lock(d.join(lockName)); err != nil {
		return nil, 0, err
	}
	if found, err = d.inspect(); err != nil { // someone may have created it meanwhile
		return nil, 0, errors.Join(err, d.lock.Close())
	}
	return d, found, nil
}

func (d *directory) inspect() (contents, error) {
	info, err := d.disk.Stat(d.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return holdsNothing, nil
	case err != nil:
		return 0, err
	case !info.IsDir():
		return 0, fmt.Errorf("%w: %s is a file (a backup has to be restored first)", ErrNotStore, d.path)
	}
	names, err := d.list(d.path)
	switch {
	case err != nil:
		return 0, err
	case slices.Contains(names, descriptorName):
		return holdsStore, nil
	case slices.Contains(names, restoringName):
		return holdsPartialRestore, nil
	case slices.Contains(names, creatingName):
		return holdsNothing, nil
	}
	for _, name := range names {
		if !strings.HasPrefix(name, shardPrefix) {
			if name == lockName || name == nextName {
				continue
			}
			return 0, fmt.Errorf("%w: %s holds other files, such as %q; use an empty directory", ErrNotStore, d.path, name)
		}
		// An empty one is a disk that was mounted or linked there for a new store.
		if inside, err := d.list(d.join(name)); err != nil {
			return 0, err
		} else if len(inside) > 0 {
			return d.recheck()
		}
	}
	return holdsNothing, nil
}

// recheck tells a store that lost its descriptor from one that is just being created.
func (d *directory) recheck() (contents, error) {
	if _, err := d.disk.Stat(d.join(creatingName)); err == nil {
		return holdsNothing, nil
	}
	if _, err := d.disk.Stat(d.join(descriptorName)); err == nil {
		return holdsStore, nil
	}
	return 0, fmt.Errorf("%w: %s has shards, but no %s file", ErrDamaged, d.path, descriptorName)
}

// list leaves out what file systems and tools put into a directory that people call empty.
func (d *directory) list(path string) ([]string, error) {
	names, err := d.disk.List(path)
	slices.Sort(names)
	return slices.DeleteFunc(names, func(name string) bool {
		return slices.Contains([]string{"lost+found", ".DS_Store", ".gitkeep", ".keep", ".gitignore", ".snapshot"}, name)
	}), err
}

// begin readies a directory without a store for new shards, under marker.
func (d *directory) begin(marker string) error {
	if err := disk.WriteFile(d.disk, d.join(marker), nil); err != nil {
		return err
	}
	return d.clearShards()
}

// clearShards keeps the shard directories themselves, which may be mount points.
func (d *directory) clearShards() error {
	for i := range maxShards {
		names, err := d.list(d.shardPath(i))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		for _, name := range names {
			err = errors.Join(err, d.disk.RemoveAll(d.disk.PathJoin(d.shardPath(i), name)))
		}
		if err != nil {
			return err
		}
	}
	return d.disk.Err()
}

func (d *directory) readDescriptor() (descriptor, error) {
	text, err := disk.ReadFile(d.disk, d.join(descriptorName), maxDescriptorBytes)
	if err != nil {
		return descriptor{}, err
	}
	return decodeDescriptor(text)
}

func (d *directory) writeDescriptor(desc *descriptor) error {
	return errors.Join(
		disk.WriteFile(d.disk, d.join(nextName), desc.encode()),
		disk.Rename(d.disk, d.join(nextName), d.join(descriptorName)),
		d.disk.Err(),
	)
}

// finish removes the markers, durably and before the store takes its first write.
// If one stayed, a lost descriptor would later pass for an unfinished store.
func (d *directory) finish() error {
	return errors.Join(
		d.disk.Remove(d.join(creatingName)),
		d.disk.Remove(d.join(restoringName)),
		disk.SyncDir(d.disk, d.path),
		d.disk.Err(),
	)
}
