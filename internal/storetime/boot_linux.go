package storetime

import (
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// readBoot returns the ID of the system's boot, and how long the system has been awake.
// That is Go's monotonic clock, so it stays in step with store time through a sleep.
func readBoot() (id string, uptime time.Duration) {
	text, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without it, the boot has no name
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // Go itself cannot run without this clock
	return strings.TrimSpace(string(text)), time.Duration(now.Nano())
}
