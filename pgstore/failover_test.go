package pgstore_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

// patient leaves no timeout that could end a wait on a silent connection for the store.
var patient = pgstore.Options{Timeout: time.Hour}

// finishes fails the test if work fails or hangs.
func finishes(t *testing.T, work <-chan error) {
	t.Helper()
	eventually(t, "the call returns", func() bool { return len(work) > 0 })
	require.NoError(t, <-work)
}

func (s service) find(q idemkv.Query) (found []idemkv.Record, _ error) {
	for rec, err := range s.Find(s.t.Context(), q) {
		if err != nil {
			return nil, err
		}
		found = append(found, rec)
	}
	return found, nil
}

func (s service) finds(key string) error {
	found, err := s.find(idemkv.Query{Key: key})
	if err == nil && len(found) != 1 {
		return fmt.Errorf("found %d records", len(found))
	}
	return err
}

func (s service) payInTx(key string) error {
	_, _, err := s.doTx(s.t.Context(), request(key), func(context.Context, anyTx) (idemkv.Result, error) { return paid, nil })
	return err
}

func TestAFailoverInWhichConnectionsGoSilent(t *testing.T) {
	t.Parallel()
	for name, gap := range map[string]time.Duration{"new ones work at once": 0, "new ones hang at first": 2 * time.Second} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			primary := pgtest.Start(t)
			standby, proxy := primary.Standby(t), primary.Proxy(t)
			s := newServiceOn(t, pgtest.Pool(t, proxy.URL()+"&pool_max_conns=1"), patient)
			s.serves("before")
			require.NoError(t, s.finds("before0"))
			require.NoError(t, s.payInTx("tx before"))
			var tokens []idemkv.Token
			for i := range 32 {
				tokens = append(tokens, s.acquire(request(fmt.Sprint(i))))
			}

			proxy.Switch(nil)
			primary.Crash()
			standby.Promote(t)
			outcomes := inBackground(func() error {
				return together(len(tokens), func(i int) error { return s.Complete(t.Context(), tokens[i], paid) })
			})
			search := inBackground(func() error { return s.finds("before0") })
			time.Sleep(gap)
			proxy.Switch(standby)

			finishes(t, outcomes)
			finishes(t, search)
			finishes(t, inBackground(func() error { return s.payInTx("tx after") }))
			s.serves("after")
			require.Equal(t, 234, s.count(s.schema+".idemkv_records WHERE result = 'paid'"))
		})
	}
}

func TestASilentHostIsPassedOverForTheNext(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"New", "New2"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			first, second := pgtest.Shared(t).Proxy(t), pgtest.Shared(t).Proxy(t)
			s := newServiceOn(t, poolMakers[kind].pool(t, "postgres://postgres@"+first.Address()+","+second.Address()+"/postgres?sslmode=disable"), patient)
			tok := s.acquire(request("k"))
			first.Switch(nil)
			finishes(t, inBackground(func() error { return s.Complete(t.Context(), tok, paid) }))
		})
	}
}

func TestAStandbyIsNeverAsked(t *testing.T) {
	t.Parallel()
	primary := pgtest.Start(t)
	standby := primary.Standby(t)
	for maker, newPool := range poolMakers {
		t.Run(maker, func(t *testing.T) {
			proxy := primary.Proxy(t)
			s := newServiceOn(t, newPool.pool(t, proxy.URL()), patient)
			proxy.Switch(standby)
			_, err := s.find(idemkv.Query{Key: "k"})
			require.ErrorIs(t, err, idemkv.ErrUnavailable)
			require.ErrorContains(t, err, "standby")

			both := "postgres://postgres@" + proxy.Address() + "," + primary.Proxy(t).Address() + "/postgres?sslmode=disable"
			newServiceOn(t, newPool.pool(t, both), patient).serves("k")
		})
	}
}

func TestASearchEndsIfNothingAnswers(t *testing.T) {
	t.Parallel()
	proxy := pgtest.Shared(t).Proxy(t)
	s := newServiceOn(t, pgtest.Pool(t, proxy.URL()), pgstore.Options{Timeout: 2 * time.Second})
	proxy.Switch(nil)
	search := inBackground(func() error { return s.finds("k") })
	eventually(t, "the search gives up", func() bool { return len(search) > 0 })
	require.ErrorIs(t, <-search, idemkv.ErrUnavailable)
}

