package disk

import (
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/sys/unix"
)

// yieldCore lets another thread that waits for this core run.
func yieldCore() { _, _, _ = syscall.RawSyscall(syscall.SYS_SCHED_YIELD, 0, 0, 0) }

// Evict takes a file out of the page cache, as far as it has been written to the disk.
func Evict(fsys vfs.FS, name string) {
	if f, err := fsys.Open(name); err == nil {
		_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) // it is only a hint
		_ = f.Close()
	}
}
