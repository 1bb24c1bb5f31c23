package idemkv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/host"
)

const childEnv = "IDEMKV_TEST_CHILD"

// inChild runs the calling test in a process of its own, and reports whether this is that process.
func inChild(t *testing.T, env ...string) bool {
	if os.Getenv(childEnv) != "" {
		return true
	}
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v", fmt.Sprint("-long=", *long))
	child.Env = append(append(os.Environ(), childEnv+"=1"), env...)
	out, err := child.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	t.Logf("%s", regexp.MustCompile(`(?m)^.*_test.go.*$`).FindAll(out, -1))
	return false
}

func peakResidentMiB(t *testing.T) int {
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	kib, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
	require.NoError(t, err)
	return kib >> 10
}

// TestFloodsEndInRefusals fills a store with default options in a process of 512 MiB. Under
// GOMEMLIMIT the garbage collector knows of that limit. Under a cgroup it does not.
func TestFloodsEndInRefusals(t *testing.T) {
	skipUnderRace(t)
	for name, flood := range map[string]struct {
		operation string
		update    Update
	}{
		"keys":        {"charge", Update{Kind: Complete}},
		"unknown":     {strings.Repeat("/", MaxOperationBytes), Update{Kind: Abandon}},
		"checkpoints": {"charge", Update{Kind: Renew, Checkpoint: make([]byte, MaxCheckpointBytes)}},
	} {
		for _, limit := range []string{"GOMEMLIMIT=512MiB", "GOMEMLIMIT=off"} {
			t.Run(name+"_"+limit, func(t *testing.T) {
				if !inChild(t, limit) {
					return
				}
				var opts Options
				if host.Memory() != 512<<20 {
					opts.tuning.memory = 512 << 20
				}
				if name == "keys" && !*long { // the default takes fifty million
					opts.MaxIndexBytes = 1 << 20
				}
				f := newFixture(t, opts)
				f.put("early", 0)
				owner := f.acquire(request("owner"))

				var refusal error
				for n := 0; refusal == nil; {
					reqs := make([]Request, 200)
					for i := range reqs {
						n++
						reqs[i] = Request{Scope: "merchant", Key: strconv.Itoa(n), Operation: flood.operation, Fingerprint: KeyOnly}
					}
					var updates []TokenUpdate
					for _, a := range f.ClaimBatch(ctx, reqs) {
						if refusal = errors.Join(refusal, a.Err); a.Err == nil {
							updates = append(updates, TokenUpdate{Token: a.Token, Update: flood.update})
						}
					}
					for _, a := range f.UpdateBatch(ctx, updates) {
						refusal = errors.Join(refusal, a.Err)
					}
				}
				require.ErrorIs(t, refusal, ErrFull)
				assert.ErrorContains(t, refusal, "MaxIndexBytes")
				f.requireReplay("early")
				assert.NoError(t, f.Complete(ctx, owner, Result{}))
				stats := f.stats()
				assert.Greater(t, stats.IndexBytes, f.opts.MaxIndexBytes/2, "the memory shows")
				f.reopen()
				t.Logf("refused at %d records; peak memory %d MiB", stats.Records, peakResidentMiB(t))
				assert.Less(t, peakResidentMiB(t), 512)
			})
		}
	}
}

func TestStoreKeepsToAShareOfTheDescriptors(t *testing.T) {
	if !inChild(t) {
		return
	}
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128}))
	f := newFixture(t, sealByHand(Options{}))
	for k := range 100 { // two tables each
		f.put(fmt.Sprint(k), 0)
		f.seal()
	}
	f.reopen()
	require.NoError(t, f.Verify(ctx, nil))
	f.backup()

	// The service's sockets then take all the others, and each one that becomes free.
	var sockets []*os.File
	for n := range 60 { // several WALs and tables
		for file, err := os.Open(os.DevNull); err == nil; file, err = os.Open(os.DevNull) {
			sockets = append(sockets, file)
		}
		require.NoError(t, f.Complete(ctx, f.acquire(request(fmt.Sprint("large", n))), Result{Body: noise}))
	}
	assert.Greater(t, len(sockets), 70)
	assert.Zero(t, f.recoveries.Load(), "writes have descriptors of their own")
	for _, file := range sockets {
		require.NoError(t, file.Close())
	}
	f.requireReplay("0")
}
