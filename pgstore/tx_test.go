package pgstore_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

func (s service) withLedger() service {
	s.exec("CREATE TABLE " + s.schema + ".ledger (amount integer)")
	return s
}

func (s service) entries() int { return s.count(s.schema + ".ledger") }

func (s service) book(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, "INSERT INTO "+s.schema+".ledger VALUES (100)")
	return err
}

// begin starts a transaction that has made the business write.
func (s service) begin() pgx.Tx {
	s.t.Helper()
	tx, err := s.pool.Begin(s.t.Context())
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	require.NoError(s.t, s.book(s.t.Context(), tx))
	return tx
}

func TestUpdateTxCommitsWithTheBusinessWriteOrNotAtAll(t *testing.T) {
	ctx, s := t.Context(), newService(t, pgstore.Options{}).withLedger()
	tok := s.acquire(request("k"))
	for _, commit := range []bool{false, true} {
		tx := s.begin()
		_, err := s.UpdateTx(ctx, tx, tok, complete)
		require.NoError(t, err)
		require.Equal(t, idemkv.StateInFlight, s.state("k"))
		require.Zero(t, s.entries())
		if !commit {
			require.NoError(t, tx.Rollback(ctx))
			continue
		}
		require.NoError(t, tx.Commit(ctx))
	}
	require.Equal(t, idemkv.StateCompleted, s.state("k"))
	require.Equal(t, 1, s.entries())
}

func TestUpdateTxRollsBackEvenIfItsErrorIsIgnored(t *testing.T) {
	ctx, s := t.Context(), newService(t, pgstore.Options{}).withLedger()
	req := request("taken")
	req.Lease, req.TakeOver = time.Microsecond, true
	taken, settled := s.acquire(req), s.acquire(request("settled"))
	s.replica().acquire(req)
	require.NoError(t, s.Complete(ctx, settled, paid))

	for want, tok := range map[error]idemkv.Token{idemkv.ErrStale: taken, idemkv.ErrSettled: settled, idemkv.ErrInvalid: {}} {
		tx := s.begin()
		_, err := s.UpdateTx(ctx, tx, tok, complete)
		require.ErrorIs(t, err, want)
		require.Error(t, tx.Commit(ctx))
	}
	require.Zero(t, s.entries())
}

func TestUpdateTxRacesWithATakeOver(t *testing.T) {
	ctx, s := t.Context(), newService(t, pgstore.Options{}).withLedger()
	other, committed := s.replica(), 0
	for i := range 60 {
		req := request(fmt.Sprint(i))
		req.Lease, req.TakeOver = time.Microsecond, true
		tok, tx := s.acquire(req), s.begin()
		takeOver := inBackground(func() error {
			_, err := other.Claim(ctx, req)
			return err
		})
		time.Sleep(time.Duration(i%3) * 300 * time.Microsecond)
		if _, err := s.UpdateTx(ctx, tx, tok, complete); err != nil {
			require.ErrorIs(t, err, idemkv.ErrStale)
			require.NoError(t, <-takeOver)
			continue
		}
		require.NoError(t, tx.Commit(ctx))
		require.ErrorIs(t, <-takeOver, idemkv.ErrCompleted)
		committed++
	}
	require.Equal(t, committed, s.entries())
}

// The function holds the pool's only connection, and then its record as well.
func TestDoRenewsAndOthersGoOnBesideAnOpenTransaction(t *testing.T) {
	s := newServiceOn(t, pgtest.Shared(t).Pool(t, 1), pgstore.Options{Connections: 2}).withLedger()
	req := request("k")
	req.Lease = 30 * time.Millisecond
	_, _, err := idemkv.Do(t.Context(), s, req, func(_ context.Context, a *idemkv.Attempt) (idemkv.Result, error) {
		tx := s.begin()
		eventually(t, "the lease is renewed", func() bool {
			stats, err := s.Stats(t.Context())
			return err == nil && stats.Renewals > 1
		})
		_, err := s.UpdateTx(t.Context(), tx, a.Token(), complete)
		require.NoError(t, err)

		req.TakeOver = true
		_, err = s.replica().Claim(t.Context(), req)
		require.ErrorIs(t, err, idemkv.ErrInFlight)
		s.serves("other")
		require.Zero(t, s.replica().count("pg_locks WHERE NOT granted"))
		return paid, tx.Commit(t.Context())
	})
	require.NoError(t, err)
	require.Equal(t, idemkv.StateCompleted, s.state("k"))
	require.Equal(t, 1, s.entries())
}

