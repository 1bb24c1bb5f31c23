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
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

func (s service) withLedger() service {
	s.exec("CREATE TABLE " + s.schema + ".ledger (amount integer)")
	return s
}

func (s service) entries() int { return s.count(s.schema + ".ledger") }

func (s service) book(ctx context.Context, tx anyTx) error {
	return tx.Exec(ctx, "INSERT INTO "+s.schema+".ledger VALUES (100)")
}

// begin starts a transaction that has made the business write.
func (s service) begin() anyTx {
	s.t.Helper()
	tx, err := s.beginTx(s.t.Context())
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	require.NoError(s.t, s.book(s.t.Context(), tx))
	return tx
}

func TestUpdateTxCommitsWithTheBusinessWriteOrNotAtAll(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		ctx, s := t.Context(), k.newService(t, pgstore.Options{}).withLedger()
		tok := s.acquire(request("k"))
		for _, commit := range []bool{false, true} {
			tx := s.begin()
			_, err := s.updateTx(ctx, tx, tok, complete)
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
	})
}

func TestUpdateTxRollsBackEvenIfItsErrorIsIgnored(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		ctx, s := t.Context(), k.newService(t, pgstore.Options{}).withLedger()
		req := request("taken")
		req.Lease, req.TakeOver = time.Microsecond, true
		taken, settled := s.acquire(req), s.acquire(request("settled"))
		s.replica().acquire(req)
		require.NoError(t, s.Complete(ctx, settled, paid))

		for want, tok := range map[error]idemkv.Token{idemkv.ErrStale: taken, idemkv.ErrSettled: settled, idemkv.ErrInvalid: {}} {
			tx := s.begin()
			_, err := s.updateTx(ctx, tx, tok, complete)
			require.ErrorIs(t, err, want)
			require.Error(t, tx.Commit(ctx))
		}
		require.Zero(t, s.entries())
	})
}

func TestUpdateTxRacesWithATakeOver(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		ctx, s := t.Context(), k.newService(t, pgstore.Options{}).withLedger()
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
			if _, err := s.updateTx(ctx, tx, tok, complete); err != nil {
				require.ErrorIs(t, err, idemkv.ErrStale)
				require.NoError(t, <-takeOver)
				continue
			}
			require.NoError(t, tx.Commit(ctx))
			require.ErrorIs(t, <-takeOver, idemkv.ErrCompleted)
			committed++
		}
		require.Equal(t, committed, s.entries())
	})
}

// The function holds the pool's only connection, and then its record as well.
func TestDoRenewsAndOthersGoOnBesideAnOpenTransaction(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		s := k.newServiceOn(t, pgtest.Shared(t).Pool(t, 1), pgstore.Options{Connections: 2}).withLedger()
		req := request("k")
		req.Lease = 30 * time.Millisecond
		_, _, err := idemkv.Do(t.Context(), s, req, func(_ context.Context, a *idemkv.Attempt) (idemkv.Result, error) {
			tx := s.begin()
			eventually(t, "the lease is renewed", func() bool {
				stats, err := s.Stats(t.Context())
				return err == nil && stats.Renewals > 1
			})
			_, err := s.updateTx(t.Context(), tx, a.Token(), complete)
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
	})
}

