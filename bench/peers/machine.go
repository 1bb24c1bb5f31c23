package main

import (
	"context"
	"os"
	"runtime"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/idemkv/idemkv/bench/peers/internal/report"
	"github.com/idemkv/idemkv/internal/workload"
)

func describeMachine() (report.Machine, error) {
	m := report.Machine{CPU: runtime.GOARCH, Cores: runtime.GOMAXPROCS(0), Go: runtime.Version()}
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return m, err
	}
	if cpus, err := proc.CPUInfo(); err == nil && len(cpus) > 0 && cpus[0].ModelName != "" {
		m.CPU = cpus[0].ModelName
	}
	m.SyncMicros, err = timeSync()
	return m, err
}

// timeSync returns the median microseconds to overwrite a block and sync it.
func timeSync() (float64, error) {
	file, err := os.CreateTemp("", "sync")
	if err != nil {
		return 0, err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	block := make([]byte, 4096)
	s, err := workload.Run(1, 0, 200, func(context.Context, int) error {
		if _, err := file.WriteAt(block, 0); err != nil {
			return err
		}
		return unix.Fdatasync(int(file.Fd()))
	})
	return float64(s.Quantile(0.5)) / 1e3, err
}
