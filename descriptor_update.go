package idemkv

import (
	"time"

	"github.com/idemkv/idemkv/internal/logdb"
)

// refreshDescriptor stores the settings that have changed since Open, and returns
// the present descriptor.
func (e *Engine) refreshDescriptor() (descriptor, error) {
	e.savedMu.Lock()
	defer e.savedMu.Unlock()
	if e.opts.ReadOnly || e.released {
		return e.saved, nil
	}
	next := e.saved
	if lag := e.clock.lag(); (lag - next.ClockLag).Abs() > time.Second {
		next.ClockLag = lag
	}
	// A tool says nothing about the service's retention, as long as it adds no key.
	if next.Retention != e.rules.Retention {
		if counts := e.meter.Stats(); !e.opts.Tool || counts.Claims > counts.TakeOvers {
			next.setRetention(e.rules.Retention, e.opened)
		}
	}
	if next.ClockLag == e.saved.ClockLag && next.Retention == e.saved.Retention {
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
