package idemkv

import (
	"reflect"
	"time"

	"github.com/idemkv/idemkv/internal/logdb"
)

// now returns the store time. If the wall clock has stepped, it first stores the new
// lag, so that what is written next shows the right time even after a kill. Replays
// use the clock directly, which spares them reading the wall clock.
func (e *Engine) now() time.Time {
	now, stepped := e.clock.watch()
	if stepped {
		_, _ = e.refreshDescriptor() // a failure is latched
	}
	return timeOf(now)
}

// refreshDescriptor stores the settings that have changed since Open, and returns
// the present descriptor.
func (e *Engine) refreshDescriptor() (descriptor, error) {
	e.savedMu.Lock()
	defer e.savedMu.Unlock()
	next := e.saved
	next.timeline = *e.clock.timeline.Load()
	if e.opts.ReadOnly || e.released {
		return next, nil
	}
	// A tool says nothing about the service's retention, as long as it adds no key.
	if next.Retention != e.rules.Retention {
		if counts := e.meter.Stats(); !e.opts.Tool || counts.Claims > counts.TakeOvers {
			next.setRetention(e.rules.Retention, e.opened)
		}
	}
	if reflect.DeepEqual(next, e.saved) {
		return next, nil
	}
	e.saved = next
	return next, e.dir.writeDescriptor(&next)
}

// raiseFormat must succeed before a log uses what that format brings.
func (e *Engine) raiseFormat(format int) error {
	e.savedMu.Lock()
	defer e.savedMu.Unlock()
	switch {
	case e.released:
		return ErrClosed
	case e.opts.ReadOnly:
		return logdb.ErrReadOnly
	case e.saved.Format >= format:
		return nil
	}
	e.saved.Format = format
	return e.dir.writeDescriptor(&e.saved)
}
