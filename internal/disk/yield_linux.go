package disk

import "syscall"

// yieldCore lets another thread that waits for this core run.
func yieldCore() { _, _, _ = syscall.RawSyscall(syscall.SYS_SCHED_YIELD, 0, 0, 0) }
