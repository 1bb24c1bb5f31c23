//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
)

const (
	victimEnv  = "ORDERS_VICTIM"
	order      = "order-981"
	retryAfter = 100 * time.Millisecond
)

// A victim is a consumer that gets SIGKILL at one boundary of its first order.
type victim struct {
	URL, Stream, Dir, Boundary string

	idemkv.Store `json:"-"`
	providers    `json:"-"`
	updates      int
}

// The updates of an order, in the order in which they are stored.
var updates = []string{"start of reserve", "end of reserve", "start of charge", "end of charge", "start of post", "end of post", "result"}

func (v *victim) reach(boundary string) {
	if boundary == v.Boundary {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}

func (v *victim) Claim(ctx context.Context, req idemkv.Request) (idemkv.Claim, error) {
	v.reach("before claim")
	defer v.reach("after claim")
	return v.Store.Claim(ctx, req)
}

func (v *victim) Update(ctx context.Context, tok idemkv.Token, u idemkv.Update) (idemkv.Record, error) {
	defer v.reach("after " + updates[v.updates])
	v.updates++
	return v.Store.Update(ctx, tok, u)
}

func (v *victim) do(ctx context.Context, effect, order string) (string, error) {
	defer v.reach("after " + effect)
	return v.providers.do(ctx, effect, order)
}

func (v *victim) run() (err error) {
	ctx := context.Background()
	// No renewal comes between the updates with so long a lease.
	if v.Store, err = idemkv.Open(filepath.Join(v.Dir, "store"), idemkv.Options{Lease: time.Hour}); err != nil {
		return err
	}
	v.providers = books(filepath.Join(v.Dir, "books"))
	q, err := openQueue(ctx, v.URL, v.Stream, retryAfter)
	for delivered := false; err == nil && !delivered; {
		err = q.deliver(ctx, func(ctx context.Context, order string) (receipt, error) {
			delivered = true
			return shop{v, v}.fulfil(ctx, order)
		})
	}
	return err
}

func TestMain(m *testing.M) {
	if settings := os.Getenv(victimEnv); settings != "" {
		var v victim
		log.Fatal("the victim survived: ", errors.Join(json.Unmarshal([]byte(settings), &v), v.run()))
	}
	m.Run()
}

func startNATS(t *testing.T) (url string) {
	server, err := exec.LookPath("nats-server")
	if err != nil {
		server, err = exec.LookPath("/usr/sbin/nats-server") // Debian's, which is on root's PATH only
	}
	if err != nil && os.Getenv("IDEMKV_REQUIRE_SERVERS") == "" {
		t.Skip("nats-server is not installed")
	}
	require.NoError(t, err)
	dir := t.TempDir()
	cmd := exec.CommandContext(t.Context(), server, "-js", "-sd", dir, "-a", "127.0.0.1", "-p", "-1", "--ports_file_dir", dir)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	var ports struct{ NATS []string }
	require.Eventually(t, func() bool {
		text, _ := os.ReadFile(filepath.Join(dir, fmt.Sprintf("nats-server_%d.ports", cmd.Process.Pid)))
		return json.Unmarshal(text, &ports) == nil
	}, time.Minute, 10*time.Millisecond)
	return ports.NATS[0]
}

func TestKillAtEachBoundary(t *testing.T) {
	url := startNATS(t)
	// For each boundary, the step that must wait for an investigation. Reserve is safe to repeat.
	for boundary, unknown := range map[string]string{
		"before claim": "", "after claim": "",
		"after start of reserve": "", "after reserve": "", "after end of reserve": "",
		"after start of charge": "charge", "after charge": "charge", "after end of charge": "",
		"after start of post": "post", "after post": "post", "after end of post": "",
		"after result": "",
	} {
		t.Run(boundary, func(t *testing.T) {
			t.Parallel()
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			v := victim{URL: url, Stream: strings.ReplaceAll(boundary, " ", "-"), Dir: t.TempDir(), Boundary: boundary}
			q, err := openQueue(ctx, url, v.Stream, retryAfter)
			require.NoError(t, err)
			defer q.close()
			require.NoError(t, q.publish(ctx, order))

			settings, err := json.Marshal(v)
			require.NoError(t, err)
			cmd := exec.CommandContext(ctx, os.Args[0])
			cmd.Env = append(os.Environ(), victimEnv+"="+string(settings))
			out, err := cmd.CombinedOutput()
			require.EqualError(t, err, "signal: killed", "%s", out)

			// The successor starts when the lease and the quiet period are over.
			store, err := idemkv.Open(filepath.Join(v.Dir, "store"), idemkv.Options{Now: func() time.Time { return time.Now().Add(2 * time.Hour) }})
			require.NoError(t, err)
			defer store.Close()
			b := books(filepath.Join(v.Dir, "books"))
			successor := shop{store, b}
			redelivered := func() (r receipt, err error) {
				for delivered := false; !delivered; {
					require.NoError(t, errors.Join(ctx.Err(), q.deliver(ctx, func(ctx context.Context, order string) (receipt, error) {
						r, err = successor.fulfil(ctx, order)
						delivered = true
						return r, err
					})))
				}
				return r, err
			}

			if unknown != "" {
				for range 2 {
					_, err := redelivered()
					require.ErrorIs(t, err, idemkv.ErrIndeterminate)
				}
				rec, err := store.Get(ctx, "shop", order)
				require.NoError(t, err)
				require.Equal(t, []string{unknown}, rec.Steps.Unknown())
				_, err = idemkv.Reconcile(ctx, store, nil, successor.investigate)
				require.NoError(t, err)
			}
			got, err := redelivered()
			require.NoError(t, err)
			want := []string{entryOf("reserve", order), entryOf("charge", order), entryOf("post", order)}
			require.Equal(t, receipt{want[0], want[1], want[2]}, got)
			entries, err := b.entries()
			require.NoError(t, err)
			require.Equal(t, want, entries, "each effect happened once")
			info, err := q.consumer.Info(ctx)
			require.NoError(t, err)
			require.Zero(t, info.NumAckPending)
		})
	}
}
