package ranking

import (
	"math"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
)

const (
	// period is how long one Table is counted into. A Recent keeps the present one and the last.
	period = time.Hour
	// exactPerSecond is how many events in a second are all counted.
	exactPerSecond = 1024
	// surprise sets how rarely a bound from a sample is wrong: once in e to this power, over a million.
	surprise = 14
)

// A Recent ranks the events of the last one to two hours. It is safe for concurrent use.
// The zero value is ready. Several can share one Clock, and then cover the same time.
//
// Counting an event takes a lock and a lookup, which is too slow for a storm of replays.
// So a threshold at least doubles each time exactPerSecond events have been counted, until
// a timer resets it a second later. An event of size n below the threshold is counted with
// probability n/threshold, and then as the threshold. On average that adds n, and the
// events that are passed over write to no shared memory.
type Recent struct {
	shift atomic.Uint32 // the threshold is 1<<shift; changed under mu

	mu            sync.Mutex
	second        time.Duration // when counted was last zero
	counted       uint64        // events
	sum           uint64        // of their sizes
	period        int64         // that of present
	present, last sample
}

// A sample is what was counted in one period.
type sample struct {
	Table
	shift uint32 // the largest in force
}

// A Clock divides time into periods, from when it was made.
type Clock struct{ start time.Time }

// NewClock returns a Clock whose first period starts now.
func NewClock() Clock { return Clock{time.Now()} }

// Elapsed returns the time since the first period started.
func (c *Clock) Elapsed() time.Duration { return time.Since(c.start) }

// Since returns the start of the time that a ranking made at elapsed covers.
func (c *Clock) Since(elapsed time.Duration) time.Time {
	return c.start.Add(max(elapsed.Truncate(period)-period, 0)).UTC()
}

// Add counts an event of size n. serial is a number that differs from one event to
// the next. Its hash picks the sample, which is cheaper than a random number.
func (r *Recent) Add(clock *Clock, scope string, n, serial uint64) {
	shift := r.shift.Load()
	if threshold := uint64(1) << shift; hash(serial)&(threshold-1) < n {
		r.count(clock.Elapsed(), scope, max(n, threshold), shift)
	}
}

// hash keeps the sample from falling into step with callers that take turns.
func hash(x uint64) uint64 {
	const golden = 0x9e3779b97f4a7c15
	x *= golden
	high, low := bits.Mul64(x, x^0xa0761d6478bd642f)
	return high ^ low
}

func (r *Recent) count(now time.Duration, scope string, n uint64, shift uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.advance(now)
	r.present.Add(scope, n)

	exact := r.shift.Load() == 0
	if exact && now-r.second >= time.Second {
		r.second, r.counted, r.sum = now, 0, 0
	}
	r.sum += n
	if r.counted++; r.counted%exactPerSecond == 0 {
		if exact {
			// The next event cannot do this: once a storm is over, it would be passed over.
			time.AfterFunc(time.Second, r.stopSampling)
		}
		// A threshold below the usual size would spare nothing.
		r.shift.Store(max(r.shift.Load()+1, uint32(bits.Len64(r.sum/r.counted))))
	}
	r.present.shift = max(r.present.shift, shift, r.shift.Load())
}

func (r *Recent) stopSampling() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.shift.Store(0)
}

// advance forgets the periods that are too old. It needs r.mu.
func (r *Recent) advance(now time.Duration) {
	current := int64(now / period)
	if current <= r.period {
		return
	}
	if r.last = r.present; current > r.period+1 {
		r.last = sample{}
	}
	r.period, r.present = current, sample{shift: r.shift.Load()}
}

// Rank ranks the events since Clock.Since(elapsed).
func (r *Recent) Rank(elapsed time.Duration) idem.Ranking {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.advance(elapsed)
	ranking := Rank(&r.last.Table, &r.present.Table)
	if shift := max(r.last.shift, r.present.shift); shift > 0 {
		allowForSampling(&ranking, float64(uint64(1)<<shift))
	}
	return ranking
}

// allowForSampling widens the bounds by Chernoff's inequality, as if every event had met the largest threshold.
func allowForSampling(r *idem.Ranking, threshold float64) {
	slack := surprise * threshold
	above := func(n uint64) uint64 { return n + uint64(math.Ceil(slack+math.Sqrt(slack*slack+2*slack*float64(n)))) }
	below := func(n uint64) uint64 { return uint64(max(float64(n)-math.Sqrt(2*slack*float64(n)), 1)) }
	r.Sampled, r.OthersAtMost = true, above(r.OthersAtMost)
	for i, c := range r.Scopes() {
		r.Top[i].AtLeast, r.Top[i].AtMost = below(c.AtLeast), above(c.AtMost)
	}
}
