package idemkv

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// The engine knows two times. Store time never steps: the log holds it, and the rules
// judge leases, retention and quiet periods by it. Wall time is what people and logs
// use, and it jumps when someone sets the clock or the machine sleeps. The difference
// between them is the lag. Times are converted where they enter or leave the Engine,
// and the two kinds are never compared.

const (
	// lagTolerance is how far the lag can move before that counts as a step.
	lagTolerance = 250 * time.Millisecond
	// maxBlindDowntime is how much downtime the wall clock is believed for when the
	// system's uptime cannot confirm it, as after a reboot. A clock that comes up wrong
	// costs a key at most this much of its retention, and a longer outage only keeps keys longer.
	maxBlindDowntime = time.Hour
	// maxFormerLags bounds the descriptor of a machine that sleeps every day.
	maxFormerLags = 256
)

// A timeline is the stored history of the lag, as part of the descriptor.
type timeline struct {
	// Lag is the wall time minus the store time, since the last of FormerLags.
	Lag        time.Duration `json:"clockLag,omitempty"`
	FormerLags []formerLag   `json:"formerLags,omitempty"`
	// Boot is zero if the store last ran on Options.Now.
	Boot bootAnchor `json:"boot,omitzero"`
}

// A formerLag held up to a store time.
type formerLag struct {
	Lag   time.Duration `json:"lag"`
	Until int64         `json:"until,string"`
}

// A bootAnchor ties store time to the uptime of one boot of the system.
type bootAnchor struct {
	ID     string `json:"id"`
	Origin int64  `json:"origin,string"` // the store time at an uptime of zero
}

// wallOf returns the wall time at a store time, as the logs of that moment have it.
// But if that lies in the future, the wall clock was wrong then, and the lag that
// corrected it applies.
func (t *timeline) wallOf(stored int64) int64 {
	for _, former := range t.FormerLags {
		if wall := stored + int64(former.Lag); stored < former.Until && wall <= t.wallAtLastStep() {
			return wall
		}
	}
	return stored + int64(t.Lag)
}

func (t *timeline) wallAtLastStep() int64 {
	return t.FormerLags[len(t.FormerLags)-1].Until + int64(t.Lag)
}

// latestWallUpTo returns a wall time that no store time up to stored is shown after.
func (t *timeline) latestWallUpTo(stored int64) int64 {
	latest := stored + int64(t.Lag)
	for _, former := range t.FormerLags {
		latest = max(latest, min(min(stored, former.Until)+int64(former.Lag), t.wallAtLastStep()))
	}
	return latest
}

// stepped returns the timeline with another lag from the store time at on.
func (t timeline) stepped(at int64, lag time.Duration) *timeline {
	t.FormerLags, t.Lag = append(slices.Clone(t.FormerLags), formerLag{t.Lag, at}), lag
	if lags := t.FormerLags; len(lags) > maxFormerLags { // forget the smallest step
		size := func(i int) time.Duration { return (lags[i+1].Lag - lags[i].Lag).Abs() }
		smallest := 0
		for i := range len(lags) - 1 {
			if size(i) < size(smallest) {
				smallest = i
			}
		}
		t.FormerLags = slices.Delete(lags, smallest, smallest+1)
	}
	return &t
}

// A system is the machine's clocks. Tests replace it, to step the wall clock or to reboot.
type system struct {
	// wall returns the wall time, given a reading of time.Now.
	wall func(time.Time) int64
	// uptime names the present boot, and tells how long ago that was.
	uptime func() (bootID string, uptime time.Duration)
}

// thisSystem reads the uptime once and follows Go's clock from there, which also works
// under testing/synctest. Where a boot has no name, each process counts as one.
var thisSystem = func() system {
	id, uptime := readBoot()
	id, read := cmp.Or(id, rand.Text()), time.Now()
	return system{time.Time.UnixNano, func() (string, time.Duration) { return id, uptime + time.Since(read) }}
}()

// A clock tells the store time, and keeps the timeline up to date.
type clock struct {
	custom func() time.Time // Options.Now, which stands for both times
	system system
	origin time.Time
	start  int64 // the store time at origin

	stepping sync.Mutex
	timeline atomic.Pointer[timeline]
}

