package mongotest

import (
	"os"
	"syscall"
)

// DieWithParent returns the attributes of a process that the kernel kills when this one ends.
// Outside Linux there are none.
func DieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }

func pause(p *os.Process) error  { return p.Signal(syscall.SIGSTOP) }
func resume(p *os.Process) error { return p.Signal(syscall.SIGCONT) }