// A claim is never repeated, so it fails if the store gives up on its connection.
func TestSlownessIsNotSilence(t *testing.T) {
	t.Parallel()
	for name, slowDown := range map[string]func(*testing.T, service, *pgtest.Proxy, *pgtest.Server) (speedUp func()){
		"a lock": func(t *testing.T, s service, _ *pgtest.Proxy, _ *pgtest.Server) func() {
			tx := s.withLedger().begin()
			err := tx.Exec(t.Context(), "LOCK TABLE "+s.schema+".idemkv_records")
			require.NoError(t, err)
			return func() { require.NoError(t, tx.Rollback(t.Context())) }
		},
		"the standby": func(t *testing.T, _ service, _ *pgtest.Proxy, primary *pgtest.Server) func() {
			standby := primary.Standby(t)
			standby.Crash()
			return func() { standby.Resume(t) }
		},
		"the network": func(_ *testing.T, _ service, proxy *pgtest.Proxy, _ *pgtest.Server) func() {
			proxy.Delay(3 * time.Second)
			return func() { proxy.Delay(0) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := pgtest.Start(t)
			proxy := server.Proxy(t)
			s := newServiceOn(t, pgtest.Pool(t, proxy.URL()), patient)
			s.acquire(request("old"))
			speedUp := slowDown(t, s, proxy, server)
			claim := inBackground(func() error { _, err := s.Claim(t.Context(), request("k")); return err })
			search := inBackground(func() error { return s.finds("old") })
			time.Sleep(4 * time.Second) // longer than the store takes to notice silence
			speedUp()
			finishes(t, claim)
			finishes(t, search)
		})
	}
}

func TestAnOutcomeIsTriedForAsLongAsItsLeaseHolds(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), pgtest.Start(t)
	opts := pgstore.Options{Schema: newSchema(), Timeout: time.Second, Lease: time.Second}
	s := newServiceOn(t, server.Pool(t, 1), opts)
	opts.Lease = time.Hour
	stranger, closing := newServiceOn(t, server.Pool(t, 1), opts), newServiceOn(t, server.Pool(t, 1), opts)
	long := func(key string) idemkv.Token {
		req := request(key)
		req.Lease = time.Hour
		return s.acquire(req)
	}
	plain, renewed, large, handedOver, closed := long("plain"), long("renewed"), long("large"), long("handed over"), long("closed")
	_, err := s.Update(ctx, large, idemkv.Update{Kind: idemkv.Renew, Checkpoint: make([]byte, 4096)})
	require.NoError(t, err)
	short := s.acquire(request("short"))

	server.Crash()
	_, err = s.Update(ctx, renewed, idemkv.Update{Kind: idemkv.Renew})
	require.ErrorIs(t, err, idemkv.ErrUnavailable)
	completing := func(s service, tok idemkv.Token) <-chan error {
		return inBackground(func() error { return s.Complete(ctx, tok, paid) })
	}
	outcomes := []<-chan error{completing(s, plain), completing(s, renewed), completing(s, large), completing(stranger, handedOver)}
	interrupted := completing(closing, closed)
	for range 2 { // each outlasts Timeout
		require.ErrorIs(t, s.Complete(ctx, short, paid), idemkv.ErrUnavailable)
	}
	require.NoError(t, closing.Close())
	require.Error(t, <-interrupted)

	server.Resume(t)
	for _, outcome := range outcomes {
		finishes(t, outcome)
	}
	require.Equal(t, len(outcomes), s.count(s.schema+".idemkv_records WHERE result = 'paid'"))
}

func TestHealthFollowsTheServerWithoutTraffic(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	s := newServiceOn(t, server.Pool(t, 1), pgstore.Options{})
	require.NoError(t, s.Health())
	server.Crash()
	_, err := s.Claim(t.Context(), request("k"))
	require.ErrorIs(t, err, idemkv.ErrUnavailable)
	require.ErrorIs(t, s.Health(), idemkv.ErrUnavailable)
	server.Resume(t)
	eventually(t, "it is healthy again", func() bool { return s.Health() == nil })
}

func TestDoTxGivesUpOnAPoolThatCannotConnect(t *testing.T) {
	t.Parallel()
	eachKind(t, func(t *testing.T, k txKind) {
		t.Parallel()
		proxy := pgtest.Start(t).Proxy(t)
		s := k.newServiceOn(t, pgtest.Pool(t, proxy.URL()), pgstore.Options{Timeout: time.Second})
		proxy.Switch(nil)
		require.ErrorIs(t, s.payInTx("k"), idemkv.ErrUnavailable)
	})
}
