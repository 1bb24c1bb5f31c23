// Package trial puts one peer through every phase of the comparison.
package trial

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/bench/peers/internal/peer"
	"github.com/idemkv/idemkv/bench/peers/internal/report"
	"github.com/idemkv/idemkv/internal/workload"
)

// The two sets of sizes.
var (
	Full  = report.Sizes{Keys: 1_000_000, Phase: 1400 * time.Millisecond, ArrivalRate: 2000}
	Quick = report.Sizes{Keys: 10_000, Phase: 60 * time.Millisecond, ArrivalRate: 2000}
)

const (
	crowd         = 256
	replayCallers = 64
	recentKeys    = 10_000
)

// A section is a group of figures. The report has them in this order.
type section int

const (
	firstTimeRates section = iota
	replayRates
	latencies
	contentionRates
	costs
	sections
)

type trial struct {
	report.Sizes
	store   *peer.Store
	results workload.Bytes
	empty   footprint
	served  int // requests 0 to served-1 are completed
	figures [sections][]report.Figure
}

// Run opens a peer, measures it and removes it. It fails if the peer gives a wrong
// answer. The figure for memory is the process's, so nothing else should run in it.
func Run(ctx context.Context, p peer.Peer, sizes report.Sizes) (_ report.Peer, err error) {
	dir, err := os.MkdirTemp("", p.ID)
	if err != nil {
		return report.Peer{}, err
	}
	defer os.RemoveAll(dir)
	t := &trial{Sizes: sizes, results: workload.JSON()}
	if t.store, err = p.Open(ctx, dir); err != nil {
		return report.Peer{}, err
	}
	defer func() { err = errors.Join(err, t.store.Close()) }()
	measured := report.Peer{Identity: p.Identity, Version: t.store.Version}
	if t.store.KeyDivisor > 0 {
		t.Keys = max(t.Keys/t.store.KeyDivisor, 1)
		measured.Keys = t.Keys
	}

	// The phases that add keys for a fixed time come last, so that the others find
	// the same number of keys in every peer.
	for _, phase := range []func(context.Context) error{t.load, t.replays, t.size, t.arrivals, t.firstTimes, t.contention} {
		if err := phase(ctx); err != nil {
			return report.Peer{}, err
		}
	}
	measured.Figures = slices.Concat(t.figures[:]...)
	return measured, nil
}

func (t *trial) note(in section, name string, unit report.Unit, value float64) {
	t.figures[in] = append(t.figures[in], report.Figure{Name: name, Unit: unit, Value: value})
}

func (t *trial) result(i int) []byte { return t.results.Result(i, workload.ResultSize) }

func (t *trial) firstTime() workload.Op {
	return workload.FirstTime(t.store, t.results, workload.ResultSize)
}

func (t *trial) recent() int { return min(recentKeys, max(t.Keys/10, 1)) }

// load always serves the recent keys, so that they lie where real traffic leaves them.
func (t *trial) load(ctx context.Context) (err error) {
	if t.empty, err = measureFootprint(t.store.DataDir); err != nil {
		return err
	}
	preloaded := 0
	if t.store.Preload != nil {
		preloaded = t.Keys - t.recent()
		err := t.store.Preload(ctx, func(yield func(idemkv.Request, []byte) bool) {
			for i := range preloaded {
				if !yield(workload.Request(i), t.result(i)) {
					return
				}
			}
		})
		if err != nil {
			return fmt.Errorf("preloading: %w", err)
		}
	}
	if _, err := workload.Run(crowd, preloaded, t.Keys-preloaded, t.firstTime()); err != nil {
		return fmt.Errorf("loading: %w", err)
	}
	t.served = t.Keys
	if t.store.Tidy != nil {
		if err := t.store.Tidy(ctx); err != nil {
			return fmt.Errorf("tidying: %w", err)
		}
	}
	syscall.Sync() // so that no timed sync waits behind what the load left unwritten
	if err := awaitIdle(10 * t.Phase); err != nil {
		return err
	}
	return t.checkReplays(0, t.served)
}

