package main

import (
	"context"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/pgstore"
)

// A Wallet holds a customer's credit.
type Wallet struct {
	ID      string
	Balance int64
}

// A Payment is an order that was paid.
type Payment struct {
	ID      int64
	OrderID string
	Receipt string
}

type shop struct {
	db    *gorm.DB
	store *pgstore.Store
	// charge asks the bank, and returns its receipt.
	charge func(ctx context.Context, amount int64) (string, error)
}

var errNoFunds = errors.New("insufficient funds")

func requestFor(operation, customer, order string, amount int64) idem.Request {
	return idem.Request{Scope: customer, Key: order, Operation: operation, Fingerprint: idem.FingerprintOf(fmt.Append(nil, amount))}
}

// payFromWallet has its whole effect in the database, so the claim, the writes and the
// result are one transaction.
func (s *shop) payFromWallet(ctx context.Context, customer, order string, amount int64) (idem.Result, bool, error) {
	pool, err := s.db.DB()
	if err != nil {
		return idem.Result{}, false, err
	}
	return s.store.DoSQLTx(ctx, pool, requestFor("wallet", customer, order, amount), nil, func(ctx context.Context, tx *pgstore.SQLTx) (idem.Result, error) {
		db := s.db.WithContext(ctx) // a copy, so that the next line leaves s.db alone
		db.Statement.ConnPool = tx.Tx

		if err := db.Create(&Payment{OrderID: order, Receipt: "wallet"}).Error; err != nil {
			return idem.Result{}, err
		}
		debit := db.Model(&Wallet{}).Where("id = ? AND balance >= ?", customer, amount).Update("balance", gorm.Expr("balance - ?", amount))
		if debit.Error == nil && debit.RowsAffected == 0 {
			return idem.Result{Body: []byte("declined")}, tx.Fail(errNoFunds) // which takes the payment back
		}
		return idem.Result{Body: []byte("debited")}, debit.Error
	})
}

// payByCard has its effect at the bank. It claims first, and then stores the payment
// and the result in one transaction.
func (s *shop) payByCard(ctx context.Context, customer, order string, amount int64) (idem.Result, bool, error) {
	return idem.Do(ctx, s.store, requestFor("card", customer, order, amount), func(ctx context.Context, attempt *idem.Attempt) (idem.Result, error) {
		receipt, err := s.charge(ctx, amount)
		if err != nil {
			return idem.Result{}, err
		}
		res := idem.Result{Body: []byte(receipt)}

		// The money has moved, so a customer who hangs up must not roll this back.
		ctx = context.WithoutCancel(ctx)
		return res, s.db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
			if err := tx.Create(&Payment{OrderID: order, Receipt: receipt}).Error; err != nil {
				return err
			}
			_, err := s.store.UpdateSQLTx(ctx, tx.Statement.ConnPool.(gorm.Tx), attempt.Token(), idem.Update{Kind: idem.Complete, Result: res})
			return err
		})
	})
}
