//go:build unix

package main

import (
	"os"
	"path/filepath"
	"syscall"
)

// checkOwner keeps sudo from leaving private files of root's in a store, which
// the service could then no longer open.
func checkOwner(dir string) error {
	info, err := os.Stat(filepath.Join(dir, "IDEMKV"))
	if err != nil {
		return nil // Open explains it better
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && int(stat.Uid) != os.Geteuid() {
		return usage("%s belongs to user %d, who could not read what you write; run this under sudo -u '#%[2]d'", dir, stat.Uid)
	}
	return nil
}
