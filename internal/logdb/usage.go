package logdb

import (
	"cmp"
	"slices"
)

// Usage tells how much of a stretch still matters. It guides what to drop and
// when, and nothing's safety rests on it.
type Usage struct {
	Stretch uint64
	Bytes   int64 // of its entries
	Live    int64 // of those not known to be replaced or expired
	Time    int64 // the latest stored in it
	// FirstDeadline is the earliest among the live entries. Due is when enough of
	// them will have expired to pay for another Survey.
	FirstDeadline, Due int64
}

func (u *Usage) keep(item Item) {
	u.Live += int64(item.Size)
	if item.Deadline != 0 && item.Deadline < u.FirstDeadline {
		u.FirstDeadline, u.Due = item.Deadline, item.Deadline
	}
}

func (s *summary) emptyUsage(stretch uint64) Usage {
	return Usage{Stretch: stretch, Bytes: s.bytes, Time: s.time, FirstDeadline: never, Due: never}
}

// Stretches returns the usage of each stretch, oldest first. The last one is active.
func (l *Log) Stretches() []Usage {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	return append(append(make([]Usage, 0, len(l.sealed)+1), l.sealed...), l.active.usage)
}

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
	if len(l.sealed) == 0 || stretch-l.sealed[0].Stretch >= uint64(len(l.sealed)) {
		return nil
	}
	return &l.sealed[stretch-l.sealed[0].Stretch]
}

// Survey shows keep the items of a sealed stretch, sets the stretch's usage by
// those that it keeps, and returns them in log order.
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
	usage.Due = due(kept, usage.Live)

	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if u := l.sealedLocked(stretch); u != nil {
		*u = usage
	}
	return kept, nil
}

// due returns when an eighth of the live bytes will have expired, or all that
// ever will. Surveys then cost a constant per entry, however deadlines are spread.
func due(items []Item, live int64) int64 {
	mortal := slices.DeleteFunc(slices.Clone(items), func(item Item) bool { return item.Deadline == 0 })
	slices.SortFunc(mortal, func(a, b Item) int { return cmp.Compare(a.Deadline, b.Deadline) })
	deadline, expired := int64(never), int64(0)
	for _, item := range mortal {
		if deadline, expired = item.Deadline, expired+int64(item.Size); expired >= live/8 {
			break
		}
	}
	return deadline
}
