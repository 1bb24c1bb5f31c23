package pgtest

import (
	"os"
	"syscall"
)

// attributes runs root's servers as nobody, and has the kernel send quit if the test dies without cleaning up.
func attributes(quit syscall.Signal) *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{Pdeathsig: quit}
	if os.Geteuid() == 0 {
		attr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return attr
}
