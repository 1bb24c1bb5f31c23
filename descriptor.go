package idemkv

import (
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/idemkv/idemkv/internal/storedir"
)

// now returns the store time. If the wall clock has stepped, it first stores the new
// lag, so that what is written next shows the right time even after a kill. Replays
// use the clock directly, which spares them reading the wall clock.
func (e *Engine) now() time.Time {
	now, stepped := e.clock.Watch()
	if stepped {
		_, _ = e.refreshDescriptor() // a failure is latched
	}
	return timeOf(now)
}

// refreshDescriptor saves any change of the clock's lag or of the retention, and returns
// the present descriptor.
func (e *Engine) refreshDescriptor() (storedir.Descriptor, error) {
	e.savedMu.Lock()
	defer e.savedMu.Unlock()
	next := e.saved
	next.Timeline = *e.clock.Timeline()
	if e.opts.ReadOnly || e.released || e.restoring {
		return next, nil
	}
	// A tool's retention is not the service's, and counts only once the tool has added a key.
	if next.Retention != e.rules.Retention {
		if counts := e.meter.Stats(); !e.opts.Tool || counts.Claims > counts.TakeOvers {
			next.SetRetention(e.rules.Retention, e.opened)
		}
	}
	if reflect.DeepEqual(next, e.saved) {
		return next, nil
	}
	e.saved = next
	return next, e.dir.WriteDescriptor(&next)
}

// resetDisk lets writes through again after a failure, and begins with the descriptor: the
// last change to it may have been discarded, or may be in the page cache alone.
func (e *Engine) resetDisk() error {
	e.savedMu.Lock()
	defer e.savedMu.Unlock()
	e.dir.Disk.Reset()
	return e.dir.WriteDescriptor(&e.saved)
}

// Horizon implements Operable.
func (e *Engine) Horizon(context.Context) (Horizon, error) {
	now := e.now()
	desc, _ := e.refreshDescriptor() // usable reports a failure
	since := e.clock.WallOf(desc.RemembersSince(now))
	gaps := slices.DeleteFunc(slices.Clone(desc.Gaps), func(g Gap) bool { return g.To.Before(since) })
	return Horizon{Since: since, Gaps: gaps, Quarantined: e.held.quarantined.Load()}, e.usable()
}
