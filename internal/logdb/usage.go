package logdb

import (
	"math/bits"
	"slices"
)

// Usage tells how much of a stretch still matters. It guides what to drop and
// when, and no live entry's safety rests on it.
type Usage struct {
	Stretch uint64
	Bytes   int64 // of its entries
	Live    int64 // of those not known to be replaced or expired
	Ends    int   // how many entries of earlier stretches it replaces, which Drop may have to restate
	Time    int64 // the latest stored in it
	// No live entry expires before FirstDeadline. Due is when enough of them will
	// have expired to pay for another Survey.
	FirstDeadline, Due int64
}

func (u *Usage) keep(item Item) {
	u.Live += int64(item.Size)
	if item.Deadline != 0 && item.Deadline < u.FirstDeadline {
		u.FirstDeadline, u.Due = item.Deadline, item.Deadline
	}
}

func (s *summary) emptyUsage(stretch uint64) Usage {
	return Usage{Stretch: stretch, Bytes: s.bytes, Ends: len(s.ends), Time: s.time, FirstDeadline: never, Due: never}
}

// Stretches returns the usage of each stretch, oldest first. The last one is active.
func (l *Log) Stretches() []Usage {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	return append(append(make([]Usage, 0, len(l.sealed)+1), l.sealed...), l.active.usage)
}

// Oldest returns the oldest stretch.
func (l *Log) Oldest() uint64 { return l.floor.Load() }

// ActiveLive returns the bytes of the active stretch that are live at now.
func (l *Log) ActiveLive(now int64) (live int64) {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if l.active.usage.FirstDeadline > now {
		return l.active.usage.Live
	}
	for _, item := range l.active.items {
		if !item.replaced && !item.Expired(now) {
			live += int64(item.Size)
		}
	}
	return live
}

// Expired reports whether the item's deadline has come.
func (item Item) Expired(now int64) bool { return item.Deadline != 0 && item.Deadline <= now }

// accountLocked adds a committed batch to the active stretch.
func (l *Log) accountLocked(b *batch) error {
	for _, q := range b.entries {
		l.active.reach(locate(q.pos, b.first.stretch()), b.time)
		earlier, err := l.active.add(q.pos, q.replaces.Position, q.entry, l.cfg.Describe)
		if err != nil {
			return err
		}
		if !earlier {
			continue
		}
		if u := l.sealedLocked(locate(q.replaces.Position, l.floor.Load()).stretch()); u != nil {
			u.Live = max(u.Live-int64(q.replaces.Size), 0)
		}
	}
	l.active.reach(b.last, b.time)
	return nil
}

func (l *Log) sealedLocked(stretch uint64) *Usage {
	if i, found := l.searchLocked(stretch); found {
		return &l.sealed[i]
	}
	return nil
}

// Survey shows keep the items of a sealed stretch, sets the stretch's usage by
// those that it keeps, and returns them in log order. Keep may err towards true.
func (l *Log) Survey(stretch uint64, keep func(Item) bool) ([]Item, error) {
	var s summary
	if err := l.readSummary(stretch, &s); err != nil {
		return nil, err
	}
	usage := s.emptyUsage(stretch)
	kept := slices.DeleteFunc(s.items, func(item Item) bool { return !keep(item) })
	for _, item := range kept {
		usage.keep(item)
	}
	usage.Due = usage.due(kept)

	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if u := l.sealedLocked(stretch); u != nil {
		usage.Live = min(usage.Live, u.Live)
		*u = usage
	}
	return kept, nil
}

// due returns when about an eighth of the live bytes will have expired, or all that
// ever will. Surveys then cost a constant per entry, however deadlines are spread.
// It spares a sort by counting in buckets that double in width, and is never late.
func (u *Usage) due(live []Item) int64 {
	if u.FirstDeadline == never {
		return never
	}
	var buckets [64]struct{ bytes, earliest int64 }
	var latest, expired int64
	for _, item := range live {
		if item.Deadline == 0 {
			continue
		}
		b := &buckets[bits.Len64(uint64(item.Deadline-u.FirstDeadline))%len(buckets)]
		if b.bytes == 0 || item.Deadline < b.earliest {
			b.earliest = item.Deadline
		}
		b.bytes, latest = b.bytes+int64(item.Size), max(latest, item.Deadline)
	}
	for _, b := range buckets {
		if expired += b.bytes; 8*expired > u.Live {
			return b.earliest
		}
	}
	return latest
}
