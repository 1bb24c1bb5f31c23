package workload

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

// An Op performs request number i. Its context is the caller's own, and can be
// cancelled like that of a real request.
type Op func(ctx context.Context, i int) error

// A Sample is the measurement of some requests.
type Sample struct {
	Requests  int
	Elapsed   time.Duration
	Latencies []time.Duration // of a random subset
	allocs    uint64
	allocated uint64
}

// maxLatencies is about how many requests are timed, since timing them all would slow a fast operation.
const maxLatencies = 200_000

// Run performs requests first to first+n-1. Each caller starts its next request
// as soon as its last one has returned.
func Run(callers, first, n int, op Op) (Sample, error) {
	return runPart(callers, first, n, n, op)
}

// runPart is Run for n of a measurement's total requests.
func runPart(callers, first, n, total int, op Op) (Sample, error) {
	s := Sample{Requests: n}
	stride := uint64(max(total/maxLatencies, 1))
	err := s.measure(func(start time.Time) error { return s.drive(start, callers, first, stride, op) })
	return s, err
}

func (s *Sample) measure(work func(start time.Time) error) error {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	start := time.Now()
	err := work(start)
	s.Elapsed = time.Since(start)
	runtime.ReadMemStats(&after)
	s.allocs, s.allocated = after.Mallocs-before.Mallocs, after.TotalAlloc-before.TotalAlloc
	return err
}

func (s *Sample) drive(start time.Time, callers, first int, stride uint64, op Op) error {
	var (
		n    = s.Requests
		next atomic.Int64
		mu   sync.Mutex
	)
	step := int(min(stride, 64)) // so that callers do not contend on next
	group, shared := errgroup.WithContext(context.Background())
	for range callers {
		group.Go(func() error {
			ctx, cancel := context.WithCancel(shared)
			defer cancel()
			var latencies []time.Duration
			for from := int(next.Add(int64(step))) - step; from < n; from = int(next.Add(int64(step))) - step {
				for i := first + from; i < first+min(from+step, n); i++ {
					timed, began := Mix(^uint64(i))%stride == 0, time.Duration(0)
					if timed {
						began = time.Since(start)
					}
					if err := op(ctx, i); err != nil {
						return err
					}
					if timed {
						latencies = append(latencies, time.Since(start)-began)
					}
				}
			}
			mu.Lock()
			defer mu.Unlock()
			s.Latencies = append(s.Latencies, latencies...)
			return nil
		})
	}
	return group.Wait()
}

// Add merges another sample into s.
func (s *Sample) Add(other Sample) {
	s.Requests += other.Requests
	s.Elapsed += other.Elapsed
	s.Latencies = append(s.Latencies, other.Latencies...)
	s.allocs += other.allocs
	s.allocated += other.allocated
}

// Rate returns requests per second.
func (s *Sample) Rate() float64 { return float64(s.Requests) / s.Elapsed.Seconds() }

// Quantile returns a quantile of the latencies.
func (s *Sample) Quantile(q float64) time.Duration {
	if len(s.Latencies) == 0 {
		return 0
	}
	slices.Sort(s.Latencies)
	return s.Latencies[int(q*float64(len(s.Latencies)-1))]
}

// Report makes the benchmark's figures, those of -benchmem included, per request.
func (s *Sample) Report(b *testing.B) {
	n := float64(s.Requests)
	b.ReportMetric(float64(s.Elapsed)/n, "ns/op")
	b.ReportMetric(float64(s.allocated)/n, "B/op")
	b.ReportMetric(float64(s.allocs)/n, "allocs/op")
	b.ReportMetric(s.Rate(), "req/s")
	b.ReportMetric(float64(s.Quantile(0.50))/1e3, "p50-µs")
	b.ReportMetric(float64(s.Quantile(0.99))/1e3, "p99-µs")
}

// Bench is Run as a benchmark, with n requests to an iteration, numbered from first.
func Bench(b *testing.B, callers, first, n int, op Op) Sample {
	b.Helper()
	var total Sample
	for b.Loop() {
		s, err := Run(callers, first+total.Requests, n, op)
		if err != nil {
			b.Fatal(err)
		}
		total.Add(s)
	}
	total.Report(b)
	return total
}

// Alternate gives each op n requests, in turns, so that a machine whose speed
// drifts treats them alike. The requests of all ops have distinct numbers.
func Alternate(callers, n, turns int, ops ...Op) ([]Sample, error) {
	samples := make([]Sample, len(ops))
	each, next := max(n/turns, 1), 0
	for turn := range turns {
		for k := range ops {
			k = (k + turn) % len(ops)
			s, err := runPart(callers, next, each, n, ops[k])
			if err != nil {
				return nil, err
			}
			samples[k].Add(s)
			next += each
		}
	}
	return samples, nil
}

// Scale returns full, or a hundredth of it under -short.
func Scale(full int) int {
	if testing.Short() {
		return max(full/100, 1)
	}
	return full
}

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
