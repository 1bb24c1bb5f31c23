//go:build !unix

package host

// OpenFiles returns how many files and sockets the process may have open.
func OpenFiles() int64 { return unlimited }
