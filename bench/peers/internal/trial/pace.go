package trial

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/idemkv/idemkv/internal/workload"
)

// A stint measures the n items of some work from first on.
type stint func(first, n int) (workload.Sample, error)

func closedLoop(callers int, op workload.Op) stint {
	return func(first, n int) (workload.Sample, error) { return workload.Run(callers, first, n, op) }
}

// runFor works for about d, in a few growing stints of at least least items. It
// numbers the items from *next, which it advances.
func runFor(d time.Duration, next *int, least int, work stint) (total workload.Sample, err error) {
	for done, n := 0, least; total.Elapsed < d*9/10; {
		s, err := work(*next, n)
		if err != nil {
			return total, err
		}
		total.Add(s)
		*next, done = *next+n, done+n
		fitting := int(float64(n) * float64(d-total.Elapsed) / float64(s.Elapsed))
		n = max(min(fitting, 8*done), least)
	}
	return total, nil
}

// openLoop starts n requests at even intervals, whether or not earlier ones have
// returned. Latency runs from when a request was due, so a stall counts against
// every request that it delays.
func openLoop(perSecond, first, n int, op workload.Op) (workload.Sample, error) {
	interval := time.Second / time.Duration(perSecond)
	ticks, start, err := startTicking(interval)
	if err != nil {
		return workload.Sample{}, err
	}
	defer ticks.Close()

	s := workload.Sample{Requests: n, Latencies: make([]time.Duration, n)}
	group, ctx := errgroup.WithContext(context.Background())
	var count [8]byte
	for i := 0; i < n && ctx.Err() == nil; i++ {
		due := start.Add(time.Duration(i+1) * interval)
		for time.Now().Before(due) {
			if _, err := ticks.Read(count[:]); err != nil {
				return s, errors.Join(err, group.Wait())
			}
		}
		group.Go(func() error {
			err := op(ctx, first+i)
			s.Latencies[i] = time.Since(due)
			return err
		})
	}
	err = group.Wait()
	s.Elapsed = time.Since(start)
	return s, err
}

// startTicking returns a file that becomes readable just after each multiple of
// interval from start. Go's timers wake an idle process up to a millisecond late,
// which is longer than most of these requests take.
func startTicking(interval time.Duration) (ticks *os.File, start time.Time, err error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, start, err
	}
	ticks = os.NewFile(uintptr(fd), "timer")
	period := unix.NsecToTimespec(int64(interval))
	start = time.Now()
	if err := unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Interval: period, Value: period}, nil); err != nil {
		return nil, start, errors.Join(err, ticks.Close())
	}
	return ticks, start, nil
}
