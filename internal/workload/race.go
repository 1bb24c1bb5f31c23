package workload

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// Race has all callers run op for each of the keys from first on, released
// together for each key. It fails unless exactly one of them wins each key. The
// sample counts every call as a request. If done is not nil, it is called after each key.
func Race(callers, first, keys int, op func(ctx context.Context, key int) (won bool, err error), done func()) (Sample, error) {
	var (
		s       = Sample{Requests: callers * keys}
		round   sync.WaitGroup
		exited  sync.WaitGroup
		winners atomic.Int32
		errs    = make([]error, callers)
		took    = make([]time.Duration, callers)
		starts  = make([]chan int, callers)
	)
	for c := range starts {
		starts[c] = make(chan int, 1)
		exited.Go(func() {
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			for key := range starts[c] {
				began := time.Now()
				won, err := op(ctx, key)
				took[c], errs[c] = time.Since(began), err
				if won {
					winners.Add(1)
				}
				round.Done()
			}
		})
	}
	defer exited.Wait()
	defer func() {
		for _, start := range starts {
			close(start)
		}
	}()

	s.Latencies = make([]time.Duration, 0, s.Requests)
	err := s.measure(func(time.Time) error {
		for key := first; key < first+keys; key++ {
			round.Add(callers)
			for _, start := range starts {
				start <- key
			}
			round.Wait()
			if done != nil {
				done()
			}
			if err := errors.Join(errs...); err != nil {
				return err
			}
			if n := winners.Swap(0); n != 1 {
				return fmt.Errorf("key %d had %d winners", key, n)
			}
			s.Latencies = append(s.Latencies, took...)
		}
		return nil
	})
	return s, err
}

// Contend returns the op with which Race's callers ask c for each key.
func Contend(c Contender, results Bytes) func(context.Context, int) (bool, error) {
	return func(ctx context.Context, key int) (bool, error) {
		outcome, _, err := c.Serve(ctx, Request(key), results.Result(key, ResultSize))
		return outcome == Won, err
	}
}