func TestARowLockedByHandFailsOnlyItsOwnUpdate(t *testing.T) {
	ctx, s := t.Context(), newService(t, pgstore.Options{Connections: 2, Timeout: 3 * time.Second}).withLedger()
	updates := make([]idemkv.TokenUpdate, 50)
	for i := range updates {
		updates[i] = idemkv.TokenUpdate{Token: s.acquire(request(fmt.Sprint(i))), Update: complete}
	}
	tx := s.begin()
	require.NoError(t, tx.Exec(ctx, "SELECT FROM "+s.schema+".idemkv_records WHERE key = '25' FOR UPDATE"))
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
	eachKind(t, func(t *testing.T, k txKind) {
		first := k.newService(t, pgstore.Options{}).withLedger()
		serve := func(s service) string {
			guard, err := idemhttp.New(s, idemhttp.Options{Scope: func(*http.Request) string { return scope }})
			require.NoError(t, err)
			server := httptest.NewServer(guard(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				ctx := r.Context()
				res, err := idemhttp.Response{Status: http.StatusCreated, Header: http.Header{"Location": {"/charges/1"}}, Body: paid.Body}.Result()
				if err == nil {
					err = s.inTx(ctx, func(tx anyTx) error {
						_, err := s.updateTx(ctx, tx, idemhttp.AttemptFrom(ctx).Token(), idemkv.Update{Kind: idemkv.Complete, Result: res})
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
	})
}

func TestDoTxRunsOnceAcrossReplicas(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead} {
			first := k.newService(t, pgstore.Options{}).withLedger()
			replicas := []service{first, first.replica()}
			const keys, duplicates = 10, 12
			var replays atomic.Int64
			require.NoError(t, together(keys*duplicates, func(i int) error {
				req := request(fmt.Sprint(i / duplicates))
				req.Wait = time.Minute
				res, replayed, err := replicas[i%2].doTxAt(t.Context(), req, level, func(ctx context.Context, tx anyTx) (idemkv.Result, error) {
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
	})
}

func TestDoTxUnderItsOwnKeyPointsToUpdateTx(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		s, other := k.newService(t, pgstore.Options{}), k.newService(t, pgstore.Options{})
		pay := func(context.Context, anyTx) (idemkv.Result, error) { return paid, nil }
		_, _, err := idemkv.Do(t.Context(), s, request("k"), func(ctx context.Context, _ *idemkv.Attempt) (idemkv.Result, error) {
			_, _, err := s.doTx(ctx, request("k"), pay)
			require.ErrorIs(t, err, idemkv.ErrInvalid)
			require.ErrorContains(t, err, "UpdateTx")
			res, _, err := other.doTx(ctx, request("k"), pay)
			return res, err
		})
		require.NoError(t, err, "the same key in another store is another record")
	})
}

func TestDoTxLeavesNothingBehindUnlessItSettles(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		s := k.newService(t, pgstore.Options{MaxResultBytes: 10}).withLedger()
		do := func(key string, then func(context.Context, anyTx) (idemkv.Result, error)) (idemkv.Result, bool, error) {
			return s.doTx(t.Context(), request(key), func(ctx context.Context, tx anyTx) (idemkv.Result, error) {
				require.NoError(t, s.book(ctx, tx))
				return then(ctx, tx)
			})
		}
		decline := func(_ context.Context, tx anyTx) (idemkv.Result, error) {
			return idemkv.Result{Body: []byte("declined")}, tx.Fail(errDeclined)
		}
		errNested, errHeld := errors.New("nested"), errors.New("held")
		for want, then := range map[error]func(context.Context, anyTx) (idemkv.Result, error){
			errDeclined: func(context.Context, anyTx) (idemkv.Result, error) { return paid, errDeclined },
			idemkv.ErrInvalid: func(ctx context.Context, tx anyTx) (idemkv.Result, error) {
				_ = tx.Commit(ctx)
				return paid, nil
			},
			idemkv.ErrTooLarge: func(context.Context, anyTx) (idemkv.Result, error) {
				return idemkv.Result{Body: make([]byte, 11)}, nil
			},
			errNested: func(context.Context, anyTx) (idemkv.Result, error) {
				res, _, err := do("nested", decline)
				require.ErrorIs(t, err, idemkv.ErrFailed)
				return res, fmt.Errorf("%w: %w", errNested, err)
			},
			context.DeadlineExceeded: func(_ context.Context, tx anyTx) (idemkv.Result, error) {
				return paid, errors.Join(tx.Fail(errDeclined), context.DeadlineExceeded)
			},
			errHeld: func(ctx context.Context, _ anyTx) (idemkv.Result, error) {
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
		require.Zero(t, s.connectionsInUse())
	})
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
	eachKind(t, func(t *testing.T, k txKind) {
		admin := k.newService(t, pgstore.Options{})
		config := admin.pool.Config()
		config.ConnConfig.Tracer = afterCommit(func() { admin.exec("DELETE FROM " + admin.schema + ".idemkv_records") })
		pool, err := pgxpool.NewWithConfig(t.Context(), config)
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		require.ErrorIs(t, k.newServiceOn(t, pool, pgstore.Options{Schema: admin.schema}).payInTx("k"), idemkv.ErrUnavailable)
	})
}

func TestShutdownWaitsForDoTx(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		s := k.newService(t, pgstore.Options{})
		var stopped <-chan error
		_, _, err := s.doTx(t.Context(), request("k"), func(context.Context, anyTx) (idemkv.Result, error) {
			stopped = inBackground(func() error { return s.Shutdown(t.Context()) })
			eventually(t, "it is shutting down", func() bool { return s.Health() != nil })
			require.ErrorIs(t, s.payInTx("other"), idemkv.ErrClosed)
			return paid, nil
		})
		require.NoError(t, err)
		require.NoError(t, <-stopped)
	})
}

// The other database has a store of the same name, in which the paid key is new.
func TestATransactionOnAnotherDatabaseIsRefused(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		ctx, s := t.Context(), k.newService(t, pgstore.Options{})
		other := k.newServiceOn(t, pgtest.Pool(t, databaseWith(t)), pgstore.Options{Schema: s.schema}).withLedger()
		tx := other.begin()
		_, err := s.updateTx(ctx, tx, s.acquire(request("k")), complete)
		require.ErrorIs(t, err, idemkv.ErrUnavailable)
		require.ErrorContains(t, err, "another database")
		require.Error(t, tx.Commit(ctx))

		if k == withSQL { // DoTx has no pool but the store's
			s.db = other.db
			_, _, err = s.doTx(ctx, request("new"), func(context.Context, anyTx) (idemkv.Result, error) {
				t.Error("the function ran")
				return paid, nil
			})
			require.ErrorContains(t, err, "another database")
		}
		require.Zero(t, other.entries())
		require.Zero(t, other.count(s.schema+".idemkv_records"))
	})
}

// The transaction takes PgBouncer's only server connection, so the store cannot ask anything meanwhile.
func TestTransactionsGoOnAfterARestartBehindPgBouncer(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	s := withSQL.newServiceOn(t, pgtest.Pool(t, server.Bouncer(t, 1)+"&default_query_exec_mode=cache_describe"), pgstore.Options{}).withLedger()
	require.NoError(t, s.payInTx("before"))
	server.Crash()
	server.Resume(t)
	eventually(t, "a transaction commits", func() bool { return s.payInTx("after") == nil })
}

// A crash right after the commits would lose them, had the store left synchronous_commit off.
func TestTransactionsSurviveACrashAndGoOnAfterIt(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t, lazyCommits...)
	eachKind(t, func(t *testing.T, k txKind) {
		ctx, s := t.Context(), k.newServiceOn(t, server.Pool(t, 1), pgstore.Options{}).withLedger()
		tok := s.acquire(request("update"))
		for key, settle := range map[string]func() error{
			"do": func() error { return s.payInTx("do") },
			"update": func() error {
				return s.inTx(ctx, func(tx anyTx) error { _, err := s.updateTx(ctx, tx, tok, complete); return err })
			},
		} {
			eventually(t, "the pools have reconnected", func() bool { return settle() == nil })
			server.Crash()
			server.Resume(t)
			require.Equal(t, idemkv.StateCompleted, newServiceOn(t, server.Pool(t, 1), pgstore.Options{Schema: s.schema}).state(key))
		}
	})
}

func TestDoTxWhoseContextEndsLeavesNothingBehind(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		s := k.newServiceOn(t, pgtest.Shared(t).Pool(t, 1), pgstore.Options{}).withLedger()
		ctx, cancel := context.WithCancel(t.Context())
		_, _, err := s.doTx(ctx, request("k"), func(ctx context.Context, tx anyTx) (idemkv.Result, error) {
			defer cancel()
			return paid, s.book(ctx, tx)
		})
		require.ErrorIs(t, err, context.Canceled)
		require.Equal(t, idemkv.StateFree, s.state("k"))
		require.Zero(t, s.entries())
		require.NoError(t, s.payInTx("k"), "the pool's only connection is free again")
	})
}

