// Package host tells how much of its machine this process may use. The defaults of
// the engine and of the middleware are shares of that.
package host

import (
	"runtime/debug"
	"sync"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// Memory returns the least of GOMEMLIMIT, the limit of the process's cgroup, and the
// machine's memory, in bytes.
func Memory() int64 { return min(debug.SetMemoryLimit(-1), systemMemory()) }

// unlimited is far above any machine, and leaves room for arithmetic.
const unlimited = 1 << 50

var systemMemory = sync.OnceValue(func() int64 {
	least := uint64(unlimited)
	for _, source := range []memlimit.Provider{memlimit.FromCgroup, memlimit.FromSystem} {
		if limit, err := source(); err == nil {
			least = min(least, limit)
		}
	}
	return int64(least)
})
