// Reconcile sends three payouts that all time out, and then runs a job that asks
// the provider what became of each. job.go is the part to copy.
//
//	go run ./examples/reconcile
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv"
)

// The orders, by what really happens to their first payout.
const (
	paidOrder     = "order-1"
	declinedOrder = "order-2"
	lostOrder     = "order-3"
)

func main() {
	if err := run(context.Background(), os.Stdout, new(provider)); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer, p *provider) error {
	dir, err := os.MkdirTemp("", "idemkv-reconcile-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	var skipped atomic.Int64 // spares the reader the wait
	now := func() time.Time { return time.Now().Add(time.Duration(skipped.Load())) }
	store, err := idemkv.Open(dir, idemkv.Options{Now: now})
	if err != nil {
		return err
	}
	defer store.Close()

	payAll := func(title string) {
		fmt.Fprintln(out, title)
		for _, order := range []string{paidOrder, declinedOrder, lostOrder} {
			if _, replayed, err := pay(ctx, store, p, order); err != nil {
				fmt.Fprintf(out, "  %s: %v\n", order, err)
			} else {
				fmt.Fprintf(out, "  %s: paid, replayed: %t\n", order, replayed)
			}
		}
	}
	p.down = true
	payAll("first attempts")
	payAll("retries, which are not sent")

	for _, round := range []struct {
		title string
		after time.Duration
		down  bool
	}{{"job, too early", 0, false}, {"job, provider down", quietPeriod, true}, {"job, provider up", quietPeriod, false}} {
		skipped.Add(int64(round.after))
		p.down = round.down
		report, err := reconcile(ctx, store, p)
		if err != nil && !errors.Is(err, errTimeout) {
			return err
		}
		fmt.Fprintf(out, "%s: %+v\n", round.title, report)
	}
	payAll("retries after reconciliation")
	return store.Close()
}