func TestDoTxRunsAtTheLevelAskedForAndSurvivesItsFunctionsSavepoints(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		s := k.newService(t, pgstore.Options{}).withLedger()
		for level := range sqlLevels {
			_, _, err := s.doTxAt(t.Context(), request(string(level)), level, func(ctx context.Context, tx anyTx) (idemkv.Result, error) {
				require.NoError(t, tx.Exec(ctx, "DO $$ BEGIN ASSERT current_setting('transaction_isolation') = '"+string(level)+"'; END $$"))
				require.NoError(t, errors.Join(s.book(ctx, tx), tx.Exec(ctx, "SAVEPOINT mine"), s.book(ctx, tx)))
				require.Error(t, tx.Exec(ctx, "SELECT 1/0"))
				return paid, tx.Fail(errDeclined)
			})
			require.ErrorIs(t, err, errDeclined)
			require.Equal(t, idemkv.StateFailed, s.state(string(level)))
		}
		require.Zero(t, s.entries())
	})
}

func TestUpdateTxAboveReadCommittedCanBeRetriedAfterARenewal(t *testing.T) {
	url := databaseWith(t, "default_transaction_isolation = 'repeatable read'")
	eachKind(t, func(t *testing.T, k txKind) {
		ctx, s := t.Context(), k.newServiceOn(t, pgtest.Pool(t, url), pgstore.Options{}).withLedger()
		tok, tx := s.acquire(request("k")), s.begin()
		_, err := s.Update(ctx, tok, idemkv.Update{Kind: idemkv.Renew})
		require.NoError(t, err)
		_, err = s.updateTx(ctx, tx, tok, complete)
		require.ErrorContains(t, err, "40001")

		tx = s.begin()
		_, err = s.updateTx(ctx, tx, tok, complete)
		require.NoError(t, errors.Join(err, tx.Commit(ctx)))
		require.Equal(t, 1, s.entries())
	})
}

