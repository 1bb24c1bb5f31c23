// Command payments is a small lending API behind idemhttp. README.md walks through
// a replay, a conflict, a concurrent duplicate and a crash.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/idemkv/idemkv"
)

func main() {
	port := flag.Int("port", 8080, "port on 127.0.0.1; 0 picks a free one")
	dir := flag.String("dir", "payments-data", "directory for the store and the ledger")
	bankDelay := flag.Duration("bank-delay", 3*time.Second, "how long the bank takes to confirm a payout")
	lease := flag.Duration("lease", 2*time.Second, "how long after a crash a request counts as running")
	flag.Parse()
	if err := serve(*port, *dir, *bankDelay, *lease); err != nil {
		log.Fatal(err)
	}
}

func serve(port int, dir string, bankDelay, lease time.Duration) (err error) {
	store, err := idemkv.Open(filepath.Join(dir, "keys"), idemkv.Options{Lease: lease})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	books, err := openLedger(filepath.Join(dir, "ledger"))
	if err != nil {
		return err
	}
	handler, err := (&api{store: store, ledger: books, bankDelay: bankDelay}).routes()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		return err
	}

	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	server := &http.Server{Handler: handler, ReadTimeout: time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	fmt.Printf("listening on http://%s, pid %d\n", listener.Addr(), os.Getpid())
	select {
	case err := <-failed:
		return err
	case <-interrupted.Done():
		// Handlers finish before the store closes, so that their outcomes are stored.
		return server.Shutdown(context.Background())
	}
}
