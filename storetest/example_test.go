package storetest_test

import (
	"testing"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/storetest"
)

func ExampleRun() {
	// In a _test.go file, this is func TestConformance.
	_ = func(t *testing.T) {
		storetest.Run(t, func(t *testing.T) storetest.Opener {
			dir := t.TempDir() // empty for each test, and the same for each reopening
			return func(c storetest.Config) (storetest.Store, error) {
				return idemkv.Open(dir, idemkv.Options{
					Retention: c.Retention, Lease: c.Lease, IndeterminateRetention: c.IndeterminateRetention,
					MaxResultBytes: c.MaxResultBytes, MaxWaiters: c.MaxWaiters, Tool: c.Tool, Observer: c.Observer, Now: c.Now,
				})
			}
		})
	}
}
