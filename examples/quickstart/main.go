// Quickstart charges a card under one idempotency key, and shows what becomes of
// concurrent duplicates, a retry, a different request and a restart.
//
//	go run ./examples/quickstart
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

	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv"
)

func main() {
	if err := run(context.Background(), os.Stdout, new(bank)); err != nil {
		log.Fatal(err)
	}
}

// A bank charges as often as it is asked to.
type bank struct{ charges atomic.Int64 }

type receipt struct {
	ID    string
	Cents int
}

func (b *bank) charge(cents int) (receipt, error) {
	time.Sleep(50 * time.Millisecond) // long enough for duplicates to arrive meanwhile
	return receipt{fmt.Sprintf("ch_%d", b.charges.Add(1)), cents}, nil
}

// pay is all that a service has to write.
func pay(ctx context.Context, store idemkv.Store, b *bank, key string, cents int) (r receipt, replayed bool, err error) {
	return idemkv.DoValue(ctx, store, idemkv.Request{
		Scope: "merchant-42", Key: key, Operation: "charge",
		Fingerprint: idemkv.FingerprintOf(fmt.Appendf(nil, "%d EUR", cents)),
		Wait:        10 * time.Second, // a duplicate waits for the first call's result
	}, func(context.Context, *idemkv.Attempt) (receipt, error) {
		return b.charge(cents)
	})
}

func run(ctx context.Context, out io.Writer, b *bank) error {
	dir, err := os.MkdirTemp("", "idemkv-quickstart-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	store, err := idemkv.Open(dir, idemkv.Options{})
	if err != nil {
		return err
	}
	defer store.Close()

	const key, duplicates = "order-981/charge", 8
	var callers errgroup.Group
	var replays atomic.Int64
	for range duplicates {
		callers.Go(func() error {
			_, replayed, err := pay(ctx, store, b, key, 2500)
			if replayed {
				replays.Add(1)
			}
			return err
		})
	}
	if err := callers.Wait(); err != nil {
		return err
	}
	fmt.Fprintf(out, "%d duplicates at once:  %d ran, %d got its receipt\n", duplicates, duplicates-replays.Load(), replays.Load())

	r, replayed, err := pay(ctx, store, b, key, 2500)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "a later retry:         receipt %s, replayed: %t\n", r.ID, replayed)

	_, _, err = pay(ctx, store, b, key, 9900)
	if !errors.Is(err, idemkv.ErrConflict) {
		return errors.Join(errors.New("another amount was not refused as a conflict"), err)
	}
	fmt.Fprintf(out, "another amount:        %v\n", err)

	if err := store.Close(); err != nil {
		return err
	}
	reopened, err := idemkv.Open(dir, idemkv.Options{})
	if err != nil {
		return err
	}
	defer reopened.Close()
	if r, replayed, err = pay(ctx, reopened, b, key, 2500); err != nil {
		return err
	}
	fmt.Fprintf(out, "a retry after restart: receipt %s, replayed: %t\n", r.ID, replayed)
	fmt.Fprintf(out, "charges at the bank:   %d\n", b.charges.Load())
	return reopened.Close()
}
