package pgstore_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

func (s service) replay(key string) (idemkv.Result, error) {
	claim, err := s.Claim(s.t.Context(), request(key))
	return claim.Record.Result, err
}

func TestAReplayShowsOnlyWhatTheStandbyHas(t *testing.T) {
	ctx, primary := t.Context(), pgtest.Start(t, "synchronous_commit=local")
	standby := primary.Standby(t)
	opts := pgstore.Options{Schema: newSchema(), Timeout: time.Second, Lease: time.Second}
	s, other := newServiceOn(t, primary.Pool(t, 2), opts), newServiceOn(t, primary.Pool(t, 2), opts)
	require.NoError(t, s.Complete(ctx, s.acquire(request("old")), paid))
	_, err := s.replay("old")
	require.ErrorIs(t, err, idemkv.ErrCompleted)
	tok := s.acquire(request("k"))

	standby.Crash()
	require.ErrorIs(t, s.Complete(ctx, tok, paid), idemkv.ErrUnavailable)
	eventually(t, "the primary shows the result", func() bool { return s.state("k") == idemkv.StateCompleted })
	for _, replica := range []service{s, other} {
		res, err := replica.replay("k")
		require.ErrorIs(t, err, idemkv.ErrUnavailable)
		require.Zero(t, res)
	}
	_, err = s.replay("old")
	require.ErrorIs(t, err, idemkv.ErrCompleted, "what is known to be replicated needs no commit")

	primary.Crash()
	primary.Resume(t)
	eventually(t, "the store has reconnected", func() bool {
		_, err := s.Get(ctx, scope, "k")
		return err == nil
	})
	_, err = s.replay("k")
	require.ErrorIs(t, err, idemkv.ErrUnavailable, "after a restart of the primary")

	standby.Resume(t)
	eventually(t, "the result is replayed", func() bool {
		_, err := s.replay("k")
		return errors.Is(err, idemkv.ErrCompleted)
	})
	primary.Crash()
	standby.Promote(t)
	survivors := service{t: t, pool: standby.Pool(t, 1)}
	require.Equal(t, 2, survivors.count(s.schema+".idemkv_records WHERE result = 'paid'"))
}

// loseStandby opens a store on a primary, and then stops its synchronous standby.
func (k txKind) loseStandby(t *testing.T, primary *pgtest.Server, pool *pgxpool.Pool, timeout time.Duration) service {
	standby := primary.Standby(t)
	s := k.newServiceOn(t, pool, pgstore.Options{Timeout: timeout})
	s.acquire(request("replicates the schema"))
	standby.Crash()
	t.Cleanup(primary.Crash)
	return s
}

func TestCancelledWaitIsNoticedWithWarningsTurnedOff(t *testing.T) {
	primary := pgtest.Start(t, "synchronous_commit=local", "client_min_messages=error")
	s := withPgx.loseStandby(t, primary, primary.Pool(t, 2), 2*time.Second)
	claimed := inBackground(func() error { _, err := s.Claim(t.Context(), request("k")); return err })
	eventually(t, "the wait is cancelled", func() bool {
		return s.count("(SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep') waiting") > 0
	})
	require.ErrorIs(t, <-claimed, idemkv.ErrUnavailable)
}

func TestDoTxDoesNotTakeItsOwnTimeoutForSuccess(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		primary := pgtest.Start(t, "synchronous_commit=local")
		config, err := pgxpool.ParseConfig(primary.URL())
		require.NoError(t, err)
		config.ConnConfig.BuildContextWatcherHandler = func(c *pgconn.PgConn) ctxwatch.Handler {
			return &pgconn.CancelRequestContextWatcherHandler{Conn: c, DeadlineDelay: time.Minute}
		}
		pool, err := pgxpool.NewWithConfig(t.Context(), config)
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		s := k.loseStandby(t, primary, pool, time.Second)
		_, _, err = s.doTx(t.Context(), request("k"), func(context.Context, anyTx) (idemkv.Result, error) { return paid, nil })
		require.ErrorIs(t, err, idemkv.ErrUnavailable)
	})
}

func TestDoTxNoticesACancelledWait(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		primary := pgtest.Start(t, "synchronous_commit=local")
		s := k.loseStandby(t, primary, primary.Pool(t, 3), 2*time.Second)
		done := inBackground(func() error {
			_, _, err := s.doTx(t.Context(), request("k"), func(context.Context, anyTx) (idemkv.Result, error) { return paid, nil })
			return err
		})
		eventually(t, "the wait is cancelled", func() bool {
			return s.count("(SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query ILIKE 'commit') waiting") > 0
		})
		require.ErrorIs(t, <-done, idemkv.ErrUnavailable)
	})
}
