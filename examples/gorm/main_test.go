package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/pgtest"
	"github.com/idemkv/idemkv/pgstore"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestRun(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), pgtest.Shared(t).URL(), &out))
	require.Equal(t, `order-1 from the wallet: debited, replayed: false, error: <nil>
order-1 from the wallet: debited, replayed: true, error: <nil>
order-2 from the wallet: declined, replayed: false, error: idemkv: operation has failed: insufficient funds
order-3 by card: ch_1, replayed: false, error: <nil>
order-3 by card: ch_1, replayed: true, error: <nil>
balance: 50, charges: 1
`, out.String())
}

// A setup is one way to connect GORM.
type setup struct {
	driver  postgres.Config
	prepare bool
}

var (
	libPQ  = postgres.Config{DriverName: "postgres"}
	setups = map[string]setup{
		"pgx": {}, "pgx, PrepareStmt": {prepare: true}, "pgx, simple protocol": {driver: postgres.Config{PreferSimpleProtocol: true}},
		"pq": {driver: libPQ}, "pq, PrepareStmt": {driver: libPQ, prepare: true},
	}
	databases atomic.Int64
	complete  = idem.Update{Kind: idem.Complete, Result: idem.Result{Body: []byte("\x00paid\xff")}}
)

type fixture struct {
	*shop
	t   *testing.T
	dsn string
}

// open returns a shop with a pool of one connection, on a new database whose settings change the text of values.
func (s setup) open(t *testing.T) fixture {
	server, name := pgtest.Shared(t), fmt.Sprint("shop_", databases.Add(1))
	server.Exec(t, "CREATE DATABASE "+name)
	for _, setting := range []string{"bytea_output = escape", "IntervalStyle = sql_standard", "TimeZone = 'Asia/Kathmandu'"} {
		server.Exec(t, "ALTER DATABASE "+name+" SET "+setting)
	}
	s.driver.DSN = strings.Replace(server.URL(), "/postgres?", "/"+name+"?", 1)
	db, err := gorm.Open(postgres.New(s.driver), &gorm.Config{PrepareStmt: s.prepare, Logger: logger.Discard})
	require.NoError(t, err)
	require.NoError(t, db.AutoMigrate(&Wallet{}, &Payment{}))
	require.NoError(t, db.Create(&Wallet{ID: "ann", Balance: 150}).Error)
	pool, err := db.DB()
	require.NoError(t, err)
	pool.SetMaxOpenConns(1)
	t.Cleanup(func() { require.NoError(t, pool.Close()) })
	f := fixture{&shop{db: db, charge: func(context.Context, int64) (string, error) { return "ch_1", nil }}, t, s.driver.DSN}
	f.store = f.openStore()
	return f
}

func (f fixture) openStore() *pgstore.Store {
	store, err := pgstore.OpenDSN(f.t.Context(), f.dsn, pgstore.Options{})
	require.NoError(f.t, err)
	f.t.Cleanup(func() { require.NoError(f.t, store.Close()) })
	return store
}

func (f fixture) payments() (n int64) {
	require.NoError(f.t, f.db.Model(&Payment{}).Count(&n).Error)
	return n
}

// claim uses another replica, so that the transaction has to read the record.
func (f fixture) claim(order string) idem.Token {
	claim, err := f.openStore().Claim(f.t.Context(), requestFor("card", "ann", order, 1))
	require.NoError(f.t, err)
	return claim.Token
}

func (f fixture) record(order string) idem.Record {
	rec, err := f.store.Get(f.t.Context(), "ann", order)
	require.NoError(f.t, err)
	return rec
}

func (f fixture) settle(tx *gorm.DB, tok idem.Token) (idem.Record, error) {
	require.NoError(f.t, tx.Create(&Payment{}).Error)
	return f.store.UpdateSQLTx(f.t.Context(), tx.Statement.ConnPool.(gorm.Tx), tok, complete)
}