func TestARowLockedByHandFailsOnlyItsOwnUpdate(t *testing.T) {
	ctx, s := t.Context(), newService(t, pgstore.Options{Connections: 2, Timeout: 3 * time.Second}).withLedger()
	updates := make([]idemkv.TokenUpdate, 50)
	for i := range updates {
		updates[i] = idemkv.TokenUpdate{Token: s.acquire(request(fmt.Sprint(i))), Update: complete}
	}
	tx := s.begin()
	_, err := tx.Exec(ctx, "SELECT FROM "+s.schema+".idemkv_records WHERE key = '25' FOR UPDATE")
	require.NoError(t, err)
	for i, a := range s.UpdateBatch(ctx, updates) {
		if i == 25 {
			require.ErrorIs(t, a.Err, idemkv.ErrUnavailable)
		} else {
			require.NoError(t, a.Err)
		}
	}
	require.NoError(t, tx.Rollback(ctx))
	require.NoError(t, s.Complete(ctx, updates[25].Token, paid))
}

func TestHandlerSettlesInItsTransaction(t *testing.T) {
	first := newService(t, pgstore.Options{}).withLedger()
	serve := func(s service) string {
		guard, err := idemhttp.New(s, idemhttp.Options{Scope: func(*http.Request) string { return scope }})
		require.NoError(t, err)
		server := httptest.NewServer(guard(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			ctx := r.Context()
			res, err := idemhttp.Response{Status: http.StatusCreated, Header: http.Header{"Location": {"/charges/1"}}, Body: paid.Body}.Result()
			if err == nil {
				err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
					_, err := s.UpdateTx(ctx, tx, idemhttp.AttemptFrom(ctx).Token(), idemkv.Update{Kind: idemkv.Complete, Result: res})
					return errors.Join(err, s.book(ctx, tx))
				})
			}
			if err != nil {
				t.Error(err)
			}
			panic(http.ErrAbortHandler) // between the commit and the response
		})))
		t.Cleanup(server.Close)
		return server.URL
	}
	post := func(url string) (resp *http.Response, body []byte, err error) {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url+"/charges", strings.NewReader("100"))
		require.NoError(t, err)
		req.Header.Set(idemhttp.HeaderKey, "k")
		if resp, err = http.DefaultClient.Do(req); err != nil {
			return nil, nil, err
		}
		defer resp.Body.Close()
		body, err = io.ReadAll(resp.Body)
		return resp, body, err
	}

	_, _, err := post(serve(first)) //nolint:bodyclose // post does
	require.Error(t, err)
	resp, body, err := post(serve(first.replica())) //nolint:bodyclose // post does
	require.NoError(t, err)
	require.True(t, idemhttp.Replayed(resp))
	require.Equal(t, "201 /charges/1 paid", fmt.Sprintf("%d %s %s", resp.StatusCode, resp.Header.Get("Location"), body))
	require.Equal(t, 1, first.entries())
}

func TestDoTxRunsOnceAcrossReplicas(t *testing.T) {
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead} {
		first := newService(t, pgstore.Options{}).withLedger()
		replicas := []service{first, first.replica()}
		const keys, duplicates = 10, 12
		var replays atomic.Int64
		require.NoError(t, together(keys*duplicates, func(i int) error {
			req := request(fmt.Sprint(i / duplicates))
			req.Wait = time.Minute
			res, replayed, err := replicas[i%2].DoTx(t.Context(), req, pgx.TxOptions{IsoLevel: level}, func(ctx context.Context, tx *pgstore.Tx) (idemkv.Result, error) {
				return paid, first.book(ctx, tx)
			})
			if replayed && string(res.Body) == "paid" {
				replays.Add(1)
			}
			return err
		}))
		require.Equal(t, keys, first.entries())
		require.EqualValues(t, keys*(duplicates-1), replays.Load())
	}
}

func TestDoTxUnderItsOwnKeyPointsToUpdateTx(t *testing.T) {
	s, other := newService(t, pgstore.Options{}), newService(t, pgstore.Options{})
	pay := func(context.Context, *pgstore.Tx) (idemkv.Result, error) { return paid, nil }
	_, _, err := idemkv.Do(t.Context(), s, request("k"), func(ctx context.Context, _ *idemkv.Attempt) (idemkv.Result, error) {
		_, _, err := s.DoTx(ctx, request("k"), pgx.TxOptions{}, pay)
		require.ErrorIs(t, err, idemkv.ErrInvalid)
		require.ErrorContains(t, err, "UpdateTx")
		res, _, err := other.DoTx(ctx, request("k"), pgx.TxOptions{}, pay)
		return res, err
	})
	require.NoError(t, err, "the same key in another store is another record")
}

