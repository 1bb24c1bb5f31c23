package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

const reopenEnv = "IDEMKV_BENCH_REOPEN"

// A reopening is what a fresh process measured, from Open until 256 callers have each had a first answer.
type reopening struct {
	Took                            time.Duration
	Records, IndexBytes, ResidentKB int64
}

// reopenInChild opens the store in a new process, and kills that in the middle of its writes.
func reopenInChild(b *testing.B, dir string) (r reopening) {
	b.Helper()
	child := exec.CommandContext(b.Context(), os.Args[0])
	child.Env, child.Stderr = append(os.Environ(), reopenEnv+"="+dir), os.Stderr
	out, err := child.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, child.Start())
	require.NoError(b, json.NewDecoder(out).Decode(&r))
	time.Sleep(100 * time.Millisecond)
	require.NoError(b, child.Process.Kill())
	require.Error(b, child.Wait())
	return r
}

func reopenAsChild(dir string) int {
	start := time.Now()
	eng, err := idemkv.Open(dir, idemkv.Options{})
	// The process ID makes the keys new, whatever earlier children have left.
	first, load := 1<<50+os.Getpid()<<21, workload.FirstTime(workload.Engine{Engine: eng}, results, workload.ResultSize)
	if err == nil {
		_, err = workload.Run(256, first, 256, load)
	}
	if err == nil {
		r := reopening{Took: time.Since(start), ResidentKB: procValue("status", "VmHWM")}
		s, _ := eng.Stats(context.Background())
		r.Records, r.IndexBytes = s.Records, s.IndexBytes
		_ = json.NewEncoder(os.Stdout).Encode(r)
		_, err = workload.Run(256, first+256, 1<<20, load)
	}
	fmt.Fprintln(os.Stderr, "the child was not killed:", err)
	return 1
}

// procValue reads a figure of this process from Linux's /proc, or returns zero.
func procValue(file, name string) (value int64) {
	text, _ := os.ReadFile("/proc/self/" + file)
	_, rest, _ := strings.Cut(string(text), name+":")
	_, _ = fmt.Sscan(rest, &value)
	return value
}