func TestUpdateTxInTheLastStep(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		s, charges := k.newService(t, pgstore.Options{}).withLedger(), 0
		req := request("k")
		req.Resume = true
		do := func(beforeCommit error) (idemkv.Result, bool, error) {
			return idemkv.Do(t.Context(), s, req, func(ctx context.Context, a *idemkv.Attempt) (idemkv.Result, error) {
				if _, err := idem.Step(ctx, a, "charge", func(context.Context) (int, error) { charges++; return charges, nil }); err != nil {
					return idemkv.Result{}, err
				}
				// It is safe to repeat, because its commit would have completed the record.
				return idem.Step(ctx, a, "book", func(ctx context.Context) (idemkv.Result, error) {
					return paid, s.inTx(ctx, func(tx anyTx) error {
						require.NoError(t, s.book(ctx, tx))
						_, err := s.updateTx(ctx, tx, a.Token(), idemkv.Update{Kind: idemkv.Complete, Result: paid, AllSteps: true})
						return errors.Join(err, beforeCommit)
					})
				}, idem.SafeToRepeat())
			})
		}
		_, _, err := do(errDeclined)
		require.ErrorIs(t, err, idemkv.ErrIndeterminate)
		require.ErrorIs(t, err, errDeclined)
		for _, wantReplay := range []bool{false, true} {
			res, replayed, err := do(nil)
			require.NoError(t, err)
			require.Equal(t, paid, res)
			require.Equal(t, wantReplay, replayed)
		}
		require.Equal(t, 1, charges)
		require.Equal(t, 1, s.entries())
	})
}
