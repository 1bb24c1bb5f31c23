package logdb

import "github.com/cockroachdb/pebble/v2"

// A Snapshot yields a prefix of the log that holds every write acknowledged
// before it was taken. Stretches that are dropped meanwhile keep their disk
// space until it is closed. It is for one goroutine, and does not hold up the
// log's Close. It leaves out summaries and labels, which an Importer derives.
type Snapshot struct {
	log           *Log
	it            *pebble.Iterator // nil once closed
	started       bool
	stretch, last uint64
}

// Snapshot takes a snapshot.
func (l *Log) Snapshot() (*Snapshot, error) {
	s := &Snapshot{log: l, stretch: l.floor.Load()}
	err := l.use(func() (err error) {
		if s.it, err = l.db.NewIter(nil); err != nil {
			return err
		}
		s.last = l.lastStretch()
		l.snapshotsMu.Lock()
		defer l.snapshotsMu.Unlock()
		l.snapshots[s] = struct{}{}
		return nil
	})
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Next appends the next frame to buf as it is stored, encrypted if the log is.
// After the last frame the number is zero.
func (s *Snapshot) Next(buf []byte) (number uint64, value []byte, err error) {
	err = s.log.use(func() error {
		for ; s.stretch <= s.last; s.stretch, s.started = s.stretch+1, false {
			step := s.it.Next
			if !s.started {
				s.it.SetBounds(frameOf(s.stretch, 0).key(), frameOf(s.stretch, labelsFrame).key())
				step, s.started = s.it.First, true
			}
			if step() {
				number, value = uint64(frameOfKey(s.it.Key())), append(buf, s.it.Value()...)
			}
			if err := s.it.Error(); number != 0 || err != nil {
				return err
			}
		}
		return nil
	})
	return number, value, err
}

// Close releases the snapshot.
func (s *Snapshot) Close() {
	s.log.using.RLock()
	defer s.log.using.RUnlock()
	s.closeIterator()
	s.log.snapshotsMu.Lock()
	defer s.log.snapshotsMu.Unlock()
	delete(s.log.snapshots, s)
}

func (s *Snapshot) closeIterator() {
	if s.it != nil {
		_ = s.it.Close() // Next has reported any error
		s.it = nil
	}
}
