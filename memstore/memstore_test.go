package memstore_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/memstore"
	"github.com/idemkv/idemkv/storetest"
)

func TestConformance(t *testing.T) {
	storetest.Run(t, func(*testing.T) storetest.Opener {
		open := memstore.New
		return func(c storetest.Config) (storetest.Store, error) {
			store, err := open(c)
			if err == nil {
				open = store.Reopen
			}
			return store, err
		}
	})
}

// The store is never closed here, since a bubble would report a goroutine that it left.
func TestUnderSynctest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, err := memstore.New(memstore.Options{})
		require.NoError(t, err)
		req := idem.Request{Scope: "shop", Key: "k", Fingerprint: idem.KeyOnly, Wait: 2 * time.Hour}
		runs := 0
		slow := func(context.Context, *idem.Attempt) (idem.Result, error) {
			runs++
			time.Sleep(time.Hour)
			return idem.Result{}, nil
		}
		var callers sync.WaitGroup
		for range 8 {
			callers.Go(func() {
				_, _, err := idem.Do(t.Context(), store, req, slow)
				assert.NoError(t, err)
			})
		}
		callers.Wait()
		assert.Equal(t, 1, runs)

		time.Sleep(idem.DefaultRetention)
		_, replayed, _ := idem.Do(t.Context(), store, req, func(context.Context, *idem.Attempt) (idem.Result, error) {
			return idem.Result{}, errors.New("timeout")
		})
		assert.False(t, replayed, "the key has expired")

		time.Sleep(idem.DefaultQuietPeriod)
		report, err := idem.Reconcile(t.Context(), store, nil, func(context.Context, idem.Record) (idem.Update, error) {
			return idem.Update{Kind: idem.Void}, nil
		})
		require.NoError(t, err)
		assert.Equal(t, idem.Reconciliation{Voided: 1}, report)
	})
}
