//go:build !linux

package disk

import "github.com/cockroachdb/pebble/v2/vfs"

func yieldCore() {}

// Evict does nothing on this system.
func Evict(vfs.FS, string) {}
