//go:build !linux

package pgtest

import "syscall"

// Outside Linux a server runs as the caller, who must not be root.
type account struct{}

func handOver(string) (account, error) { return account{}, nil }

func (account) attributes(syscall.Signal) *syscall.SysProcAttr { return nil }
