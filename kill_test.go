package idemkv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const victimEnv = "IDEMKV_TEST_VICTIM"

// runVictim is the child process. It retries recent keys and goes on to new ones,
// noting each effect and each answer in files of their own, until it is killed.
func runVictim(dir string) {
	check := func(err error) {
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
	}
	appender := func(name string) *os.File {
		f, err := os.OpenFile(filepath.Join(dir, name), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
		check(err)
		return f
	}
	effects, answers := appender("effects"), appender("answers")
	e, err := Open(filepath.Join(dir, "store"), Options{Shards: 2, tuning: tuning{segmentBytes: 256 << 10}})
	check(err)
	var next atomic.Int64
	first, _ := strconv.ParseInt(os.Args[1], 10, 64)
	next.Store(2 * first)
	for range 16 {
		go func() {
			for {
				key := fmt.Sprint(next.Add(1) / 2) // every key is sent twice
				req := request(key)
				req.Wait = time.Millisecond
				res, _, err := Do(ctx, e, req, func(context.Context, *Attempt) (Result, error) {
					receipt := fmt.Sprintf("%s %d\n", key, os.Getpid())
					_, err := effects.WriteString(receipt)
					return Result{Body: []byte(receipt)}, err
				})
				if err == nil {
					_, err = answers.Write(res.Body)
				}
				if !errors.Is(err, ErrInFlight) && !errors.Is(err, ErrIndeterminate) {
					check(err)
				}
			}
		}()
	}
	for i := 0; ; i++ { // short-lived bulk, so that compaction keeps moving the keys above
		req := request(fmt.Sprint("bulk", os.Getpid(), i))
		req.Retention, req.Lease = time.Millisecond, time.Millisecond
		_, _, err := Do(ctx, e, req, func(context.Context, *Attempt) (Result, error) { return Result{Body: make([]byte, 64<<10)}, nil })
		if check(err); i%8 == 7 {
			check(e.compact(ctx, false))
		}
	}
}

func TestKilledProcessRepeatsNoEffect(t *testing.T) {
	dir, random := t.TempDir(), seeded(0)
	lines := func(name string) []string {
		text, _ := os.ReadFile(filepath.Join(dir, name))
		lines := strings.SplitAfter(string(text), "\n")
		return lines[:len(lines)-1]
	}
	size := func(name string) int64 {
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil {
			return info.Size()
		}
		return 0
	}
	kills := rounds(12, 200)
	for kill := range kills {
		var stderr bytes.Buffer
		child := exec.Command(os.Args[0], fmt.Sprint(max(len(lines("effects"))-200, 0)))
		child.Env, child.Stderr = append(os.Environ(), victimEnv+"="+dir), &stderr
		before := size("effects")
		require.NoError(t, child.Start())
		if kill%4 != 0 { // the others die while they start up and recover
			assert.Eventually(t, func() bool { return size("effects") > before }, time.Minute, time.Millisecond)
		}
		time.Sleep(time.Duration(random.IntN(50_000)) * time.Microsecond)
		_ = child.Process.Kill()
		require.Error(t, child.Wait())
		require.Empty(t, stderr.String())
	}

	f := &fixture{t: t, path: filepath.Join(dir, "store")}
	f.start()
	defer f.Close()
	receipts, unsettled := map[string]string{}, 0
	for _, receipt := range lines("effects") {
		key := strings.Fields(receipt)[0]
		require.Empty(t, receipts[key], "the effect of key %s happened twice", key)
		receipts[key] = receipt
		state := f.state(key)
		require.NotEqual(t, StateFree, state, "key %s had its effect, and is free", key)
		if !state.Settled() {
			unsettled++
		}
	}
	for _, receipt := range lines("answers") {
		key := strings.Fields(receipt)[0]
		rec, err := f.Get(ctx, "merchant", key)
		require.NoError(t, err)
		require.Equal(t, receipts[key], receipt)
		require.Equal(t, receipt, string(rec.Result.Body))
	}
	require.NotEmpty(t, receipts)
	require.NoError(t, f.Verify(ctx, nil))
	t.Logf("%d kills, %d effects, none twice; %d died between effect and result", kills, len(receipts), unsettled)
}
