package pgtest

import (
	"os"
	"syscall"
)

// An account is whom a server runs as. PostgreSQL and PgBouncer refuse root.
type account struct{ credential *syscall.Credential }

const nobody = 65534

// handOver gives dir to the account that will run in it.
func handOver(dir string) (account, error) {
	if os.Geteuid() != 0 {
		return account{}, nil
	}
	return account{&syscall.Credential{Uid: nobody, Gid: nobody}}, os.Chown(dir, nobody, nobody)
}

// attributes also has the kernel send quit if the test dies without cleaning up.
func (a account) attributes(quit syscall.Signal) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Credential: a.credential, Pdeathsig: quit}
}
