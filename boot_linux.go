package idemkv

import (
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// readBoot names the system's boot, and tells how long it has been awake since. That is
// the clock behind Go's monotonic readings, so store time keeps step with it through a sleep.
func readBoot() (id string, uptime time.Duration) {
	text, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without it, the boot has no name
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // Go itself cannot run without this clock
	return strings.TrimSpace(string(text)), time.Duration(now.Nano())
}
