package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemadmin"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/internal/workload"
)

// A movingService counts the effects of each request, on whichever store it has.
type movingService struct {
	running sync.RWMutex // requests wait here during the pause
	store   idemkv.Store
	effects []atomic.Int32
	keys    atomic.Int64 // how many have been used
}

func (s *movingService) serve(ctx context.Context, i int) error {
	s.running.RLock()
	defer s.running.RUnlock()
	want := results.Result(i, workload.ResultSize)
	res, _, err := idemkv.Do(ctx, s.store, workload.Request(i), func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
		s.effects[i].Add(1)
		return idemkv.Result{Body: want}, nil
	})
	switch {
	case errors.Is(err, idemkv.ErrInFlight):
		return nil
	case err == nil && !bytes.Equal(res.Body, want):
		return fmt.Errorf("request %d has another result", i)
	}
	return err
}

const (
	// With these, the service gets up to 1,000 new keys and 2,000 retries a second during the move.
	moveClients = 20
	clientPause = 20 * time.Millisecond
	// maxLiveKeys is an hour of that.
	maxLiveKeys = 3_600_000
)

// client sends a new key, a retry of a recent one and a retry of any, until stop is closed.
func (s *movingService) client(ctx context.Context, stop <-chan struct{}) error {
	for tick := time.Tick(clientPause); ; {
		select {
		case <-stop:
			return nil
		case <-tick:
		}
		i := int(s.keys.Add(1) - 1)
		random := int(workload.Mix(uint64(i)) >> 1)
		if err := errors.Join(s.serve(ctx, i), s.serve(ctx, i-random%1000), s.serve(ctx, random%i)); err != nil {
			return err
		}
	}
}

// BenchmarkMove takes a service from the engine to pgstore with the idemkv command, under traffic.
// The pause runs from when the service stops answering until it has answered from PostgreSQL.
// Afterwards each key is retried once more, and must have had one effect.
func BenchmarkMove(b *testing.B) {
	b.Run("1M", func(b *testing.B) { move(b, workload.Scale(1_000_000)) })
	if !testing.Short() {
		b.Run("10M", func(b *testing.B) { move(b, 10_000_000) })
	}
}

func move(b *testing.B, keys int) {
	const token = "token-of-the-benchmark"
	binary, dir, database := buildCommand(b), b.TempDir(), pgtest.Start(b)
	copyFrom := func(from string, flags ...string) {
		cmd := exec.CommandContext(b.Context(), binary, append([]string{"copy", "--from", from, "--to", database.URL()}, flags...)...)
		cmd.Env = append(os.Environ(), "IDEMKV_TOKEN="+token)
		out, err := cmd.CombinedOutput()
		require.NoError(b, err, "%s", out)
		b.Logf("%s", out)
	}
	engine := openEngineAt(b, filepath.Join(dir, "store"), idemkv.Options{})
	authorize, err := idemadmin.BearerTokens(idemadmin.Credential{Actor: "move", Token: token, Access: []idemadmin.Access{idemadmin.Backup}})
	require.NoError(b, err)
	handler, err := idemadmin.New(engine.Engine, idemadmin.Options{Authorize: authorize})
	require.NoError(b, err)
	admin := httptest.NewServer(handler)
	defer admin.Close()

	service := &movingService{store: engine, effects: make([]atomic.Int32, keys+maxLiveKeys)}
	run(b, 256, 0, keys, service.serve)
	service.keys.Store(int64(keys))
	var clients errgroup.Group
	stop := make(chan struct{})
	for range moveClients {
		clients.Go(func() error { return service.client(b.Context(), stop) })
	}

	for b.Loop() {
		start := time.Now()
		copyFrom(admin.URL, "--live", "--create")
		b.ReportMetric(time.Since(start).Seconds(), "first-pass-s")

		start = time.Now()
		service.running.Lock()
		require.NoError(b, engine.Shutdown(b.Context()))
		copyFrom(filepath.Join(dir, "store"))
		service.store = openPostgres(b, database.Pool(b, 4))
		service.running.Unlock()
		require.NoError(b, service.serve(b.Context(), 0))
		b.ReportMetric(time.Since(start).Seconds(), "pause-s")
	}
	close(stop)
	require.NoError(b, clients.Wait())
	used := int(service.keys.Load())
	run(b, 256, 0, used, service.serve)
	for i := range used {
		if effects := service.effects[i].Load(); effects != 1 {
			b.Fatalf("request %d had %d effects", i, effects)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(used-keys), "keys-during-move")
}
