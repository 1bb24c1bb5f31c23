// Package storetest is the conformance suite that every idem.Store must pass.
//
// It checks the rules of claims and updates, deadlines, reopening, waiting,
// cancellation, Do, Step and the observer. A store that implements idem.Batcher,
// idem.Finder, idem.Operable, idem.Portable, Compacter or Drainer is also held to that;
// for any other those tests are skipped. Crashes and failing storage are left to the store's own
// tests, since only they can cause them.
package storetest

import (
	"context"
	"io"
	"testing"

	"github.com/idemkv/idemkv/driver"

	"github.com/idemkv/idemkv/idem"
)

// A Store is what the suite tests. After Close, which can be repeated, each call
// must return idem.ErrClosed.
type Store interface {
	idem.Store
	io.Closer
}

// A Compacter is a Store that can be told to reclaim its expired records now.
type Compacter interface {
	Compact(ctx context.Context) error
}

// A Drainer is a Store that can be stopped gently, as all that are built on package driver can.
type Drainer interface {
	Health() error
	Ready() error
	Shutdown(ctx context.Context) error
}

// Config holds the settings that a store under test must accept.
//
// Config.Now is the only clock by which the store may stamp and judge records. It stands
// still until a test moves it, by whole microseconds. Request.Wait is real time.
type Config = driver.Options

// An Opener opens a store on the same data each time. The suite closes one store
// before it opens the next.
type Opener func(Config) (Store, error)

// Run runs the suite. Each test calls newStorage for empty storage of its own.
func Run(t *testing.T, newStorage func(t *testing.T) Opener) {
	for _, group := range []struct {
		name  string
		tests []test
	}{
		{"Claim", claimTests},
		{"Update", updateTests},
		{"Input", inputTests},
		{"Deadline", deadlineTests},
		{"Concurrency", concurrencyTests},
		{"Wait", waitTests},
		{"Do", doTests},
		{"Reconcile", reconcileTests},
		{"Step", stepTests},
		{"Observer", observerTests},
		{"Batcher", batchTests},
		{"Finder", findTests},
		{"Operable", operableTests},
		{"Portable", copyTests},
		{"Compacter", compactTests},
		{"Drainer", drainTests},
		{"Model", modelTests},
	} {
		t.Run(group.name, func(t *testing.T) {
			for _, test := range group.tests {
				t.Run(test.name, func(t *testing.T) { test.run(newFixture(t, newStorage(t))) })
			}
		})
	}
}

type test struct {
	name string
	run  func(*fixture)
}
