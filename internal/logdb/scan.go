package logdb

import "github.com/cockroachdb/pebble/v2"

// scan visits the frames of a stretch in order, from its start to last or to its
// end frame, and fails if one is missing. Visit must not call the log.
func (l *Log) scan(last frameID, visit func(frameID, frame) error) error {
	id := frameOf(last.stretch(), 0)
	return l.iterate(id, last, func(it *pebble.Iterator) error {
		ended := false
		for ok := it.First(); ok && frameOfKey(it.Key()) == id; ok = it.Next() {
			err := openFrame(l.cfg.Keys, id, it.Value(), func(f frame) error {
				ended = id == last || f.kind == kindEnd
				return visit(id, f)
			})
			if err != nil || ended {
				return err
			}
			id++
		}
		return l.missing(id)
	})
}

// Scan visits the entries of a stretch that were committed before the call, with
// bytes that are valid during the visit. Visit must not call the log.
func (l *Log) Scan(stretch uint64, visit func(pos Position, entry []byte) error) error {
	last := l.lastFrameOf(stretch)
	if last < frameOf(stretch, 0) {
		return nil
	}
	return l.scan(last, func(id frameID, f frame) error {
		return eachEntry(id, f.payload, func(pos, _ Position, entry []byte) error {
			if len(entry) == 0 {
				return nil
			}
			return visit(pos, entry)
		})
	})
}

// lastFrameOf bounds a scan of a stretch.
func (l *Log) lastFrameOf(stretch uint64) frameID {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if stretch < l.active.usage.Stretch {
		return frameOf(stretch, labelsFrame-1)
	}
	return frameOf(l.active.usage.Stretch, len(l.active.frames)) - 1
}
