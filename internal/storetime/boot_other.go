//go:build !linux

package storetime

import "time"

func readBoot() (id string, uptime time.Duration) { return "", 0 }
