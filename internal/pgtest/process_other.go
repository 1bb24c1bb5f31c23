//go:build !linux

package pgtest

import "syscall"

// Outside Linux a server runs as the caller, who must not be root.
func attributes(syscall.Signal) *syscall.SysProcAttr { return nil }
