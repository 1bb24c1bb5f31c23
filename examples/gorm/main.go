// Gorm commits idempotency records together with GORM's writes. It creates the tables
// wallets and payments, and the schema idemkv, so give it a database of its own:
//
//	go run . 'host=localhost dbname=scratch'
package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"os"

	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/idemkv/idemkv/pgstore"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: go run . DSN")
	}
	if err := run(context.Background(), os.Args[1], os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, dsn string, out io.Writer) error {
	db, err := gorm.Open(postgres.Open(dsn))
	if err != nil {
		return err
	}
	pool, err := db.DB()
	if err != nil {
		return err
	}
	defer pool.Close()
	store, err := pgstore.OpenDB(ctx, pool, pgstore.Options{})
	if err != nil {
		return err
	}
	defer store.Close()

	wallet := Wallet{ID: rand.Text(), Balance: 150} // a new customer for each run
	if err := db.AutoMigrate(&Wallet{}, &Payment{}); err != nil {
		return err
	}
	if err := db.Create(&wallet).Error; err != nil {
		return err
	}
	charges := 0
	s := &shop{db, store, func(context.Context, int64) (string, error) {
		charges++
		return fmt.Sprint("ch_", charges), nil
	}}

	for _, order := range []string{"order-1", "order-1", "order-2"} {
		res, replayed, err := s.payFromWallet(ctx, wallet.ID, order, 100)
		fmt.Fprintf(out, "%s from the wallet: %s, replayed: %t, error: %v\n", order, res.Body, replayed, err)
	}
	for range 2 {
		res, replayed, err := s.payByCard(ctx, wallet.ID, "order-3", 100)
		fmt.Fprintf(out, "order-3 by card: %s, replayed: %t, error: %v\n", res.Body, replayed, err)
	}
	if err := db.Take(&wallet).Error; err != nil {
		return err
	}
	fmt.Fprintf(out, "balance: %d, charges: %d\n", wallet.Balance, charges)
	return nil
}
