package idemkv

import (
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"time"
)

// processBoot is the system's boot, and its uptime at processStart.
var processBoot = readBoot()

type boot struct {
	id     string
	uptime time.Duration
}

// readBoot asks Linux. Elsewhere each process counts as a boot of its own.
func readBoot() boot {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	uptime, _ := os.ReadFile("/proc/uptime")
	var seconds float64
	if _, err := fmt.Sscan(string(uptime), &seconds); err != nil || len(id) == 0 {
		return boot{id: rand.Text()}
	}
	return boot{strings.TrimSpace(string(id)), time.Duration(seconds*float64(time.Second)) - sinceStart()}
}
