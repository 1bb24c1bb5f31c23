package idemkv_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/idemkv/idemkv"
)

func Example() {
	dir, _ := os.MkdirTemp("", "idemkv")
	defer os.RemoveAll(dir)

	store, err := idemkv.Open(dir, idemkv.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	body := []byte(`{"amount":1200}`)
	req := idemkv.Request{
		Scope: "merchant-42", Key: "order-981", Operation: "charge",
		Fingerprint: idemkv.FingerprintOf(body),
	}
	for range 2 { // a request and its retry
		res, replayed, err := idemkv.Do(context.Background(), store, req,
			func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
				fmt.Println("charging the card")
				return idemkv.Result{Body: []byte("receipt 7")}, nil
			})
		fmt.Println(string(res.Body), replayed, err)
	}
	// Output:
	// charging the card
	// receipt 7 false <nil>
	// receipt 7 true <nil>
}

// temporaryStore returns a store, and the function that closes and removes it.
func temporaryStore() (*idemkv.Engine, func()) {
	dir, _ := os.MkdirTemp("", "idemkv")
	store, err := idemkv.Open(dir, idemkv.Options{})
	if err != nil {
		log.Fatal(err)
	}
	return store, func() { _ = errors.Join(store.Close(), os.RemoveAll(dir)) }
}

var charge = idemkv.Request{
	Scope: "merchant-42", Key: "order-981", Operation: "charge",
	Fingerprint: idemkv.FingerprintOf([]byte(`{"amount":1200}`)), Reference: "order-981",
}

func ExampleDoValue() {
	store, remove := temporaryStore()
	defer remove()

	type Decision struct{ Reason string }
	for range 2 {
		decision, replayed, err := idemkv.DoValue(context.Background(), store, charge,
			func(_ context.Context, attempt *idemkv.Attempt) (Decision, error) {
				return Decision{"card expired"}, attempt.Fail(nil)
			})
		fmt.Println(decision.Reason, replayed, errors.Is(err, idemkv.ErrFailed))
	}
	// Output:
	// card expired false true
	// card expired true true
}

func ExampleEngine_Claim() {
	store, remove := temporaryStore()
	defer remove()
	ctx := context.Background()

	for range 2 {
		claim, err := store.Claim(ctx, charge)
		switch {
		case err == nil:
			fmt.Println("charging the card")
			fmt.Println("stored:", store.Complete(ctx, claim.Token, idemkv.Result{Body: []byte("receipt 7")}))
		case errors.Is(err, idemkv.ErrCompleted):
			fmt.Println("replaying", string(claim.Record.Result.Body))
		default:
			fmt.Println("must not charge:", err)
		}
	}
	// Output:
	// charging the card
	// stored: <nil>
	// replaying receipt 7
}

func ExampleReconcile() {
	store, remove := temporaryStore()
	defer remove()
	ctx := context.Background()

	pay := func(ctx context.Context, attempt *idemkv.Attempt) (idemkv.Result, error) {
		if err := attempt.Checkpoint(ctx, []byte("transfer-55")); err != nil {
			return idemkv.Result{}, attempt.Release(err)
		}
		return idemkv.Result{}, errors.New("the bank timed out")
	}
	for range 2 {
		_, _, err := idemkv.Do(ctx, store, charge, pay)
		fmt.Println(err)
	}

	// A service runs this every minute or so, and sets a quiet period above the time for
	// which its bank can act on a request. This example has no time to wait.
	report, err := idemkv.Reconcile(ctx, store, nil, func(_ context.Context, rec idemkv.Record) (idemkv.Update, error) {
		fmt.Println("asking the bank about", string(rec.Checkpoint))
		return idemkv.Update{Kind: idemkv.Complete, Result: idemkv.Result{Body: []byte("receipt 7")}}, nil
	}, idemkv.QuietPeriod(0))
	fmt.Println(report.Completed, err)
	res, replayed, err := idemkv.Do(ctx, store, charge, pay)
	fmt.Println(string(res.Body), replayed, err)
	// Output:
	// the bank timed out
	// idemkv: outcome of the operation is unknown
	// asking the bank about transfer-55
	// 1 <nil>
	// receipt 7 true <nil>
}

func ExampleStep() {
	store, remove := temporaryStore()
	defer remove()
	req := charge
	req.Resume = true

	for _, ledgerIsUp := range []bool{false, true} {
		entry, _, err := idemkv.DoValue(context.Background(), store, req, func(ctx context.Context, a *idemkv.Attempt) (string, error) {
			id, err := idemkv.Step(ctx, a, "charge", func(context.Context) (string, error) {
				fmt.Println("charging the card")
				return "ch_7", nil
			})
			if err != nil {
				return "", err
			}
			return idemkv.Step(ctx, a, "post", func(context.Context) (string, error) {
				if !ledgerIsUp {
					return "", a.Release(errors.New("the ledger refused the connection"))
				}
				return "posted " + id, nil
			})
		})
		fmt.Printf("%q %v\n", entry, err)
	}
	// Output:
	// charging the card
	// "" the ledger refused the connection
	// "posted ch_7" <nil>
}

func ExampleEngine_Find() {
	store, remove := temporaryStore()
	defer remove()
	ctx := context.Background()
	if _, err := store.Claim(ctx, charge); err != nil {
		fmt.Println(err)
	}

	for rec, err := range store.Find(ctx, idemkv.Query{Reference: "order-981"}) {
		fmt.Println(rec.Scope, rec.State, err)
	}
	// Output: merchant-42 in-flight <nil>
}

func ExampleCopy() {
	old, removeOld := temporaryStore()
	defer removeOld()
	next, removeNext := temporaryStore() // or a pgstore, or a mongostore
	defer removeNext()
	ctx := context.Background()
	pay := func(context.Context, *idemkv.Attempt) (idemkv.Result, error) {
		fmt.Println("charging the card")
		return idemkv.Result{Body: []byte("receipt 7")}, nil
	}
	if _, _, err := idemkv.Do(ctx, old, charge, pay); err != nil {
		fmt.Println(err)
	}

	report, err := idemkv.Copy(ctx, next, old, idemkv.CopyOptions{Live: true})
	fmt.Println("while the service runs:", report.Copied, err)
	report, err = idemkv.Copy(ctx, next, old, idemkv.CopyOptions{})
	fmt.Println("after it has stopped:", report.Copied, err)

	res, replayed, err := idemkv.Do(ctx, next, charge, pay)
	fmt.Println(string(res.Body), replayed, err)
	// Output:
	// charging the card
	// while the service runs: 1 <nil>
	// after it has stopped: 0 <nil>
	// receipt 7 true <nil>
}
