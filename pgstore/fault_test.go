package pgstore_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

// poolThrough returns a pool on the shared server whose connections pass through wrap.
func poolThrough(t *testing.T, wrap func(net.Conn) net.Conn) *pgxpool.Pool {
	config, err := pgxpool.ParseConfig(pgtest.Shared(t).URL())
	require.NoError(t, err)
	dial := config.ConnConfig.DialFunc
	config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		return wrap(conn), err
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// A lossyConn ends its connection in place of delivering the answer to a commit.
type lossyConn struct {
	net.Conn
	// doomed is a command tag. The next answer that has it is lost.
	doomed *atomic.Pointer[string]
}

func (c lossyConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if tag := c.doomed.Load(); tag != nil && strings.Contains(string(p[:n]), *tag+"\x00") && c.doomed.CompareAndSwap(tag, nil) {
		_ = c.Close()
		return 0, net.ErrClosed
	}
	return n, err
}

// newLossyService also returns a function that runs a call while one commit's answer is lost.
func (k txKind) newLossyService(t *testing.T) (service, func(tag string, call func() error) error) {
	var doomed atomic.Pointer[string]
	pool := poolThrough(t, func(conn net.Conn) net.Conn { return lossyConn{conn, &doomed} })
	return k.newServiceOn(t, pool, pgstore.Options{}), func(tag string, call func() error) error {
		doomed.Store(&tag)
		err := call()
		require.Nil(t, doomed.Load(), "no answer was lost")
		return err
	}
}

func TestAClaimInDoubtDoesNotRunAndIsUndone(t *testing.T) {
	s, losing := withPgx.newLossyService(t)
	req := request("k")
	req.TakeOver = true
	do := func() error {
		_, _, err := idemkv.Do(t.Context(), s, req, func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
			t.Error("the effect ran")
			return paid, nil
		})
		return err
	}
	require.ErrorIs(t, losing("INSERT 0 1", do), idemkv.ErrUnavailable)
	eventually(t, "the claim is undone", func() bool { return s.state("k") == idemkv.StateFree })

	owner := s.acquire(req)
	require.NoError(t, s.Abandon(t.Context(), owner))
	require.ErrorIs(t, losing("UPDATE 1", do), idemkv.ErrUnavailable)
	eventually(t, "the take-over is undone", func() bool { return s.state("k") != idemkv.StateInFlight })
	require.NoError(t, s.Complete(t.Context(), owner, paid))
}

func TestAnUpdateInDoubtIsConfirmed(t *testing.T) {
	ctx := t.Context()
	s, losing := withPgx.newLossyService(t)
	tok := s.acquire(request("k"))
	require.NoError(t, losing("UPDATE 1", func() error { return s.Complete(ctx, tok, paid) }))
	require.Equal(t, idemkv.StateCompleted, s.state("k"))
	stats, err := s.Stats(ctx)
	require.NoError(t, err)
	require.EqualValues(t, 1, stats.Completions)

	tok = s.acquire(request("released"))
	err = losing("DELETE 1", func() error { return s.Release(ctx, tok) })
	require.ErrorIs(t, err, idemkv.ErrUnavailable)
	require.NotErrorIs(t, err, idemkv.ErrStale)
}

func TestDoTxInDoubtIsReplayed(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		s, losing := k.newLossyService(t)
		s.withLedger()
		do := func() error {
			_, _, err := s.doTx(t.Context(), request("k"), func(ctx context.Context, tx anyTx) (idemkv.Result, error) {
				return paid, s.book(ctx, tx)
			})
			return err
		}
		require.ErrorIs(t, losing("COMMIT", do), idemkv.ErrUnavailable)
		require.NoError(t, do())
		require.Equal(t, 1, s.entries())
	})
}

// lazyCommits makes a crash lose the latest commits, unless the store sees to them.
var lazyCommits = []string{"synchronous_commit=off", "wal_writer_delay=10s"}

func TestCrashLosesNothingAndAnUpdateRidesItOut(t *testing.T) {
	ctx, server := t.Context(), pgtest.Start(t, lazyCommits...)
	s := newServiceOn(t, server.Pool(t, 2), pgstore.Options{Timeout: time.Minute})
	tok := s.acquire(request("k"))
	server.Crash()

	_, err := s.Claim(ctx, request("new"))
	require.ErrorIs(t, err, idemkv.ErrUnavailable)
	_, err = s.Get(ctx, scope, "new")
	require.ErrorIs(t, err, idemkv.ErrUnavailable)
	completed := inBackground(func() error { return s.Complete(ctx, tok, paid) })
	server.Resume(t)
	require.NoError(t, <-completed)
	require.Equal(t, idemkv.StateCompleted, s.state("k"))
}

