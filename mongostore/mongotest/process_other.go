//go:build !linux

package mongotest

import (
	"errors"
	"os"
	"syscall"
)

// DieWithParent returns the attributes of a process that the kernel kills when this one ends.
// Outside Linux there are none.
func DieWithParent() *syscall.SysProcAttr { return nil }

func pause(*os.Process) error  { return errors.ErrUnsupported }
func resume(*os.Process) error { return errors.ErrUnsupported }
