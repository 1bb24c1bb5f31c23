// Package storetime is the engine's clock, which knows two times.
//
// Store time never steps. The log holds it, and leases, retention and quiet periods
// are judged by it. Wall time is what people and logs use, and it jumps when someone
// sets the clock or the machine sleeps. The difference between them is the lag. The
// engine converts times where they enter or leave it, and never compares the two kinds.
package storetime

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idemkv/idemkv/idem"
)

const (
	// lagTolerance is how far the lag can move before that counts as a step.
	lagTolerance = 250 * time.Millisecond
	// MaxBlindDowntime is how much downtime the wall clock is believed for when the
	// system's uptime cannot confirm it, as after a reboot. A clock that comes up wrong
	// costs a key at most this much of its retention, and a longer outage only keeps keys longer.
	MaxBlindDowntime = time.Hour
	// maxFormerLags bounds the descriptor of a machine that sleeps every day.
	maxFormerLags = 256
)

// A Timeline is the stored history of the lag, as part of the descriptor.
type Timeline struct {
	// Lag is the wall time minus the store time, since the last of FormerLags.
	Lag        time.Duration `json:"clockLag,omitempty"`
	FormerLags []formerLag   `json:"formerLags,omitempty"`
	// Boot is zero if the store last ran on Options.Now.
	Boot bootAnchor `json:"boot,omitzero"`
}

// A formerLag is a lag that held until a store time.
type formerLag struct {
	Lag   time.Duration `json:"lag"`
	Until int64         `json:"until,string"`
}

// A bootAnchor ties store time to the uptime of one boot of the system.
type bootAnchor struct {
	ID     string `json:"id"`
	Origin int64  `json:"origin,string"` // the store time at an uptime of zero
}

// wallOf returns what the wall clock showed at a store time, which is what the service's
// logs have. If that lies in the future, the wall clock was wrong, and the corrected lag applies.
func (t *Timeline) wallOf(stored int64) int64 {
	for _, former := range t.FormerLags {
		if wall := stored + int64(former.Lag); stored < former.Until && wall <= t.wallAtLastStep() {
			return wall
		}
	}
	return stored + int64(t.Lag)
}

// storedOf is the inverse of wallOf. A wall time that the clock has jumped over gets the lag after the jump.
func (t *Timeline) storedOf(wall int64) int64 {
	for _, former := range t.FormerLags {
		if stored := wall - int64(former.Lag); stored < former.Until && wall <= t.wallAtLastStep() {
			return stored
		}
	}
	return wall - int64(t.Lag)
}

func (t *Timeline) wallAtLastStep() int64 {
	return t.FormerLags[len(t.FormerLags)-1].Until + int64(t.Lag)
}

// LatestWallUpTo returns an upper bound on the wall times of all store times up to stored.
func (t *Timeline) LatestWallUpTo(stored int64) int64 {
	latest := stored + int64(t.Lag)
	for _, former := range t.FormerLags {
		latest = max(latest, min(min(stored, former.Until)+int64(former.Lag), t.wallAtLastStep()))
	}
	return latest
}

