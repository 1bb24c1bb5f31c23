package storedir

import (
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/salvage"
)

// A shard's directory can be a mount point or a link, so a repair cannot replace it. It builds
// the new log in a subdirectory and then moves the files up. The subdirectory's name says how
// far that has got, so that a repair can go on after a power loss.
const (
	buildingName = "repair.building" // the new log is partial, and the old one untouched
	builtName    = "repair.built"    // the new log is whole, and the old one being removed
	movingName   = "repair.moving"   // the old log is gone, and the new one moving into its place
)

// One of these markers is in the store's directory from before the first old log is
// touched until the repair is done.
const (
	repairingName     = "REPAIRING"
	repairingLossName = "REPAIRING.loss" // the repair has lost entries
)

// UnfinishedRepair reports whether a repair was interrupted, and whether it had lost entries.
func (d *Dir) UnfinishedRepair() (unfinished, lost bool, err error) {
	names, err := d.list(d.Path)
	lost = slices.Contains(names, repairingLossName)
	return lost || slices.Contains(names, repairingName), lost, err
}

// CheckNoRepair returns an error if a repair was interrupted.
func (d *Dir) CheckNoRepair() error {
	unfinished, _, err := d.UnfinishedRepair()
	if unfinished {
		return fmt.Errorf("%w: a repair of %s did not finish", idem.ErrDamaged, d.Path)
	}
	return err
}

// BeginRepair keeps the store from opening until FinishRepair.
func (d *Dir) BeginRepair(lost bool) error {
	marker := repairingName
	if lost {
		marker = repairingLossName
	}
	return errors.Join(disk.WriteFile(d.Disk, d.join(marker), nil), d.Disk.Err())
}

// FinishRepair lets the store open again.
func (d *Dir) FinishRepair() error {
	return errors.Join(d.Disk.Remove(d.join(repairingName)), d.Disk.Remove(d.join(repairingLossName)), disk.SyncDir(d.Disk, d.Path), d.Disk.Err())
}

// SalvageDescriptor is ReadDescriptor, but corrects a flipped bit in what it returns.
func (d *Dir) SalvageDescriptor() (desc Descriptor, corrected bool, err error) {
	text, err := disk.ReadFile(d.Disk, d.join(DescriptorName), maxDescriptorBytes)
	if err != nil && !salvage.IsPassing(err) {
		err = fmt.Errorf("%w: %w", idem.ErrDamaged, err)
	}
	if err != nil {
		return desc, false, err
	}
	if desc, err = DecodeDescriptor(text); err == nil {
		return desc, false, nil
	}
	if salvage.Search(text, func() bool { _, err := DecodeDescriptor(text); return err == nil }) {
		desc, err = DecodeDescriptor(text)
	}
	return desc, err == nil, err
}

func (d *Dir) inShard(shard int, name string) string {
	return d.Disk.PathJoin(d.ShardPath(shard), name)
}

// PartialBuild returns the size of what an interrupted BuildShard has left, and whether there is any.
func (d *Dir) PartialBuild(shard int) (bytes int64, found bool) {
	dir := d.inShard(shard, buildingName)
	names, err := d.list(dir)
	for _, name := range names {
		if info, err := d.Disk.Stat(d.Disk.PathJoin(dir, name)); err == nil {
			bytes += info.Size()
		}
	}
	return bytes, err == nil
}

// ClearBuild removes what an interrupted BuildShard has left. That can hold results that were erased since.
func (d *Dir) ClearBuild(shard int) error {
	return errors.Join(d.Disk.RemoveAll(d.inShard(shard, buildingName)), d.Disk.Err())
}

// BuildShard has build make a shard's new log in the directory that it is given.
// The old log stays as it is. ClearBuild must come first.
func (d *Dir) BuildShard(shard int, build func(dir string) error) error {
	dir := d.inShard(shard, buildingName)
	if err := errors.Join(d.Disk.MkdirAll(d.ShardPath(shard), disk.DirMode), disk.SyncDir(d.Disk, d.Path)); err != nil {
		return err
	}
	err := errors.Join(build(dir), d.Disk.Err())
	if err != nil {
		_ = d.Disk.Unwrap().RemoveAll(dir) // past the guard, so that it frees a disk that has filled up
	}
	return err
}

// SwapShard replaces a shard's log with the one from BuildShard. BeginRepair must come first.
func (d *Dir) SwapShard(shard int) error {
	if err := errors.Join(disk.Rename(d.Disk, d.inShard(shard, buildingName), d.inShard(shard, builtName)), d.Disk.Err()); err != nil {
		return err
	}
	return d.FinishSwap(shard)
}

// IsSwapping reports whether a SwapShard was interrupted.
func (d *Dir) IsSwapping(shard int) (bool, error) {
	names, err := d.list(d.ShardPath(shard))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return slices.Contains(names, builtName) || slices.Contains(names, movingName), err
}

// logFile matches HEAD, RESERVE and the names of Pebble's files.
var logFile = regexp.MustCompile(`^(HEAD|RESERVE|LOCK|\d{6,}\.(sst|log|blob)|(MANIFEST|OPTIONS)-\d+|(temporary|CURRENT)\.\d+\.dbtmp|` +
	`marker\.format-version\.\d+\.\d+|marker\.manifest\.\d+\.MANIFEST-\d+)$`)

// indexName is a subdirectory with data that is derived from the log, and so goes with it.
const indexName = "index"

// isOfLog tells the log's own files from others, such as lost+found or an operator's copies.
func (d *Dir) isOfLog(shard int, name string) bool {
	if name != indexName {
		return logFile.MatchString(name)
	}
	info, err := d.Disk.Stat(d.inShard(shard, name))
	return err != nil || info.IsDir() // a stale index must not outlive its log
}

// FinishSwap does what is left of a SwapShard. The guard skips every step after one that fails.
func (d *Dir) FinishSwap(shard int) error {
	path, moving := d.ShardPath(shard), d.inShard(shard, movingName)
	names, err := d.list(path)
	if err != nil {
		return err
	}
	if slices.Contains(names, builtName) {
		for _, name := range names {
			if d.isOfLog(shard, name) {
				_ = d.Disk.RemoveAll(d.inShard(shard, name))
			}
		}
		_ = disk.SyncDir(d.Disk, path)
		_ = disk.Rename(d.Disk, d.inShard(shard, builtName), moving)
	}
	if names, err = d.list(moving); err != nil {
		return errors.Join(d.Disk.Err(), err)
	}
	for _, name := range names {
		_ = d.Disk.Rename(d.Disk.PathJoin(moving, name), d.inShard(shard, name))
	}
	_ = disk.SyncDir(d.Disk, path)
	_ = d.Disk.RemoveAll(moving)
	_ = disk.SyncDir(d.Disk, path)
	return d.Disk.Err()
}
