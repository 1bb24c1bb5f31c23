//go:build unix

package host

import "syscall"

// OpenFiles returns how many files and sockets the process may have open.
func OpenFiles() int64 {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return unlimited
	}
	return int64(min(limit.Cur, unlimited))
}
