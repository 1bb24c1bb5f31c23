package logdb

import "slices"

// recover reads the summaries from the newest to the oldest, so that it knows of
// each entry whether a later one replaced it, and of each stretch whether it was dropped.
func (l *Log) recover(last frameID, load func(Item)) error {
	err := l.readFrame(last, func(f frame) error {
		if l.floor.Store(f.floor); f.kind != kindEntries || last.index() > lastDataFrame {
			return damaged(last, "is not one that a log can end in")
		}
		return nil
	})
	if err != nil {
		return err
	}
	floor := l.floor.Load()
	l.nextFloor, l.nextFrame = floor, last+1
	if err := l.rebuild(&l.active, last); err != nil {
		return err
	}
	l.activeBytes = l.active.usage.Bytes

	active := l.active.usage.Stretch
	r := recovery{floor: floor, load: load, ended: map[uint64][]Position{}, dropped: make([]bool, active-floor)}
	l.sealed = make([]Usage, active-floor) // until a marker says otherwise, a missing stretch is damage
	for i := range l.sealed {
		l.sealed[i].Stretch = floor + uint64(i)
	}
	var s summary
	if err := s.parse(active, l.active.summaryFrame()); err != nil {
		return err
	}
	if _, err := r.take(active, &s); err != nil {
		return err
	}
	for i := len(l.sealed) - 1; i >= 0; i-- {
		if r.dropped[i] {
			continue
		}
		if err := l.readSummary(floor+uint64(i), &s); err != nil {
			return err
		}
		if l.sealed[i], err = r.take(floor+uint64(i), &s); err != nil {
			return err
		}
	}
	l.sealed = slices.DeleteFunc(l.sealed, func(u Usage) bool { return r.dropped[u.Stretch-floor] })
	return nil
}

// A recovery is what the later stretches have said about the earlier ones.
type recovery struct {
	floor   uint64
	load    func(Item)
	later   int64                 // the latest time
	ended   map[uint64][]Position // by stretch
	dropped []bool                // from the floor on
}

// take loads the current entries of the next older stretch.
func (r *recovery) take(stretch uint64, s *summary) (Usage, error) {
	usage, replaced := s.emptyUsage(stretch), r.ended[stretch]
	slices.Sort(replaced) // as the items are
	for _, item := range s.items {
		for len(replaced) > 0 && replaced[0] < item.Position {
			replaced = replaced[1:]
		}
		// An entry that expired before a later stretch may have left the index, and
		// its key may have a new entry that does not name it. It must stay out.
		if !item.replaced && !item.Expired(r.later) && (len(replaced) == 0 || replaced[0] != item.Position) {
			usage.keep(item)
			r.load(item)
		}
	}
	delete(r.ended, stretch)
	r.later = max(r.later, s.time)

	for _, pos := range s.ends {
		switch id := locate(pos, r.floor); {
		case id.stretch() >= stretch: // it lies below the floor
		case isMarker(pos):
			g := gapOf(id)
			if g.first == r.floor || g.first+g.length > stretch {
				return usage, damaged(frameOf(stretch, summaryFrame), "marks a gap that cannot be")
			}
			for i := range g.length {
				r.dropped[g.first-r.floor+i] = true
			}
		case !r.dropped[id.stretch()-r.floor]:
			r.ended[id.stretch()] = append(r.ended[id.stretch()], pos)
		}
	}
	return usage, nil
}
