//go:build !linux

package idemkv

import "time"

func readBoot() (id string, uptime time.Duration) { return "", 0 }
