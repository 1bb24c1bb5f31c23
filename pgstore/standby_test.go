package pgstore_test

import (
	"errors"
	"testing"
	"time"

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
	opts := pgstore.Options{Schema: newSchema(), Timeout: time.Second}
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
