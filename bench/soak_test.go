package bench

import (
	"context"
	"io/fs"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

// allowance is the disk that does not depend on the data: the segment that is
// waiting to be dropped, and Pebble's WAL files.
const allowance = 96 << 20

// soakTurn is long enough for many compactions.
const soakTurn = 500_000

// A soak writes at full speed while keys expire. Its results do not compress.
type soak struct {
	retention time.Duration
	longer    int // every tenth key lives this many times longer
	periods   int // of the retention; the first half of them warms up, and the second measures the disk
}

func BenchmarkSoak(b *testing.B) {
	b.Run("one-retention", soak{3 * time.Second, 1, 14}.run)
	b.Run("mixed", soak{500 * time.Millisecond, 30, 100}.run)
}

func (s soak) run(b *testing.B) {
	if testing.Short() {
		s.retention /= 25
	}
	half := time.Duration(s.periods/2) * s.retention
	for b.Loop() {
		dir, clock := b.TempDir(), &soakClock{start: time.Now()}
		eng := openEngineAt(b, dir, idemkv.Options{Retention: s.retention, Now: clock.now})
		op, done := s.op(eng, s.retention, clock)
		_, next := drive(b, 0, half, op)
		stop := make(chan struct{})
		peaks := make(chan [2]float64)
		go func() { peaks <- s.watch(dir, done, stop) }()
		before := stats(b, eng)
		steady, next := drive(b, next, half, op)
		close(stop)
		peak, after := <-peaks, stats(b, eng)

		// In turns with a store in which nothing expires, since a machine's speed drifts.
		control, _ := s.op(openEngine(b, idemkv.Options{Now: time.Now}), idemkv.DefaultRetention, clock)
		var with, without workload.Sample
		for n := workload.Scale(soakTurn); with.Elapsed < half; next += n {
			with.Add(run(b, 256, next, n, op))
			clock.stopDuring(func() { without.Add(run(b, 256, next, n, control)) })
		}

		with.Report(b)
		b.ReportMetric(with.Rate()/without.Rate(), "x-no-compaction")
		b.ReportMetric(float64(with.Quantile(0.99))/float64(without.Quantile(0.99)), "p99/no-compaction")
		b.ReportMetric(peak[0], "peak-disk/live")
		b.ReportMetric(peak[1], "peak-less-allowance/live")
		b.ReportMetric(float64(after.Writes-before.Writes)/float64(steady.Requests)-2, "copies/req")
		b.ReportMetric(float64(after.RewrittenBytes), "rewritten-B")
	}
}

// A soakClock stands still while the other store has its turn, so that the soak goes on where it was.
// The store's own readings wait for that turn to end. Compaction reads the clock for each pass
// and each copy, so one that is under way pauses too, and finishes in its own store's time.
type soakClock struct {
	resumed       atomic.Pointer[chan struct{}] // during a stop
	start         time.Time
	lost, stopped atomic.Int64 // the time of earlier stops; the reading during one, or zero
}

func (c *soakClock) elapsed() time.Duration {
	running := time.Since(c.start)
	if stopped := c.stopped.Load(); stopped != 0 {
		return time.Duration(stopped)
	}
	return running - time.Duration(c.lost.Load())
}

func (c *soakClock) now() time.Time {
	if resumed := c.resumed.Load(); resumed != nil {
		<-*resumed
	}
	return c.start.Add(c.elapsed())
}

func (c *soakClock) stopDuring(turn func()) {
	reading := c.elapsed()
	c.stopped.Store(int64(reading))
	resumed := make(chan struct{})
	c.resumed.Store(&resumed)
	defer close(resumed)
	defer c.resumed.Store(nil)
	turn()
	c.lost.Store(int64(time.Since(c.start) - reading))
	c.stopped.Store(0)
}

// completions counts completed requests by the 10 ms in which they expire, so that
// the live data is known without asking the store.
type completions struct {
	clock    *soakClock
	expiring [1 << 14]atomic.Int64
}

func (c *completions) bucket(in time.Duration) int {
	return int(min((c.clock.elapsed()+in)/(10*time.Millisecond), time.Duration(len(c.expiring)-1)))
}

func (s soak) op(eng workload.Engine, retention time.Duration, clock *soakClock) (workload.Op, *completions) {
	noise, done := workload.Noise(), &completions{clock: clock}
	return func(ctx context.Context, i int) error {
		req := workload.Request(i)
		if req.Retention = retention; i%10 == 0 {
			req.Retention *= time.Duration(s.longer)
		}
		_, _, err := eng.Serve(ctx, req, noise.Result(i, workload.ResultSize))
		done.expiring[done.bucket(req.Retention)].Add(1)
		return err
	}, done
}

// liveRecordBytes is what one record holds: scope, key, operation, fingerprint,
// request ID, the token's 16 bytes, four times and the result.
const liveRecordBytes = 11 + 32 + 14 + 32 + 32 + 16 + 4*8 + workload.ResultSize

// watch returns the highest ratios of disk to live data, without and with the allowance.
func (s soak) watch(dir string, done *completions, stop <-chan struct{}) (peak [2]float64) {
	for {
		select {
		case <-stop:
			return peak
		case <-time.After(s.retention / 10):
		}
		var disk, live float64
		_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, _ error) error {
			if info, err := entry.Info(); err == nil { // files come and go
				disk += float64(info.Size())
			}
			return nil
		})
		for i := done.bucket(0); i < len(done.expiring); i++ {
			live += float64(done.expiring[i].Load()) * liveRecordBytes
		}
		peak[0], peak[1] = max(peak[0], disk/live), max(peak[1], (disk-allowance)/live)
	}
}

// drive runs op from request first on for about d, and returns the next unused number.
func drive(b *testing.B, first int, d time.Duration, op workload.Op) (total workload.Sample, next int) {
	for total.Elapsed < d {
		total.Add(run(b, 256, first+total.Requests, workload.Scale(soakTurn), op))
	}
	return total, first + total.Requests
}
