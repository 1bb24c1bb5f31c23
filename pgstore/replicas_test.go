package pgstore_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

// replicaEnv makes the test binary a replica, and holds its connection string.
const replicaEnv = "IDEMKV_TEST_REPLICA"

// runReplica charges keys 0, 1, 2 and so on, as all replicas do, until its input
// ends. The effect is a line in a file, where no database can take it back.
func runReplica(url, ledgerPath string) error {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	ledger, err := os.OpenFile(ledgerPath, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	defer ledger.Close()
	pool, err := pgxpool.New(context.Background(), url)
	if err != nil {
		return err
	}
	defer pool.Close()
	store, err := pgstore.Open(ctx, pool, pgstore.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	fmt.Println("ready")

	var next atomic.Int64
	return together(16, func(int) error {
		for key := fmt.Sprint(next.Add(1)); ctx.Err() == nil; {
			_, _, err := idemkv.Do(ctx, store, request(key), func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
				_, err := fmt.Fprintln(ledger, key)
				time.Sleep(5 * time.Millisecond)
				return idemkv.Result{Body: []byte(key)}, err
			})
			switch {
			case errors.Is(err, idemkv.ErrUnavailable), errors.Is(err, context.Canceled):
				time.Sleep(20 * time.Millisecond)
			case err == nil, errors.Is(err, idemkv.ErrInFlight), errors.Is(err, idemkv.ErrIndeterminate):
				key = fmt.Sprint(next.Add(1))
			default:
				return err
			}
		}
		return nil
	})
}

// A fleet is three replica processes and their ledger.
type fleet struct {
	t        *testing.T
	url      string
	ledger   string
	replicas []*exec.Cmd
	inputs   []io.Closer
}

func startFleet(t *testing.T, url string) *fleet {
	f := &fleet{t: t, url: url, ledger: filepath.Join(t.TempDir(), "ledger")}
	require.NoError(t, os.WriteFile(f.ledger, nil, 0o600))
	self, err := os.Executable()
	require.NoError(t, err)
	var outputs []io.Reader
	for range 3 {
		cmd := exec.CommandContext(t.Context(), self, f.ledger)
		cmd.Env, cmd.Stderr = append(os.Environ(), replicaEnv+"="+url), os.Stderr
		input, inErr := cmd.StdinPipe()
		output, outErr := cmd.StdoutPipe()
		require.NoError(t, errors.Join(inErr, outErr, cmd.Start()))
		f.replicas, f.inputs, outputs = append(f.replicas, cmd), append(f.inputs, input), append(outputs, output)
	}
	for _, output := range outputs {
		_, err := fmt.Fscanln(output, new(string))
		require.NoError(t, err)
	}
	return f
}

func (f *fleet) effects() []string {
	text, err := os.ReadFile(f.ledger)
	require.NoError(f.t, err)
	return strings.Fields(string(text))
}

func (f *fleet) awaitProgress() {
	goal := len(f.effects()) + 400
	eventually(f.t, "the replicas make progress", func() bool { return len(f.effects()) >= goal })
}

func (f *fleet) killOne() {
	require.NoError(f.t, f.replicas[0].Process.Kill())
	require.Error(f.t, f.replicas[0].Wait())
	f.replicas, f.inputs = f.replicas[1:], f.inputs[1:]
}

// check stops the replicas, and retries each key whose effect has happened.
func (f *fleet) check() {
	for i, replica := range f.replicas {
		require.NoError(f.t, f.inputs[i].Close())
		require.NoError(f.t, replica.Wait())
	}
	s := newServiceOn(f.t, pgtest.Pool(f.t, f.url), pgstore.Options{Schema: pgstore.DefaultSchema})
	var retries []idemkv.Request
	seen := make(map[string]bool)
	for _, key := range f.effects() {
		require.False(f.t, seen[key], "the effect of key %s happened twice", key)
		seen[key], retries = true, append(retries, request(key))
	}
	replays := 0
	for i, a := range s.ClaimBatch(f.t.Context(), retries) {
		if errors.Is(a.Err, idemkv.ErrCompleted) {
			require.Equal(f.t, retries[i].Key, string(a.Record.Result.Body))
			replays++
		} else {
			require.True(f.t, errors.Is(a.Err, idemkv.ErrInFlight) || errors.Is(a.Err, idemkv.ErrIndeterminate), "key %s would run again: %v", retries[i].Key, a.Err)
		}
	}
	require.Greater(f.t, replays, len(retries)/2)
}

func TestNoEffectHappensTwiceThroughAKillAndARestart(t *testing.T) {
	server := pgtest.Start(t, lazyCommits...)
	f := startFleet(t, server.URL())
	f.awaitProgress()
	f.killOne()
	for range 2 {
		f.awaitProgress()
		server.Crash()
		server.Resume(t)
	}
	f.awaitProgress()
	f.check()
}

func TestNoEffectHappensTwiceThroughAFailover(t *testing.T) {
	primary := pgtest.Start(t, lazyCommits...)
	standby := primary.Standby(t)
	f := startFleet(t, fmt.Sprintf("host=%s,%s port=5432 user=postgres dbname=postgres target_session_attrs=read-write",
		filepath.Dir(primary.Socket()), filepath.Dir(standby.Socket())))
	f.awaitProgress()
	primary.Crash()
	standby.Promote(t)
	f.awaitProgress()
	f.check()
}

func TestWaitersOnAnotherReplicaHoldNoConnection(t *testing.T) {
	const waiters = 500
	owner := newService(t, pgstore.Options{})
	other := newServiceOn(t, pgtest.Pool(t, pgtest.Shared(t).URL()+"&application_name="+owner.schema), pgstore.Options{Schema: owner.schema, Connections: 2})
	tokens := []idemkv.Token{owner.acquire(request("0")), owner.acquire(request("1"))}
	var runs atomic.Int64
	done := inBackground(func() error {
		return together(waiters, func(i int) error {
			req := request(fmt.Sprint(i % 2))
			req.Wait = time.Hour
			_, _, err := idemkv.Do(t.Context(), other, req, func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
				runs.Add(1)
				return paid, nil
			})
			return err
		})
	})
	other.awaitWaiters(waiters)
	require.LessOrEqual(t, owner.count("pg_stat_activity WHERE application_name = '"+owner.schema+"'"), 2)
	other.serves("other")

	require.NoError(t, owner.Complete(t.Context(), tokens[0], paid))
	require.NoError(t, owner.Release(t.Context(), tokens[1]))
	require.NoError(t, <-done)
	require.EqualValues(t, 1, runs.Load())
}

func TestReplicasSweepInTheBackgroundAndCountEachRecordOnce(t *testing.T) {
	opts := pgstore.Options{Schema: newSchema(), Retention: time.Microsecond, SweepEvery: 5 * time.Millisecond}
	replicas := []service{newService(t, opts), newService(t, opts), newService(t, opts)}
	replicas[0].acquire(request("open"))
	for i, s := range replicas {
		s.serves(fmt.Sprint(i, "-"))
	}
	eventually(t, "all expired records are swept", func() bool {
		expired := 0
		for _, s := range replicas {
			stats, err := s.Stats(t.Context())
			require.NoError(t, err)
			expired += int(stats.Expired)
		}
		return expired == 300
	})
	require.Equal(t, 1, replicas[0].count(opts.Schema+".idemkv_records"))
}