func TestEachSetup(t *testing.T) {
	for name, setup := range setups {
		t.Run(name, func(t *testing.T) {
			f := setup.open(t)
			for name, test := range map[string]func(*testing.T, fixture){
				"duplicates pay once": duplicatesPayOnce, "nested transactions": nestedTransactions,
				"an ignored error commits nothing": anIgnoredErrorCommitsNothing, "GORM cannot commit under DoSQLTx": gormCannotCommit,
			} {
				require.NoError(t, f.db.Exec("DELETE FROM payments").Error)
				t.Run(name, func(t *testing.T) { test(t, fixture{f.shop, t, f.dsn}) })
			}
		})
	}
}

func duplicatesPayOnce(t *testing.T, f fixture) {
	var callers sync.WaitGroup
	for range 8 {
		for order, pay := range map[string]func(context.Context, string, string, int64) (idem.Result, bool, error){"a": f.payFromWallet, "b": f.payByCard} {
			callers.Go(func() {
				if _, _, err := pay(t.Context(), "ann", order, 100); !errors.Is(err, idem.ErrInFlight) {
					assert.NoError(t, err)
				}
			})
		}
	}
	callers.Wait()
	_, _, err := f.payFromWallet(t.Context(), "ann", "too much", 100)
	require.ErrorIs(t, err, errNoFunds)
	require.EqualValues(t, 2, f.payments())
	rec := f.record("a")
	require.Equal(t, 24*time.Hour, rec.ExpiresAt.Sub(rec.UpdatedAt))
}

func nestedTransactions(t *testing.T, f fixture) {
	tok, errUndo := f.claim("nested"), errors.New("undo")
	var want idem.Record
	for _, inner := range []error{errUndo, nil} {
		require.Equal(t, idem.StateInFlight, f.record("nested").State)
		require.NoError(t, f.db.Transaction(func(tx *gorm.DB) error {
			require.Equal(t, inner, tx.Transaction(func(tx *gorm.DB) (err error) {
				want, err = f.settle(tx, tok)
				require.NoError(t, err)
				return inner
			}))
			return nil
		}))
	}
	require.Equal(t, want, f.record("nested"))
	require.EqualValues(t, 1, f.payments())
}

func anIgnoredErrorCommitsNothing(t *testing.T, f fixture) {
	tok := f.claim("settled")
	require.NoError(t, f.store.Complete(t.Context(), tok, complete.Result))
	require.Error(t, f.db.Transaction(func(tx *gorm.DB) error {
		require.NoError(t, tx.Create(&Payment{}).Error)
		return tx.Transaction(func(tx *gorm.DB) error {
			_, err := f.settle(tx, tok)
			require.ErrorIs(t, err, idem.ErrSettled)
			return nil
		})
	}))
	require.Zero(t, f.payments())
}

func gormCannotCommit(t *testing.T, f fixture) {
	pool, err := f.db.DB()
	require.NoError(t, err)
	_, _, err = f.store.DoSQLTx(t.Context(), pool, requestFor("wallet", "ann", "early", 1), nil, func(ctx context.Context, tx *pgstore.SQLTx) (idem.Result, error) {
		db := f.db.WithContext(ctx)
		db.Statement.ConnPool = tx.Tx
		require.NoError(t, db.Transaction(func(db *gorm.DB) error { return db.Create(&Payment{}).Error }), "this is a savepoint")
		require.Error(t, db.Commit().Error)
		return idem.Result{}, nil
	})
	require.ErrorIs(t, err, idem.ErrInvalid)
	require.Zero(t, f.payments())
}

func TestLibPQKeepsItsErrorsButNotTheirQuotes(t *testing.T) {
	f := setups["pq"].open(t)
	require.NoError(t, f.db.Exec("ALTER TABLE idemkv.idemkv_records ADD CHECK (state <> 2)").Error)
	_, _, err := f.payFromWallet(t.Context(), "ann", "k", 1)
	cause, ok := errors.AsType[*pq.Error](err)
	require.True(t, ok, err)
	require.Empty(t, cause.Detail, "it had the whole row")

	pool, err := f.db.DB()
	require.NoError(t, err)
	_, err = pgstore.OpenDB(t.Context(), pool, pgstore.Options{})
	require.ErrorContains(t, err, "OpenDSN")
}