func TestDoTxLeavesNothingBehindUnlessItSettles(t *testing.T) {
	s := newService(t, pgstore.Options{MaxResultBytes: 10}).withLedger()
	do := func(key string, then func(context.Context, *pgstore.Tx) (idemkv.Result, error)) (idemkv.Result, bool, error) {
		return s.DoTx(t.Context(), request(key), pgx.TxOptions{}, func(ctx context.Context, tx *pgstore.Tx) (idemkv.Result, error) {
			require.NoError(t, s.book(ctx, tx))
			return then(ctx, tx)
		})
	}
	decline := func(_ context.Context, tx *pgstore.Tx) (idemkv.Result, error) {
		return idemkv.Result{Body: []byte("declined")}, tx.Fail(errDeclined)
	}
	errNested, errHeld := errors.New("nested"), errors.New("held")
	for want, then := range map[error]func(context.Context, *pgstore.Tx) (idemkv.Result, error){
		errDeclined:       func(context.Context, *pgstore.Tx) (idemkv.Result, error) { return paid, errDeclined },
		idemkv.ErrInvalid: func(ctx context.Context, tx *pgstore.Tx) (idemkv.Result, error) { return paid, tx.Commit(ctx) },
		idemkv.ErrTooLarge: func(context.Context, *pgstore.Tx) (idemkv.Result, error) {
			return idemkv.Result{Body: make([]byte, 11)}, nil
		},
		errNested: func(context.Context, *pgstore.Tx) (idemkv.Result, error) {
			res, _, err := do("nested", decline)
			require.ErrorIs(t, err, idemkv.ErrFailed)
			return res, fmt.Errorf("%w: %w", errNested, err)
		},
		context.DeadlineExceeded: func(_ context.Context, tx *pgstore.Tx) (idemkv.Result, error) {
			return paid, errors.Join(tx.Fail(errDeclined), context.DeadlineExceeded)
		},
		errHeld: func(ctx context.Context, _ *pgstore.Tx) (idemkv.Result, error) {
			s.serves("other")
			_, err := s.Claim(ctx, request("k"))
			require.ErrorIs(t, err, idemkv.ErrInFlight)
			return paid, errHeld
		},
	} {
		_, _, err := do("k", then)
		require.NotErrorIs(t, err, idemkv.ErrFailed)
		require.ErrorIs(t, err, want)
		require.Equal(t, idemkv.StateFree, s.state("k"))
	}
	require.Panics(t, func() { _, _, _ = do("k", nil) })

	res, replayed, err := do("nested", nil)
	require.ErrorIs(t, err, idemkv.ErrFailed)
	require.True(t, replayed)
	require.Equal(t, "declined", string(res.Body))
	require.Zero(t, s.entries())
	require.Zero(t, s.pool.Stat().AcquiredConns())
}

// afterCommit is a pgx.QueryTracer that calls itself when a transaction has committed.
type afterCommit func()

func (afterCommit) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func (f afterCommit) TraceQueryEnd(_ context.Context, _ *pgx.Conn, data pgx.TraceQueryEndData) {
	if data.CommandTag.String() == "COMMIT" {
		f()
	}
}

func TestDoTxNoticesThatAFailoverTookItsCommitBack(t *testing.T) {
	admin := newService(t, pgstore.Options{})
	config := admin.pool.Config()
	config.ConnConfig.Tracer = afterCommit(func() { admin.exec("DELETE FROM " + admin.schema + ".idemkv_records") })
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	require.ErrorIs(t, newServiceOn(t, pool, pgstore.Options{Schema: admin.schema}).payInTx("k"), idemkv.ErrUnavailable)
}

func TestShutdownWaitsForDoTx(t *testing.T) {
	s := newService(t, pgstore.Options{})
	var stopped <-chan error
	_, _, err := s.DoTx(t.Context(), request("k"), pgx.TxOptions{}, func(context.Context, *pgstore.Tx) (idemkv.Result, error) {
		stopped = inBackground(func() error { return s.Shutdown(t.Context()) })
		eventually(t, "it is shutting down", func() bool { return s.Health() != nil })
		require.ErrorIs(t, s.payInTx("other"), idemkv.ErrClosed)
		return paid, nil
	})
	require.NoError(t, err)
	require.NoError(t, <-stopped)
}
