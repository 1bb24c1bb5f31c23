package idemkv

import (
	"fmt"
	"time"
)

// A clock tells the store's time. By default it starts at the wall time or the
// last stored time, whichever is later, and follows the monotonic clock from
// there, so that a step of the wall clock neither expires nor revives a key.
//
// A step forward leaves the store's time behind the wall's. That lag is stored
// and kept at the next Open, where making it up would expire keys early.
type clock struct {
	custom func() time.Time
	wall   func() time.Time
	origin time.Time
	offset int64 // the store's time at origin
}

func newClock(custom, wall func() time.Time) (clock, error) {
	c := clock{custom: custom, wall: wall, origin: time.Now(), offset: wall().UnixNano()}
	if custom != nil {
		if year := custom().UTC().Year(); year < 1970 || year > 2150 {
			return c, fmt.Errorf("%w: Now returns the year %d, outside 1970 to 2150", ErrInvalid, year)
		}
	}
	return c, nil
}

// lag returns how far the default clock is behind the wall clock, in whole seconds.
func (c *clock) lag() time.Duration {
	if c.custom != nil {
		return 0
	}
	return max(time.Duration(c.wall().UnixNano()-c.nanos()), 0).Round(time.Second)
}

// fallBack and catchUp must be called before the clock is shared.
func (c *clock) fallBack(lag time.Duration) { c.offset -= int64(lag) }

func (c *clock) catchUp(stored int64) {
	c.offset = max(c.offset, stored-int64(time.Since(c.origin)))
}

func (c *clock) nanos() int64 {
	if c.custom != nil {
		return c.custom().UnixNano()
	}
	return c.offset + int64(time.Since(c.origin))
}

// now returns a time that equals itself after a trip through the log.
func (c *clock) now() time.Time { return timeOf(c.nanos()) }

func timeOf(nanos int64) time.Time { return time.Unix(0, nanos) }