// init starts the clock of a new store, at the wall time.
func (c *clock) init(custom func() time.Time, sys system) error {
	if custom != nil {
		if year := custom().UTC().Year(); year < 1970 || year > 2150 {
			return fmt.Errorf("%w: Now returns the year %d, outside 1970 to 2150", ErrInvalid, year)
		}
	}
	c.custom, c.system, c.origin = custom, sys, time.Now()
	c.start = sys.wall(c.origin)
	c.timeline.Store(new(timeline))
	return nil
}

// resume goes on from a stored timeline and the latest stored time. It must be called
// before the clock is shared.
//
// The wall clock says how long the store was closed. It may have stepped meanwhile,
// so it is believed only as far as the system's uptime allows.
func (c *clock) resume(t timeline, latest int64) {
	if n := len(t.FormerLags); n > 0 { // an idle store can have noted a step long after its last write
		latest = max(latest, t.FormerLags[n-1].Until)
	}
	if c.custom != nil {
		// Taking over from the default clock must not turn store time back.
		if behind := latest - (c.custom().UnixNano() - int64(t.Lag)); behind > 0 && t.Boot.ID != "" {
			t = *t.stepped(latest, t.Lag-time.Duration(behind))
		}
		t.Boot = bootAnchor{}
		c.timeline.Store(&t)
		return
	}
	bootID, uptime := c.system.uptime()
	limit := latest + int64(maxBlindDowntime)
	if t.Boot.ID == bootID {
		limit = t.Boot.Origin + int64(uptime)
	}
	c.origin = time.Now()
	c.start = max(min(c.system.wall(c.origin)-int64(t.Lag), limit), latest)
	if origin := c.start - int64(uptime); t.Boot.ID != bootID || time.Duration(origin-t.Boot.Origin).Abs() > lagTolerance {
		t.Boot = bootAnchor{bootID, origin}
	}
	if lag := time.Duration(c.system.wall(c.origin) - c.start); (lag - t.Lag).Abs() > lagTolerance {
		c.start = max(c.start, latest+1) // so that no stored time falls after the step
		t = *t.stepped(c.start, lag)
	}
	c.timeline.Store(&t)
}

// nanos returns the store time.
func (c *clock) nanos() int64 {
	if c.custom != nil {
		return c.custom().UnixNano() - int64(c.timeline.Load().Lag)
	}
	return c.start + int64(time.Since(c.origin))
}

// now returns the store time, as a value that equals itself after a trip through the log.
func (c *clock) now() time.Time { return timeOf(c.nanos()) }

func timeOf(nanos int64) time.Time { return time.Unix(0, nanos) }

// watch is nanos, but also reads the wall clock, and reports whether it found a new step.
func (c *clock) watch() (now int64, stepped bool) {
	if c.custom != nil {
		return c.nanos(), false
	}
	now, lag := c.readBoth()
	if (lag - c.timeline.Load().Lag).Abs() <= lagTolerance {
		return now, false
	}
	c.stepping.Lock()
	defer c.stepping.Unlock()
	// A second reading rules out a thread that was paused between the two clocks.
	now, lag = c.readBoth()
	t := c.timeline.Load()
	if stepped = (lag - t.Lag).Abs() > lagTolerance; stepped {
		c.timeline.Store(t.stepped(now, lag))
	}
	return now, stepped
}

func (c *clock) readBoth() (now int64, lag time.Duration) {
	reading := time.Now()
	now = c.start + int64(reading.Sub(c.origin))
	return now, time.Duration(c.system.wall(reading) - now)
}

// wallOf converts a store time. The zero time stays zero.
func (c *clock) wallOf(stored time.Time) time.Time {
	if stored.IsZero() {
		return stored
	}
	return timeOf(c.timeline.Load().wallOf(stored.UnixNano()))
}

// show converts the times of a record that is about to leave the engine.
func (c *clock) show(rec *Record) {
	if t := c.timeline.Load(); t.Lag == 0 && len(t.FormerLags) == 0 {
		return
	}
	updated := rec.UpdatedAt
	for _, t := range [...]*time.Time{&rec.CreatedAt, &rec.UpdatedAt, &rec.LeaseUntil, &rec.ExpiresAt} {
		*t = c.wallOf(*t)
	}
	rec.ClockLag = rec.UpdatedAt.Sub(updated)
}
