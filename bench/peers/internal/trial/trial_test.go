package trial

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/bench/peers/internal/peer"
	"github.com/idemkv/idemkv/internal/workload"
)

// Run fails unless each key has one winner and each replay equals its result.
func TestEveryPeerAnswersCorrectly(t *testing.T) {
	for _, p := range peer.All {
		t.Run(p.ID, func(t *testing.T) {
			measured, err := Run(t.Context(), p, Quick)
			if errors.Is(err, peer.ErrNotInstalled) && os.Getenv("IDEMKV_REQUIRE_SERVERS") == "" {
				t.Skip(err)
			}
			require.NoError(t, err)
			require.NotEmpty(t, measured.Figures)
			for _, f := range measured.Figures {
				switch f.Name {
				case "memory": // means nothing in a process that the peers share
				case "CPU a request, client", "CPU a request, servers": // a quick phase can take less than a tick
					require.GreaterOrEqual(t, f.Value, 0.0)
				case "disk":
					require.Equal(t, p.Durable, f.Value > 0)
				default:
					require.Positive(t, f.Value, f.Name)
				}
			}
		})
	}
}

func TestMissingRedisSaysHowToInstallIt(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	redis, err := peer.Find("redis")
	require.NoError(t, err)
	_, err = Run(t.Context(), redis, Quick)
	require.ErrorIs(t, err, peer.ErrNotInstalled)
	require.ErrorContains(t, err, "apt-get install redis-server")
}

func TestPostgresThatCannotStartIsAnError(t *testing.T) {
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "absent"))
	postgres, err := peer.Find("postgres")
	require.NoError(t, err)
	_, err = postgres.Open(t.Context(), "")
	require.Error(t, err)
}

// faulty is a store in memory whose answers to retries pass through a fault.
type faulty struct {
	results sync.Map
	fault   func(offered, stored []byte) (workload.Outcome, []byte)
}

func (f *faulty) Serve(_ context.Context, req idemkv.Request, result []byte) (workload.Outcome, []byte, error) {
	stored, known := f.results.LoadOrStore(req.Key, result)
	if !known {
		return workload.Won, nil, nil
	}
	outcome, replay := f.fault(result, stored.([]byte))
	return outcome, replay, nil
}

func (*faulty) Close() error { return nil }

func TestWrongAnswersFailTheTrial(t *testing.T) {
	for complaint, fault := range map[string]func(offered, stored []byte) (workload.Outcome, []byte){
		"256 winners": func(offered, stored []byte) (workload.Outcome, []byte) {
			if offered != nil { // only racing callers retry with a result
				return workload.Won, nil
			}
			return workload.Replayed, stored
		},
		errWrongReplay.Error(): func(_, stored []byte) (workload.Outcome, []byte) {
			return workload.Replayed, make([]byte, len(stored))
		},
	} {
		t.Run(complaint, func(t *testing.T) {
			_, err := Run(t.Context(), peer.Peer{Open: func(context.Context, string) (*peer.Store, error) {
				return &peer.Store{Contender: &faulty{fault: fault}}, nil
			}}, Quick)
			require.ErrorContains(t, err, complaint)
		})
	}
}

// No request returns before the last has started, which a closed loop never gets to.
func TestOpenLoopDoesNotWaitForAnswers(t *testing.T) {
	const n = 50
	var started sync.WaitGroup
	started.Add(n)
	s, err := openLoop(10_000, 0, n, func(context.Context, int) error {
		started.Done()
		started.Wait()
		return nil
	})
	require.NoError(t, err)
	require.Len(t, s.Latencies, n)
}
