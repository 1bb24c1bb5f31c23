// Orders consumes orders from NATS JetStream. For each it reserves the goods, charges the card and
// posts to the ledger, once, wherever the process is killed. The three providers are a file.
//
//	nats-server -js &
//	go run . -publish order-981
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv"
)

func main() {
	url := flag.String("nats", nats.DefaultURL, "the server's URL")
	dir := flag.String("dir", filepath.Join(os.TempDir(), "idemkv-orders"), "where to keep the store and the providers' books")
	order := flag.String("publish", "", "publish an order with this ID first")
	flag.Parse()
	if err := run(*url, *dir, *order); err != nil {
		log.Fatal(err)
	}
}

// reconcileEvery is short so that there is something to watch. A minute suits a real service.
const reconcileEvery = 5 * time.Second

func run(url, dir, order string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	store, err := idemkv.Open(filepath.Join(dir, "store"), idemkv.Options{})
	if err != nil {
		return err
	}
	defer store.Close()
	q, err := openQueue(ctx, url, "orders", 10*time.Second)
	if err != nil {
		return err
	}
	defer q.close()
	if order != "" {
		if err := q.publish(ctx, order); err != nil {
			return err
		}
	}

	s := shop{store, books(filepath.Join(dir, "books"))}
	work, ctx := errgroup.WithContext(ctx)
	work.Go(func() error {
		for ctx.Err() == nil {
			if err := q.deliver(ctx, s.fulfil); err != nil && ctx.Err() == nil {
				return err
			}
		}
		return nil
	})
	work.Go(func() error {
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(reconcileEvery):
				if _, err := idemkv.Reconcile(ctx, store, nil, s.investigate); err != nil {
					log.Print(err)
				}
			}
		}
	})
	return work.Wait()
}
