package pgstore_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/pgstore"
)

func openFromEnvironment(ctx context.Context) (*pgxpool.Pool, *pgstore.Store) {
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	store, err := pgstore.Open(ctx, pool, pgstore.Options{})
	if err != nil {
		log.Fatal(err)
	}
	return pool, store
}

var charge = idemkv.Request{
	Scope: "merchant-42", Key: "order-981", Operation: "charge", Fingerprint: idemkv.FingerprintOf([]byte(`{"amount":100}`)),
}

func Example() {
	ctx := context.Background()
	pool, store := openFromEnvironment(ctx)
	defer pool.Close()
	defer store.Close()

	res, replayed, err := idemkv.Do(ctx, store, charge, func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
		return idemkv.Result{Body: []byte("ch_1")}, nil // call the provider here
	})
	fmt.Println(string(res.Body), replayed, err)
}

func ExampleStore_UpdateTx() {
	ctx := context.Background()
	pool, store := openFromEnvironment(ctx)
	defer pool.Close()
	defer store.Close()

	res, _, err := idemkv.Do(ctx, store, charge, func(ctx context.Context, attempt *idemkv.Attempt) (idemkv.Result, error) {
		res := idemkv.Result{Body: []byte("ch_1")} // call the provider here
		return res, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, "UPDATE orders SET paid = true WHERE id = 981"); err != nil {
				return err
			}
			_, err := store.UpdateTx(ctx, tx, attempt.Token(), idemkv.Update{Kind: idemkv.Complete, Result: res})
			return err
		})
	})
	fmt.Println(string(res.Body), err)
}

func ExampleStore_DoTx() {
	ctx := context.Background()
	pool, store := openFromEnvironment(ctx)
	defer pool.Close()
	defer store.Close()

	res, _, err := store.DoTx(ctx, charge, pgx.TxOptions{}, func(ctx context.Context, tx *pgstore.Tx) (idemkv.Result, error) {
		tag, err := tx.Exec(ctx, "UPDATE wallets SET balance = balance - 100 WHERE id = 7 AND balance >= 100")
		if err == nil && tag.RowsAffected() == 0 {
			return idemkv.Result{Body: []byte("insufficient funds")}, tx.Fail(nil)
		}
		return idemkv.Result{Body: []byte("debited")}, err
	})
	fmt.Println(string(res.Body), err)
}

func ExampleMigrations() {
	steps, err := pgstore.Migrations("payments")
	if err != nil {
		log.Fatal(err)
	}
	first, _, _ := strings.Cut(steps[0], "\n")
	fmt.Println(first)
	// Output: CREATE SCHEMA IF NOT EXISTS "payments";
}

func ExampleStore_DoSQLTx() {
	ctx := context.Background()
	db, err := sql.Open("pgx", os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer db.Close()
	store, err := pgstore.OpenDB(ctx, db, pgstore.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	res, _, err := store.DoSQLTx(ctx, db, charge, nil, func(ctx context.Context, tx *pgstore.SQLTx) (idemkv.Result, error) {
		_, err := tx.ExecContext(ctx, "UPDATE wallets SET balance = balance - 100 WHERE id = 7")
		return idemkv.Result{Body: []byte("debited")}, err
	})
	fmt.Println(string(res.Body), err)
}
