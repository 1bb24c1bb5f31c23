package logdb

import (
	"context"
	"slices"

	"github.com/cockroachdb/pebble/v2"
)

// Drop removes a sealed stretch whose entries the caller no longer refers to. Only
// one goroutine may drop at a time. Unless the stretch is the oldest, it leaves a
// gap, and now must not be before its Time, which goes with it.
//
// The new floor or the gap's marker is synced first. That sync covers any copies
// of survivors, which Excise would not, and tells a restart that the loss is meant.
func (l *Log) Drop(stretch uint64, now int64) error {
	l.usageMu.Lock()
	i, _ := l.searchLocked(stretch)
	floor := l.floor.Load()
	if i == 0 {
		floor = l.followerLocked(0)
	}
	l.usageMu.Unlock()

	if i > 0 {
		var s summary
		if err := l.readSummary(stretch, &s); err != nil {
			return err
		}
		for _, pos := range l.bequest(stretch, s.ends) {
			if _, err := l.Append(Entry{}, Ref{Position: pos}, now); err != nil {
				return err
			}
		}
	}
	if err := l.mark(now, floor, false); err != nil {
		return err
	}

	l.usageMu.Lock()
	l.sealed = slices.Delete(l.sealed, i, i+1)
	l.floor.Store(floor)
	l.usageMu.Unlock()
	return l.excise(gap{stretch, 1})
}

// excise removes whatever Pebble holds of a gap.
func (l *Log) excise(g gap) error {
	return l.use(func() error {
		span := pebble.KeyRange{Start: frameOf(g.first, 0).key(), End: frameOf(g.first+g.length, 0).key()}
		return l.db.Excise(context.Background(), span)
	})
}

// finishDrops excises what a crash has left of dropped stretches. It is for Open.
func (l *Log) finishDrops() error {
	gaps := []gap{{0, l.floor.Load()}}
	for i := range l.sealed {
		if g := l.gapAfterLocked(i); g.length > 0 {
			gaps = append(gaps, g)
		}
	}
	for _, g := range gaps {
		empty := false
		err := l.iterate(frameOf(g.first, 0), frameOf(g.first+g.length, 0)-1, func(it *pebble.Iterator) error {
			empty = !it.First()
			return nil
		})
		if err != nil || !empty { // what cannot be read may go too
			if err := l.excise(g); err != nil {
				return err
			}
		}
	}
	return l.cfg.Disk.Err()
}
