package idemkv

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/internal/faultfs"
)

const historyKeys = 4

var linearModel = porcupine.Model{
	// Each key is checked alone, against every tick of the clock.
	Partition: func(history []porcupine.Operation) (parts [][]porcupine.Operation) {
		for key := range historyKeys {
			parts = append(parts, slices.DeleteFunc(slices.Clone(history), func(op porcupine.Operation) bool {
				c := op.Input.(call)
				return c.verb != verbTick && c.key != key
			}))
		}
		return parts
	},
	Init: func() any { return modelKey{} },
	Step: func(state, input, output any) (bool, any) {
		next, want := state.(modelKey).step(input.(call))
		return want == output.(answer), next
	},
}

func TestHistoriesAreLinearizable(t *testing.T) {
	outcomes := map[string]int{}
	histories, calls, recoveries := rounds(25, 1500), 0, uint64(0)
	for round := range histories {
		history, healed := recordHistory(t, round)
		recoveries += healed
		require.Equal(t, porcupine.Ok, porcupine.CheckOperationsTimeout(linearModel, history, 0), "history %d", round)
		for _, op := range history {
			if a := op.Output.(answer); a.err == nil && a.attempt > 1 {
				outcomes["taken over"]++
			} else {
				outcomes[fmt.Sprint(a.err)]++
			}
		}
		calls += len(history)
	}
	for _, outcome := range []any{"taken over", ErrInFlight, ErrCompleted, ErrFailed, ErrIndeterminate, ErrConflict, ErrStale, ErrNotFound} {
		assert.Positive(t, outcomes[fmt.Sprint(outcome)], "no call ended in %v", outcome)
	}
	assert.Positive(t, recoveries)
	t.Logf("%d histories with %d calls and %d recoveries", histories, calls, recoveries)
}

// recordHistory runs callers beside a clock and a compactor, and in two of five rounds on
// a disk that fails now and then. A call that is cancelled or gets ErrUnavailable is
// left out, so the history only holds if that call had no effect.
func recordHistory(t *testing.T, round int) (history []porcupine.Operation, recoveries uint64) {
	var flaky atomic.Bool
	var syncs atomic.Int64
	every := 60 + seeded(round).Int64N(100)
	opts := modelOptions(Options{Shards: 1 + round%2, FS: &faultfs.FS{FS: vfs.NewMem(), Hook: faultfs.Before(func(op faultfs.Op, _ string) error {
		if flaky.Load() && op == faultfs.Sync && syncs.Add(1)%every == 0 {
			return syscall.EIO
		}
		return nil
	})}})
	opts.tuning.healSpeedup, opts.tuning.patience = 1000, time.Minute
	if round%3 == 0 {
		opts.tuning.hashMask = collide
	}
	if round%4 < 2 {
		opts = packEagerly(opts)
	}
	f := newFixture(t, opts)
	defer func() { require.NoError(t, f.Close()) }()

	faulty := round%5 < 2
	flaky.Store(faulty)

	var mu sync.Mutex
	var order atomic.Int64
	record := func(c call, do func() answer) {
		began := order.Add(1)
		a := do()
		ended := order.Add(1)
		if faulty && errors.Is(a.err, ErrUnavailable) {
			time.Sleep(500 * time.Microsecond) // or one outage would use up the history
			return
		}
		mu.Lock()
		defer mu.Unlock()
		if !errors.Is(a.err, context.Canceled) {
			history = append(history, porcupine.Operation{Input: c, Call: began, Output: a, Return: ended})
		}
	}

	var callers, compactor sync.WaitGroup
	var done atomic.Bool
	compactor.Go(func() {
		for pass := 0; !done.Load(); pass++ {
			if err := f.compact(ctx, pass%4 == 0); !faulty || !errors.Is(err, ErrUnavailable) {
				assert.NoError(t, err)
			}
			runtime.Gosched()
		}
	})
	compactor.Go(func() {
		for !done.Load() {
			if err := f.tendIndex(ctx); !faulty {
				assert.NoError(t, err)
			}
			runtime.Gosched()
		}
	})
	for caller := range 6 {
		callers.Go(func() {
			random := seeded(round<<8 | caller)
			var grants []grant
			for i := range 150 {
				if random.IntN(25) == 0 {
					record(call{verb: verbTick}, func() answer { f.time.Advance(time.Second); return answer{} })
				}
				r := random.Uint32()
				c, tok := pickCall(caller*1000+i+1, [3]byte{byte(r), byte(r >> 8), byte(r >> 16)}, historyKeys, grants)
				callCtx, cancel := context.WithCancel(ctx)
				if r>>24 < 40 {
					go cancel()
				}
				record(c, func() (a answer) {
					if a, tok = perform(callCtx, f.Engine, c, tok); c.verb == verbClaim && a.err == nil {
						grants = append(grants, grant{c.id, c.key, tok})
					}
					return a
				})
				cancel()
			}
		})
	}
	callers.Wait()
	done.Store(true)
	compactor.Wait()

	flaky.Store(false)
	eventually(t, func() bool { return f.undoing.Load() == 0 && f.Compact(ctx) == nil })
	recoveries = f.stats().Recoveries

	f.reopen()
	for key := range historyKeys {
		c := call{verb: verbGet, key: key}
		record(c, func() answer { a, _ := perform(ctx, f.Engine, c, Token{}); return a })
	}
	return history, recoveries
}