// stepped returns a copy of t in which the lag changes at the store time at.
func (t Timeline) stepped(at int64, lag time.Duration) *Timeline {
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

// A System is the machine's clocks. Tests replace it, to step the wall clock or to reboot.
type System struct {
	// Wall returns the wall time, given a reading of time.Now.
	Wall func(time.Time) int64
	// Uptime returns the ID of the present boot, and the time since it.
	Uptime func() (bootID string, uptime time.Duration)
}

// thisSystem reads the uptime once and follows Go's clock from there, which also works
// under testing/synctest. Where a boot has no name, each process counts as one.
var thisSystem = func() System {
	id, uptime := readBoot()
	id, read := cmp.Or(id, rand.Text()), time.Now()
	return System{time.Time.UnixNano, func() (string, time.Duration) { return id, uptime + time.Since(read) }}
}()

// A Clock tells the store time, and keeps the timeline up to date.
type Clock struct {
	custom func() time.Time // Options.Now, which stands for both times
	sys    System
	origin time.Time
	start  int64 // the store time at origin

	stepping sync.Mutex // held to record a step; a leaf lock
	lags     atomic.Pointer[Timeline]
}

// Init starts the clock at the wall time, as for a new store. A zero sys is this machine.
func (c *Clock) Init(custom func() time.Time, sys System) error {
	if custom != nil {
		if year := custom().UTC().Year(); year < 1970 || year > 2150 {
			return fmt.Errorf("%w: Now returns the year %d, outside 1970 to 2150", idem.ErrInvalid, year)
		}
	}
	if sys.Wall == nil {
		sys = thisSystem
	}
	c.custom, c.sys, c.origin = custom, sys, time.Now()
	c.start = sys.Wall(c.origin)
	c.lags.Store(new(Timeline))
	return nil
}

// Resume continues from a stored timeline and the latest stored time. It must be called
// before the clock is shared.
//
// The wall clock says how long the store was closed. It may have stepped meanwhile,
// so it is believed only as far as the system's uptime allows.
func (c *Clock) Resume(t Timeline, latest int64) {
	if n := len(t.FormerLags); n > 0 { // an idle store can have noted a step long after its last write
		latest = max(latest, t.FormerLags[n-1].Until)
	}
	if c.custom != nil {
		// Taking over from the default clock must not turn store time back.
		if behind := latest - (c.custom().UnixNano() - int64(t.Lag)); behind > 0 && t.Boot.ID != "" {
			t = *t.stepped(latest, t.Lag-time.Duration(behind))
		}
		t.Boot = bootAnchor{}
		c.lags.Store(&t)
		return
	}
	bootID, uptime := c.sys.Uptime()
	limit := latest + int64(MaxBlindDowntime)
	if t.Boot.ID == bootID {
		limit = t.Boot.Origin + int64(uptime)
	}
	c.origin = time.Now()
	c.start = max(min(c.sys.Wall(c.origin)-int64(t.Lag), limit), latest)
	if origin := c.start - int64(uptime); t.Boot.ID != bootID || time.Duration(origin-t.Boot.Origin).Abs() > lagTolerance {
		t.Boot = bootAnchor{bootID, origin}
	}
	if lag := time.Duration(c.sys.Wall(c.origin) - c.start); (lag - t.Lag).Abs() > lagTolerance {
		c.start = max(c.start, latest+1) // so that no stored time falls after the step
		t = *t.stepped(c.start, lag)
	}
	c.lags.Store(&t)
}

// Timeline returns the history of the lag, which is read-only.
func (c *Clock) Timeline() *Timeline { return c.lags.Load() }

// Nanos returns the store time.
func (c *Clock) Nanos() int64 {
	if c.custom != nil {
		return c.custom().UnixNano() - int64(c.lags.Load().Lag)
	}
	return c.start + int64(time.Since(c.origin))
}

// Now returns the store time, as a value that equals itself after a trip through the log.
func (c *Clock) Now() time.Time { return time.Unix(0, c.Nanos()) }

// Watch is Nanos, but also reads the wall clock, and reports whether it found a new step.
func (c *Clock) Watch() (now int64, stepped bool) {
	if c.custom != nil {
		return c.Nanos(), false
	}
	now, lag := c.readBoth()
	if (lag - c.lags.Load().Lag).Abs() <= lagTolerance {
		return now, false
	}
	c.stepping.Lock()
	defer c.stepping.Unlock()
	// A second reading rules out a thread that was paused between the two clocks.
	now, lag = c.readBoth()
	t := c.lags.Load()
	if stepped = (lag - t.Lag).Abs() > lagTolerance; stepped {
		c.lags.Store(t.stepped(now, lag))
	}
	return now, stepped
}

func (c *Clock) readBoth() (now int64, lag time.Duration) {
	reading := time.Now()
	now = c.start + int64(reading.Sub(c.origin))
	return now, time.Duration(c.sys.Wall(reading) - now)
}

// WallOf converts a store time. The zero time stays zero.
func (c *Clock) WallOf(stored time.Time) time.Time {
	if stored.IsZero() {
		return stored
	}
	return time.Unix(0, c.lags.Load().wallOf(stored.UnixNano()))
}

// Show converts the times of a record that is about to leave the engine.
func (c *Clock) Show(rec *idem.Record) {
	if t := c.lags.Load(); t.Lag == 0 && len(t.FormerLags) == 0 {
		return
	}
	updated := rec.UpdatedAt
	for _, t := range [...]*time.Time{&rec.CreatedAt, &rec.UpdatedAt, &rec.LeaseUntil, &rec.ExpiresAt} {
		*t = c.WallOf(*t)
	}
	rec.ClockLag = rec.UpdatedAt.Sub(updated)
}

// Take converts the times of a record that comes from another store. It keeps the deadlines from
// falling before the last update, as a step of either store's clock could make them.
func (c *Clock) Take(rec *idem.Record) {
	t := c.lags.Load()
	updated := t.storedOf(rec.UpdatedAt.UnixNano())
	rec.CreatedAt, rec.UpdatedAt, rec.ClockLag = time.Unix(0, t.storedOf(rec.CreatedAt.UnixNano())), time.Unix(0, updated), 0
	if !rec.LeaseUntil.IsZero() {
		rec.LeaseUntil = time.Unix(0, max(t.storedOf(rec.LeaseUntil.UnixNano()), updated))
	}
	if !rec.ExpiresAt.IsZero() {
		rec.ExpiresAt = time.Unix(0, max(t.storedOf(rec.ExpiresAt.UnixNano()), updated+1))
	}
}
