package pgstore_test

import (
	"context"
	"database/sql"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

func TestTheFunctionCannotCommitAClaimWithoutItsResult(t *testing.T) {
	s := withSQL.newService(t, pgstore.Options{}).withLedger()
	_, _, err := s.doTx(t.Context(), request("k"), func(ctx context.Context, tx anyTx) (idemkv.Result, error) {
		require.NoError(t, s.book(ctx, tx))
		require.ErrorContains(t, tx.Commit(ctx), "must not commit")
		return paid, nil
	})
	require.ErrorIs(t, err, idemkv.ErrInvalid)
	require.Equal(t, idemkv.StateFree, s.state("k"))
	require.Zero(t, s.entries())
}

func TestATransactionThatEndsWithItsContextSettlesNothing(t *testing.T) {
	s := withSQL.newServiceOn(t, pgtest.Shared(t).Pool(t, 1), pgstore.Options{}).withLedger()
	tok := s.acquire(request("k"))
	for _, endsFirst := range []bool{true, false} {
		ctx, cancel := context.WithCancel(t.Context())
		tx, err := s.beginTx(ctx)
		require.NoError(t, err)
		require.NoError(t, s.book(ctx, tx))
		if endsFirst {
			cancel()
			eventually(t, "database/sql has rolled back", func() bool { return s.connectionsInUse() == 0 })
		}
		_, err = s.updateTx(t.Context(), tx, tok, complete)
		require.Equal(t, endsFirst, err != nil)
		cancel()
		require.Error(t, tx.Commit(ctx))
		require.Equal(t, idemkv.StateInFlight, s.state("k"))
	}
	require.Zero(t, s.entries())
	require.NoError(t, s.Complete(t.Context(), tok, paid), "the token is still good")
}

func TestDoSQLTxGivesUpOnAnExhaustedPool(t *testing.T) {
	s := withSQL.newServiceOn(t, pgtest.Shared(t).Pool(t, 1), pgstore.Options{Timeout: time.Second}).withLedger()
	tx := s.begin()
	require.ErrorIs(t, s.payInTx("k"), idemkv.ErrUnavailable)
	require.NoError(t, tx.Rollback(t.Context()))
	require.NoError(t, s.payInTx("k"))
}

// In the modes exec and simple_protocol, all values travel as text.
func TestSQLTransactionsUnderUnusualSettings(t *testing.T) {
	url := databaseWith(t, "bytea_output = escape", "DateStyle = 'SQL, DMY'", "IntervalStyle = sql_standard",
		"TimeZone = 'Asia/Kathmandu'", "search_path = ''", "default_transaction_isolation = serializable")
	for _, mode := range []string{"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			ctx, pool := t.Context(), pgtest.Pool(t, url+"&default_query_exec_mode="+mode)
			s := withSQL.newServiceOn(t, pool, pgstore.Options{Now: func() time.Time { return time.Unix(2e9, 1000) }})
			s.runsEachStatement()

			// A replica does not remember the row, so its transaction has to read all of it.
			req := request("\x00\xff\\")
			req.RequestID, req.Reference, req.TakeOver = "first\x00", "'\\", true
			require.NoError(t, s.Abandon(ctx, s.acquire(req)))
			req.RequestID = "second\xff"
			tok, replica := s.acquire(req), withSQL.newServiceOn(t, pool, pgstore.Options{Schema: s.schema})
			var want idemkv.Record
			require.NoError(t, replica.inTx(ctx, func(tx anyTx) (err error) {
				want, err = replica.updateTx(ctx, tx, tok, complete)
				return err
			}))
			got, err := replica.Get(ctx, scope, req.Key)
			require.NoError(t, err)
			require.Equal(t, want, got)
			require.Equal(t, []string{"first\x00", "second\xff"}, got.RequestIDs)
		})
	}
}

func TestOpenWithoutAPool(t *testing.T) {
	ctx, url := t.Context(), databaseWith(t)
	byName, err := sql.Open("pgx", url)
	require.NoError(t, err)
	for name, db := range map[string]*sql.DB{
		"DSN": stdlib.OpenDB2(url, stdlib.Options2{}), "sql.Open": byName,
		"OpenDB2": stdlib.OpenDB2(url, stdlib.Options2{}), "OpenDBFromPool": stdlib.OpenDBFromPool(pgtest.Pool(t, url)),
	} {
		t.Run(name, func(t *testing.T) {
			defer db.Close()
			db.SetMaxOpenConns(1)
			open := func() (*pgstore.Store, error) { return pgstore.OpenDB(ctx, db, pgstore.Options{Schema: name}) }
			if name == "DSN" {
				open = func() (*pgstore.Store, error) { return pgstore.OpenDSN(ctx, url, pgstore.Options{Schema: name}) }
			}
			store, err := open()
			require.NoError(t, err)
			require.NoError(t, service{Store: store, t: t, db: db}.payInTx("sql"))
			require.NoError(t, service{Store: store, t: t}.payInTx("pgx"))
			require.NoError(t, store.Close())
			require.NoError(t, db.PingContext(ctx), "the store leaves db open")
		})
	}
}

func TestAStoreClosesThePoolThatItMade(t *testing.T) {
	admin := service{t: t, pool: pgtest.Shared(t).Pool(t, 1)}
	store, err := pgstore.OpenDSN(t.Context(), pgtest.Shared(t).URL()+"&application_name=own_pool", pgstore.Options{Schema: newSchema()})
	require.NoError(t, err)
	require.NoError(t, service{Store: store, t: t}.payInTx("k"))
	require.NoError(t, store.Close())
	eventually(t, "no connection is left", func() bool { return admin.count("pg_stat_activity WHERE application_name = 'own_pool'") == 0 })
}

func TestBadArgumentsForDatabaseSQL(t *testing.T) {
	ctx, s := t.Context(), newService(t, pgstore.Options{})
	_, err := pgstore.OpenDSN(ctx, "port=none password=secret", pgstore.Options{})
	require.ErrorIs(t, err, idemkv.ErrInvalid)
	require.NotContains(t, err.Error(), "secret")
	_, err = pgstore.OpenDB(ctx, nil, pgstore.Options{})
	require.ErrorIs(t, err, idemkv.ErrInvalid)
	_, _, err = s.DoSQLTx(ctx, nil, request("k"), nil, nil)
	require.ErrorIs(t, err, idemkv.ErrInvalid)
	for _, tx := range []pgstore.SQLTransaction{nil, (*sql.Tx)(nil)} {
		_, err = s.UpdateSQLTx(ctx, tx, idemkv.Token{}, complete)
		require.ErrorIs(t, err, idemkv.ErrInvalid)
	}
}
