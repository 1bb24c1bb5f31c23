package pgstore_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

func TestReplicasCreateTheSchemaAtOnce(t *testing.T) {
	pool := pgtest.Pool(t, pgtest.Shared(t).URL()+"&default_transaction_isolation=serializable")
	for range 3 {
		schema := newSchema()
		require.NoError(t, together(10, func(int) error {
			store, err := pgstore.Open(t.Context(), pool, pgstore.Options{Schema: schema})
			if err != nil {
				return err
			}
			return store.Close()
		}))
		require.Equal(t, 1, newServiceOn(t, pool, pgstore.Options{Schema: schema}).count(schema+".idemkv_format"))
	}
}

func TestOwnMigrationsAndARoleThatCannotCreate(t *testing.T) {
	admin, schema := newService(t, pgstore.Options{}), newSchema()
	_, err := pgstore.Open(t.Context(), admin.pool, pgstore.Options{Schema: schema, MustExist: true})
	require.ErrorIs(t, err, idemkv.ErrNotStore)
	require.Zero(t, admin.count("pg_namespace WHERE nspname = '"+schema+"'"))

	steps, err := pgstore.Migrations(schema)
	require.NoError(t, err)
	for _, sql := range steps {
		admin.exec(sql)
	}
	admin.exec(strings.ReplaceAll(`CREATE ROLE # LOGIN; GRANT USAGE ON SCHEMA # TO #;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA # TO #`, "#", schema))
	s := newServiceOn(t, pgtest.Pool(t, pgtest.Shared(t).URL()+"&user="+schema), pgstore.Options{Schema: schema})
	require.Equal(t, 1, s.count("pg_roles WHERE rolname = current_user AND NOT rolsuper"))
	s.serves("k")

	// The copy makes a table that the grant has not covered.
	newServiceOn(t, admin.pool, pgstore.Options{Schema: schema, Tool: true}).copyFrom(admin, idemkv.CopyOptions{})
	newServiceOn(t, s.pool, pgstore.Options{Schema: schema}).serves("after a copy")
}

func TestOpenRefuses(t *testing.T) {
	for sql, want := range map[string]error{
		"UPDATE #.idemkv_format SET version = version + 1": idemkv.ErrNewerFormat,
		"ALTER TABLE #.idemkv_records SET UNLOGGED":        pgstore.ErrNotDurable,
		"DROP TABLE #.idemkv_format":                       idemkv.ErrUnavailable,
	} {
		s := newService(t, pgstore.Options{})
		s.exec(strings.ReplaceAll(sql, "#", s.schema))
		_, err := pgstore.Open(t.Context(), s.pool, pgstore.Options{Schema: s.schema})
		require.ErrorIs(t, err, want, sql)
	}

	pool := pgtest.Shared(t).Pool(t, 1)
	for field, opts := range map[string]pgstore.Options{
		"Schema": {Schema: strings.Repeat("s", 64)}, "NUL": {Schema: "a\x00b"}, "Connections": {Connections: 1},
		"Timeout": {Timeout: -1}, "SweepEvery": {SweepEvery: -1}, "MaxWaiters": {MaxWaiters: -1}, "Lease": {Lease: -1},
	} {
		_, err := pgstore.Open(t.Context(), pool, opts)
		require.ErrorIs(t, err, idemkv.ErrInvalid)
		require.ErrorContains(t, err, field)
	}
	_, err := pgstore.Open(t.Context(), nil, pgstore.Options{})
	require.ErrorIs(t, err, idemkv.ErrInvalid)
}

func TestOpenRefusesAServerWithoutFsyncUnlessItIsVouchedFor(t *testing.T) {
	pool := pgtest.Start(t, "fsync=off").Pool(t, 1)
	_, err := pgstore.Open(t.Context(), pool, pgstore.Options{})
	require.ErrorIs(t, err, pgstore.ErrNotDurable)
	require.ErrorContains(t, err, "DurableWithoutFsync")

	s := newServiceOn(t, pool, pgstore.Options{DurableWithoutFsync: true})
	s.serves("k")
	s.exec("ALTER TABLE " + s.schema + ".idemkv_records SET UNLOGGED")
	_, err = pgstore.Open(t.Context(), pool, pgstore.Options{Schema: s.schema, DurableWithoutFsync: true})
	require.ErrorIs(t, err, pgstore.ErrNotDurable)
}

// Each statement runs in each mode, in a schema whose name must stay a name.
func TestQueryModes(t *testing.T) {
	eachKind(t, func(t *testing.T, k txKind) {
		bouncer := pgtest.Shared(t).Bouncer(t, 2)
		for _, mode := range []string{"cache_describe", "describe_exec", "exec", "simple_protocol"} {
			t.Run(mode, func(t *testing.T) {
				s := k.newServiceOn(t, pgtest.Pool(t, bouncer+"&default_query_exec_mode="+mode), pgstore.Options{Schema: `A"b'; $1 {now} ? ` + newSchema()})
				s.runsEachStatement()
			})
		}
	})
}

