package trial

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"runtime/debug"
	"strconv"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
)

// A footprint is what this process and its servers take, in bytes.
type footprint struct{ memory, disk int64 }

// ownedMemory matches the memory that is not page cache, whether a store reads its
// files or maps them. A page that processes share is divided among them.
var ownedMemory = regexp.MustCompile(`Pss_(?:Anon|Shmem): +(\d+) kB`)

func measureFootprint(dataDir string) (f footprint, err error) {
	debug.FreeOSMemory()
	processes, err := family()
	if err != nil {
		return f, err
	}
	for _, process := range processes {
		rollup, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", process.PID))
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ESRCH) { // unless it has ended
			return f, err
		}
		for _, match := range ownedMemory.FindAllSubmatch(rollup, -1) {
			kilobytes, _ := strconv.ParseInt(string(match[1]), 10, 64) // matched as digits
			f.memory += kilobytes << 10
		}
	}
	err = eachFile(dataDir, func(_ string, allocated int64) error {
		f.disk += allocated
		return nil
	})
	return f, err
}

// family returns this process and its descendants.
func family() ([]procfs.ProcStat, error) {
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	var members []procfs.ProcStat
	children := map[int][]procfs.ProcStat{}
	for _, process := range all {
		stat, err := process.Stat()
		switch {
		case err != nil: // it has ended
		case stat.PID == os.Getpid():
			members = append(members, stat)
		default:
			children[stat.PPID] = append(children[stat.PPID], stat)
		}
	}
	for i := 0; i < len(members); i++ {
		members = append(members, children[members[i].PID]...)
	}
	return members, nil
}

// A cpuTime is the seconds that this process and its servers have run for.
type cpuTime struct{ client, servers float64 }

// measureCPU returns what work takes. It leaves out a server process that ends meanwhile.
func measureCPU(work func() error) (used cpuTime, err error) {
	before, err := family()
	if err != nil {
		return used, err
	}
	if err := work(); err != nil {
		return used, err
	}
	after, err := family()
	earlier := map[int]float64{}
	for _, process := range before {
		earlier[process.PID] = process.CPUTime()
	}
	for _, process := range after {
		if spent := process.CPUTime() - earlier[process.PID]; process.PID == os.Getpid() {
			used.client = spent
		} else {
			used.servers += spent
		}
	}
	return used, err
}

// awaitIdle gives background work, such as compactions, up to patience to end, so
// that one phase does not pay for the last.
func awaitIdle(patience time.Duration) error {
	const glance = 200 * time.Millisecond
	before := 0.0
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(glance) {
		processes, err := family()
		if err != nil {
			return err
		}
		busy := 0.0
		for _, process := range processes {
			busy += process.CPUTime()
		}
		if busy-before < glance.Seconds()/5 {
			break
		}
		before = busy
	}
	return nil
}
