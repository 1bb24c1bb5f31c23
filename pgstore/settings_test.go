package pgstore_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

// A poolMaker is one of pgx's ways of making a pool.
type poolMaker func(ctx context.Context, url string) (*pgxpool.Pool, error)

var poolMakers = map[string]poolMaker{
	"New": pgxpool.New,
	"New2": func(ctx context.Context, url string) (*pgxpool.Pool, error) {
		return pgxpool.New2(ctx, url, pgxpool.Options{})
	},
	"BeforeConnect": func(ctx context.Context, url string) (*pgxpool.Pool, error) {
		config, err := pgxpool.ParseConfig(url)
		if err != nil {
			return nil, err
		}
		template := config.ConnConfig.Copy()
		template.OnNotice = func(*pgconn.PgConn, *pgconn.Notice) {}
		config.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) error {
			*conn = *template.Copy()
			return nil
		}
		return pgxpool.NewWithConfig(ctx, config)
	},
}

func (newPool poolMaker) pool(t *testing.T, url string) *pgxpool.Pool {
	pool, err := newPool(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// databaseWith returns the connection string of a new database with those settings.
func databaseWith(t *testing.T, settings ...string) string {
	server, name := pgtest.Shared(t), newSchema()
	server.Exec(t, "CREATE DATABASE "+name)
	for _, setting := range settings {
		server.Exec(t, "ALTER DATABASE "+name+" SET "+setting)
	}
	return strings.Replace(server.URL(), "/postgres?", "/"+name+"?", 1)
}

func TestUnusualSettingsInEachQueryModeAndKindOfPool(t *testing.T) {
	url := databaseWith(t, "bytea_output = escape", "DateStyle = 'SQL, DMY'", "IntervalStyle = sql_standard",
		"TimeZone = 'Asia/Kathmandu'", "search_path = ''", "default_transaction_isolation = serializable",
		"client_encoding = LATIN1", "standard_conforming_strings = off", "array_nulls = off", "extra_float_digits = -15",
		"plan_cache_mode = force_generic_plan", "statement_timeout = '1min'")
	for maker, newPool := range poolMakers {
		for _, mode := range []string{
			"cache_statement", "cache_describe", "describe_exec", "simple_protocol", "exec&statement_cache_capacity=0&description_cache_capacity=0",
		} {
			t.Run(maker+"/"+mode, func(t *testing.T) {
				s := newServiceOn(t, newPool.pool(t, url+"&default_query_exec_mode="+mode), pgstore.Options{})
				s.runsEachStatement()
				require.NoError(t, s.payInTx("tx"))
			})
		}
	}
}

func TestEachKindOfPoolNoticesACancelledWait(t *testing.T) {
	t.Parallel()
	for maker, newPool := range poolMakers {
		t.Run(maker, func(t *testing.T) {
			primary := pgtest.Start(t, "synchronous_commit=local")
			s := withPgx.loseStandby(t, primary, newPool.pool(t, primary.URL()), time.Minute)
			claimed := inBackground(func() error { _, err := s.Claim(t.Context(), request("k")); return err })
			eventually(t, "the wait is cancelled", func() bool {
				s.count("(SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep') waiting")
				return len(claimed) > 0
			})
			require.ErrorIs(t, <-claimed, idemkv.ErrUnavailable)
		})
	}
}

func TestAPublicationOfAllTables(t *testing.T) {
	pool := pgtest.Pool(t, databaseWith(t))
	_, err := pool.Exec(t.Context(), "CREATE PUBLICATION everything FOR ALL TABLES")
	require.NoError(t, err)
	newServiceOn(t, pool, pgstore.Options{}).runsEachStatement()
	newServiceOn(t, pool, pgstore.Options{Now: time.Now}).runsEachStatement()
}

// A trigger sees the transactions in which the store writes.
func TestTheStoresOwnTransactionsAreReadCommitted(t *testing.T) {
	s := newServiceOn(t, pgtest.Pool(t, databaseWith(t, "default_transaction_isolation = serializable")), pgstore.Options{})
	s.exec(`CREATE FUNCTION check_level() RETURNS trigger LANGUAGE plpgsql AS
		$$ BEGIN ASSERT current_setting('transaction_isolation') = 'read committed'; RETURN NULL; END $$;
		CREATE TRIGGER check_level BEFORE INSERT OR UPDATE OR DELETE ON ` + s.schema + `.idemkv_records EXECUTE FUNCTION check_level()`)
	s.serves("k")
	_, err := s.Sweep(t.Context())
	require.NoError(t, err)
}

func TestTheServersTimeoutsStopNeitherASweepNorASearchNorOpen(t *testing.T) {
	t.Parallel()
	url := databaseWith(t, "statement_timeout = '1s'", "lock_timeout = '10ms'", "idle_in_transaction_session_timeout = '1s'")
	s := newServiceOn(t, pgtest.Pool(t, url), pgstore.Options{Timeout: time.Minute})
	s.acquire(request("k"))
	whileLocked := func(table string, call func() error) {
		require.NoError(t, call()) // prepares its statements
		tx, err := s.pool.Begin(t.Context())
		require.NoError(t, err)
		defer func() { _ = tx.Rollback(t.Context()) }()
		_, err = tx.Exec(t.Context(), "SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL lock_timeout = 0; LOCK TABLE "+s.schema+"."+table)
		require.NoError(t, err)
		done := inBackground(call)
		time.Sleep(1200 * time.Millisecond)
		require.NoError(t, tx.Rollback(t.Context()))
		finishes(t, done)
	}
	whileLocked("idemkv_records", func() error { _, err := s.Sweep(t.Context()); return err })
	whileLocked("idemkv_records", func() error { return s.finds("k") })
	whileLocked("idemkv_format", func() error {
		store, err := pgstore.Open(t.Context(), s.pool, pgstore.Options{Schema: s.schema})
		if err != nil {
			return err
		}
		return store.Close()
	})
}

func TestConnectionsThatTheServerEndsWhenIdleFailNoCall(t *testing.T) {
	t.Parallel()
	config, err := pgxpool.ParseConfig(databaseWith(t, "idle_session_timeout = '1500ms'"))
	require.NoError(t, err)
	config.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	s := newServiceOn(t, pool, pgstore.Options{})
	for round := range 2 {
		time.Sleep(time.Duration(round) * 2 * time.Second)
		s.serves(fmt.Sprint(round, "-"))
		require.NoError(t, s.finds("0-0"))
	}
}

func TestAnEncodingCannotTurnOneSchemaIntoTwo(t *testing.T) {
	opts := pgstore.Options{Schema: "café_" + newSchema()}
	newService(t, opts)
	store, err := pgstore.Open(t.Context(), pgtest.Pool(t, pgtest.Shared(t).URL()+"&client_encoding=LATIN1"), opts)
	if err == nil {
		require.NoError(t, store.Close())
	}
	require.ErrorIs(t, err, idemkv.ErrInvalid)
	require.ErrorContains(t, err, "client_encoding=UTF8")
}