func (s service) runsEachStatement() {
	t, ctx := s.t, s.t.Context()
	s.serves("new\x00\xff'")
	s.serves("new\x00\xff'")
	req := request("k")
	req.RequestID, req.TakeOver, req.Retention = "first\x00", true, 99*365*24*time.Hour+time.Microsecond
	require.NoError(t, s.Abandon(ctx, s.acquire(req)))
	req.RequestID = "second\xff"
	tok := s.acquire(req)
	req.Wait = 50 * time.Millisecond
	_, err := s.Claim(ctx, req)
	require.ErrorIs(t, err, idemkv.ErrInFlight)
	var want idemkv.Record
	require.NoError(t, s.inTx(ctx, func(tx anyTx) (err error) {
		want, err = s.updateTx(ctx, tx, tok, complete)
		return err
	}))
	var found []idemkv.Record
	for rec, err := range s.Find(ctx, idemkv.Query{RequestID: req.RequestID, Since: want.CreatedAt, State: idemkv.StateCompleted, WithResults: true}) {
		require.NoError(t, err)
		found = append(found, rec)
	}
	require.Equal(t, []idemkv.Record{want}, found)

	require.NoError(t, s.Release(ctx, s.acquire(request("released"))))
	stats, err := s.Stats(ctx)
	require.NoError(t, err)
	require.EqualValues(t, 101, stats.Records)
	_, err = s.Horizon(ctx)
	require.NoError(t, err)
	_, err = s.Sweep(ctx)
	require.NoError(t, err)
}

// The search path puts another clock in the place of the server's.
func TestTimesAreTheDatabases(t *testing.T) {
	schema := newSchema()
	setClock := func(at string) {
		pgtest.Shared(t).Exec(t, "CREATE SCHEMA IF NOT EXISTS "+schema+"; CREATE OR REPLACE FUNCTION "+schema+
			".statement_timestamp() RETURNS timestamptz STABLE RETURN timestamptz '2001-02-03 "+at+"Z'")
	}
	setClock("04:00:00")
	s := newServiceOn(t, pgtest.Pool(t, pgtest.Shared(t).URL()+"&search_path="+schema+",pg_catalog"), pgstore.Options{Schema: schema})
	claim, err := s.Claim(t.Context(), request("k"))
	require.NoError(t, err)
	require.Equal(t, time.Date(2001, 2, 3, 4, 0, 30, 0, time.UTC), claim.Record.LeaseUntil.UTC())
	require.Equal(t, idemkv.StateInFlight, s.state("k"))
	setClock("04:00:30")
	require.Equal(t, idemkv.StateIndeterminate, s.state("k"))
}

func TestMustExistSweepsAndKnowsItsHorizon(t *testing.T) {
	var elapsed atomic.Int64
	start := time.Date(2031, 1, 1, 0, 0, 0, 0, time.UTC)
	now := func() time.Time { return start.Add(time.Duration(elapsed.Load())) }
	schema := newSchema()
	steps, err := pgstore.Migrations(schema)
	require.NoError(t, err)
	pgtest.Shared(t).Exec(t, strings.Join(steps, "\n")+"UPDATE "+schema+".idemkv_format SET created_at = '2030-01-01Z'")
	s := newService(t, pgstore.Options{Schema: schema, MustExist: true, SweepEvery: 5 * time.Millisecond, Now: now})
	s.serves("k")

	elapsed.Store(int64(100 * time.Hour))
	eventually(t, "the records are swept", func() bool { return s.count(schema+".idemkv_records") == 0 })
	horizon, err := s.Horizon(t.Context())
	require.NoError(t, err)
	require.Equal(t, now().Add(-idemkv.DefaultRetention), horizon.Since.UTC())
}

func TestToolUsesTheServicesRetention(t *testing.T) {
	now := time.Date(2031, 1, 1, 0, 0, 0, 0, time.UTC)
	s := newService(t, pgstore.Options{Retention: 72 * time.Hour, Now: func() time.Time { return now }})
	later := now.Add(100 * time.Hour)
	tool := newService(t, pgstore.Options{Schema: s.schema, Tool: true, Now: func() time.Time { return later }})
	horizon, err := tool.Horizon(t.Context())
	require.NoError(t, err)
	require.Equal(t, later.Add(-72*time.Hour), horizon.Since.UTC())
}

func TestLargeResultsUseLZ4UnlessACompressionWasChosen(t *testing.T) {
	for want, choice := range map[string]string{"lz4": "", "pglz": "&default_toast_compression=pglz"} {
		s := newServiceOn(t, pgtest.Pool(t, pgtest.Shared(t).URL()+choice), pgstore.Options{})
		if s.count("pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)") == 0 {
			t.Skip("this server was built without LZ4")
		}
		large := idemkv.Result{Body: []byte(strings.Repeat("paid", 2000))}
		require.NoError(t, s.Complete(t.Context(), s.acquire(request("k")), large))
		require.Equal(t, 1, s.count(s.schema+".idemkv_records WHERE pg_column_compression(result) = '"+want+"'"))
		rec, err := s.Get(t.Context(), scope, "k")
		require.NoError(t, err)
		require.Equal(t, large, rec.Result)
	}
}