func (t *trial) replays(context.Context) error {
	picks := 0 // runs on, so that a timed pass does not repeat its warm-up's keys
	for _, kind := range []struct {
		name   string
		latest int
		cold   bool
	}{{"hot replay", 1, false}, {"recent replay", t.recent(), false}, {"cold replay", t.Keys, true}} {
		replay := closedLoop(replayCallers, workload.Replay(t.store, t.results, workload.ResultSize, t.Keys-kind.latest, kind.latest))
		if kind.cold {
			if err := readFiles(t.store.DataDir); err != nil {
				return err
			}
			if _, err := runFor(t.Phase, &picks, replayCallers, replay); err != nil {
				return fmt.Errorf("warming up: %w", err)
			}
		}
		s, err := runFor(t.Phase, &picks, replayCallers, replay)
		if err != nil {
			return fmt.Errorf("%s: %w", kind.name, err)
		}
		t.note(replayRates, kind.name, report.RequestsPerSecond, s.Rate())
	}
	return nil
}

func (t *trial) size(context.Context) error {
	full, err := measureFootprint(t.store.DataDir)
	t.note(costs, "memory", report.BytesPerKey, float64(max(full.memory-t.empty.memory, 0))/float64(t.Keys))
	t.note(costs, "disk", report.BytesPerKey, float64(max(full.disk-t.empty.disk, 0))/float64(t.Keys))
	return err
}

// arrivalPhases makes the run long enough that no single stall decides its p99. A young
// PostgreSQL stops for some 40 ms whenever it creates a WAL file, every few seconds.
const arrivalPhases = 10

func (t *trial) arrivals(context.Context) error {
	n := max(int(arrivalPhases*t.Phase.Seconds()*float64(t.ArrivalRate)), 1)
	s, err := openLoop(t.ArrivalRate, t.served, n, t.firstTime())
	if err != nil {
		return fmt.Errorf("fixed arrival rate: %w", err)
	}
	t.served += n
	for _, percentile := range []float64{50, 99, 99.9} {
		name := fmt.Sprintf("p%g at %s arrivals/s", percentile, report.Number(float64(t.ArrivalRate)))
		t.note(latencies, name, report.Microseconds, float64(s.Quantile(percentile/100))/1e3)
	}
	return nil
}

func (t *trial) firstTimes(context.Context) error {
	for _, callers := range []int{1, 16, crowd} {
		name, duration := fmt.Sprintf("first-time, %d callers", callers), t.Phase
		switch callers {
		case 1:
			name = "first-time, 1 caller"
		case crowd:
			duration *= 3 // long enough to meet flushes and compactions
		}
		var s workload.Sample
		used, err := measureCPU(func() (err error) {
			s, err = runFor(duration, &t.served, callers, closedLoop(callers, t.firstTime()))
			return err
		})
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		t.note(firstTimeRates, name, report.RequestsPerSecond, s.Rate())
		if callers == crowd {
			t.note(costs, "CPU a request, client", report.Microseconds, used.client*1e6/float64(s.Requests))
			t.note(costs, "CPU a request, servers", report.Microseconds, used.servers*1e6/float64(s.Requests))
		}
	}
	return t.checkReplays(t.Keys, t.served)
}

func (t *trial) contention(context.Context) error {
	if err := awaitIdle(10 * t.Phase); err != nil {
		return err
	}
	firstRaced := t.served
	s, err := runFor(t.Phase, &t.served, 1, func(first, keys int) (workload.Sample, error) {
		return workload.Race(crowd, first, keys, t.contend, nil)
	})
	if err != nil {
		return fmt.Errorf("contention: %w", err)
	}
	t.note(contentionRates, fmt.Sprintf("%d callers on each key", crowd), report.RequestsPerSecond, s.Rate())
	return t.checkReplays(firstRaced, t.served)
}
