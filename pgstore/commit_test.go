package pgstore_test

import (
	"context"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

// hangUpAtCommit cancels a context just after COMMIT was sent.
type hangUpAtCommit struct {
	net.Conn
	cancel func()
}

func (c hangUpAtCommit) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if len(p) == 12 && strings.HasSuffix(string(p), "commit\x00") {
		c.cancel()
		time.Sleep(50 * time.Millisecond)
	}
	return n, err
}

func TestDoTxCancelledDuringItsCommitSaysThatItCommitted(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		s := k.newService(t, pgstore.Options{}).withLedger()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		pool := poolThrough(t, func(conn net.Conn) net.Conn { return hangUpAtCommit{conn, cancel} })
		r := k.newServiceOn(t, pool, pgstore.Options{Schema: s.schema})
		_, _, err := r.doTx(ctx, request("k"), func(ctx context.Context, tx anyTx) (idemkv.Result, error) {
			return paid, s.book(ctx, tx)
		})
		require.NoError(t, err)
		require.Equal(t, idemkv.StateCompleted, s.state("k"))
	})
}

func TestWhatTheStandbyLacksIsNotAcknowledgedByARetry(t *testing.T) {
	t.Parallel()
	eachKind(t, func(t *testing.T, k txKind) {
		t.Parallel()
		primary := pgtest.Start(t)
		standby := primary.Standby(t)
		s := k.newServiceOn(t, primary.Pool(t, 2), pgstore.Options{Timeout: time.Second, Lease: time.Second}).withLedger()
		tok := s.acquire(request("plain"))
		standby.Crash()
		for key, settle := range map[string]func() error{
			"plain": func() error { return s.Complete(t.Context(), tok, paid) },
			"tx": func() error {
				_, _, err := s.doTx(t.Context(), request("tx"), func(ctx context.Context, tx anyTx) (idemkv.Result, error) {
					return paid, s.book(ctx, tx)
				})
				return err
			},
		} {
			require.ErrorIs(t, settle(), idemkv.ErrUnavailable)
			require.Eventually(t, func() bool { return s.state(key) == idemkv.StateCompleted }, time.Minute, 10*time.Millisecond, "the primary shows it")
			require.ErrorIs(t, settle(), idemkv.ErrUnavailable, key)
		}
	})
}
