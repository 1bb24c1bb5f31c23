package idemkv

import (
	"context"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"
)

// useMemory makes the store count that many eighths of MaxIndexBytes more.
func (f *fixture) useMemory(eighths int64) { f.held.openBytes.Add(eighths * f.opts.MaxIndexBytes / 8) }

func TestAFullStoreRefusesSmallGrowth(t *testing.T) {
	f := newFixture(t, small(Options{FS: vfs.NewMem(), MaxIndexBytes: 8 << 20}))
	checkpoint := func(tok Token, size int) error {
		_, err := f.Update(ctx, tok, Update{Kind: Renew, Checkpoint: make([]byte, size)})
		return err
	}
	first, settled := f.acquire(request("k")), f.acquire(request("settled"))
	require.NoError(t, checkpoint(first, 100))
	f.useMemory(9)
	require.ErrorIs(t, checkpoint(first, 101), ErrFull)
	require.NoError(t, checkpoint(first, 100))
	require.NoError(t, checkpoint(first, 0), "a plain renewal")
	require.NoError(t, f.Complete(ctx, settled, resultOf("settled")))

	_, err := f.Update(ctx, first, Update{Kind: Abandon})
	require.NoError(t, err)
	takeOver := request("k")
	takeOver.TakeOver = true
	second := f.acquire(takeOver)
	require.NoError(t, checkpoint(second, 200), "reconciling has room of its own")
	f.useMemory(1)
	require.ErrorIs(t, checkpoint(second, 201), ErrFull)
	require.NoError(t, f.Complete(ctx, second, resultOf("k")))
}

func TestAFullStoreEndsAStepButStartsNone(t *testing.T) {
	f := newFixture(t, small(Options{FS: vfs.NewMem(), MaxIndexBytes: 8 << 20}))
	_, _, err := Do(ctx, f, request("k"), func(ctx context.Context, a *Attempt) (Result, error) {
		_, err := Step(ctx, a, "charge", func(context.Context) (string, error) {
			f.useMemory(9)
			return strings.Repeat("receipt", 500), nil
		})
		require.NoError(t, err)
		rec, err := f.Get(ctx, request("k").Scope, "k")
		require.NoError(t, err)
		require.True(t, rec.Steps.HasCompleted())

		_, err = Step(ctx, a, "post", func(context.Context) (bool, error) {
			t.Error("the step ran")
			return true, nil
		})
		require.ErrorIs(t, err, ErrFull)
		return Result{}, err
	})
	require.Error(t, err)
}