func TestAClaimThatTheStandbyLacksIsNotAcquired(t *testing.T) {
	primary := pgtest.Start(t, "synchronous_commit=local")
	standby := primary.Standby(t)
	s := newServiceOn(t, primary.Pool(t, 2), pgstore.Options{Timeout: 2 * time.Second})
	_, err := pgstore.Open(t.Context(), standby.Pool(t, 1), pgstore.Options{Schema: s.schema})
	require.ErrorContains(t, err, "standby")

	standby.Crash()
	claimed := inBackground(func() error {
		_, err := s.Claim(t.Context(), request("k"))
		return err
	})
	eventually(t, "the commit's wait is cancelled", func() bool {
		require.Empty(t, claimed, "the claim did not wait for the standby")
		return s.count("(SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep') waiting") > 0
	})
	require.ErrorIs(t, <-claimed, idemkv.ErrUnavailable)
	primary.Crash() // so that Close need not wait for the standby too
}

func TestAHungDatabaseHangsNoCall(t *testing.T) {
	s := newService(t, pgstore.Options{Timeout: time.Second}).withLedger()
	err := s.begin().Exec(t.Context(), "LOCK TABLE "+s.schema+".idemkv_records")
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err = s.Claim(ctx, request("impatient"))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	_, err = s.Claim(t.Context(), request("patient"))
	require.ErrorIs(t, err, idemkv.ErrUnavailable)
}

func TestErrorsDoNotQuoteTheRow(t *testing.T) {
	s := newService(t, pgstore.Options{})
	s.exec("ALTER TABLE " + s.schema + ".idemkv_records ADD CHECK (attempt = 0)")
	_, err := s.Claim(t.Context(), request("secret"))
	require.ErrorIs(t, err, idemkv.ErrUnavailable)
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	require.True(t, ok)
	require.NotContains(t, fmt.Sprintf("%v %#v", err, *pgErr), fmt.Sprintf("%x", "secret"))
}

func TestADamagedRowIsAnErrorAndNotANewKey(t *testing.T) {
	s := newService(t, pgstore.Options{})
	s.acquire(request("k"))
	s.exec("UPDATE " + s.schema + ".idemkv_records SET state = 0")
	_, err := s.Claim(t.Context(), request("k"))
	require.ErrorIs(t, err, idemkv.ErrDamaged)
}

func TestPreparedStatementsBehindPgBouncerGetAdvice(t *testing.T) {
	pool := pgtest.Pool(t, pgtest.Shared(t).Bouncer(t, 1))
	s := newServiceOn(t, pool, pgstore.Options{})
	second, err := pgstore.Open(t.Context(), pool, pgstore.Options{Schema: s.schema})
	if err == nil {
		require.NoError(t, second.Close())
		t.Skip("this PgBouncer supports prepared statements")
	}
	require.ErrorContains(t, err, "default_query_exec_mode=cache_describe")
}

func TestACancelledClaimIsHeardOutAndUndone(t *testing.T) {
	s := newService(t, pgstore.Options{Timeout: time.Minute}).withLedger()
	s.acquire(request("prepares the statement"))
	tx := s.begin()
	err := tx.Exec(t.Context(), "LOCK TABLE "+s.schema+".idemkv_records")
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	claimed := inBackground(func() error {
		_, err := s.Claim(ctx, request("k"))
		return err
	})
	eventually(t, "the claim is at the server", func() bool {
		return s.count("pg_locks WHERE NOT granted AND relation = '"+s.schema+".idemkv_records'::regclass") == 1
	})
	cancel()
	require.ErrorIs(t, <-claimed, context.Canceled)

	require.NoError(t, tx.Rollback(t.Context()))
	require.Equal(t, idemkv.StateFree, s.state("k"))
	stats, err := s.Stats(t.Context())
	require.NoError(t, err)
	require.EqualValues(t, 3, stats.Writes, "the first claim, the cancelled one and its undoing")
}
