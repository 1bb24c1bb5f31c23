package idemkv

import (
	"context"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// slowUpdates is a store whose updates take a while.
type slowUpdates struct{ Store }

func (s slowUpdates) Update(ctx context.Context, tok Token, u Update) (Record, error) {
	time.Sleep(60 * time.Millisecond)
	return s.Store.Update(ctx, tok, u)
}

func TestDoWorksUnderSynctest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, err := Open("store", Options{FS: vfs.NewMem()})
		require.NoError(t, err)
		var callers sync.WaitGroup
		for i := range 200 {
			callers.Go(func() {
				_, _, err := Do(ctx, slowUpdates{e}, request(strconv.Itoa(i)), func(ctx context.Context, a *Attempt) (Result, error) {
					err := a.Checkpoint(ctx, []byte("sent"))
					time.Sleep(2 * DefaultLease)
					rec, _ := e.Get(ctx, "merchant", strconv.Itoa(i))
					assert.Equal(t, StateInFlight, rec.State)
					return Result{}, err
				})
				assert.NoError(t, err)
			})
		}
		callers.Wait()
		require.NoError(t, e.Close())
	})
}
