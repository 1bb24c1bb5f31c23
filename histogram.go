package idemkv

import (
	"math/bits"
	"sync/atomic"
	"time"
)

// A Histogram counts durations in buckets that double in width.
type Histogram struct {
	// Counts[i] is the number of observations above Bound(i-1), up to Bound(i).
	// The last bucket has no upper bound.
	Counts [32]uint64    `json:"counts"`
	Sum    time.Duration `json:"sumNanos"`
}

// Bound returns the upper bound of bucket i: 2 to the power of i microseconds.
func (Histogram) Bound(i int) time.Duration { return time.Microsecond << i }

// Count returns the number of observations.
func (h Histogram) Count() (n uint64) {
	for _, count := range h.Counts {
		n += count
	}
	return n
}

// Quantile returns the upper bound of the bucket that holds quantile q, or zero
// without observations.
func (h Histogram) Quantile(q float64) time.Duration {
	var seen uint64
	rank := q * float64(h.Count())
	for i, count := range h.Counts {
		if seen += count; count > 0 && float64(seen) >= rank {
			return h.Bound(i)
		}
	}
	return 0
}

type atomicHistogram struct {
	sum    atomic.Int64
	counts [len(Histogram{}.Counts)]atomic.Uint64
}

func (h *atomicHistogram) observe(d time.Duration) {
	bucket := bits.Len64(uint64(max(d-1, 0) / time.Microsecond))
	h.counts[min(bucket, len(h.counts)-1)].Add(1)
	h.sum.Add(int64(max(d, 0)))
}

func (h *atomicHistogram) addTo(sum *Histogram) {
	sum.Sum += time.Duration(h.sum.Load())
	for i := range h.counts {
		sum.Counts[i] += h.counts[i].Load()
	}
}
