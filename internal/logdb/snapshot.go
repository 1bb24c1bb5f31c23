package logdb

import (
	"slices"

	"github.com/cockroachdb/pebble/v2"
)

// A Snapshot yields the frames that were acknowledged when it was taken. Segments that are
// dropped meanwhile keep their disk space until it is closed. It is for one goroutine, and
// does not hold up the log's Close.
//
// It leaves out summaries and labels, which an Importer derives. But if it has to skip
// frames that cannot be read, their segment's summary follows, to tell what they held.
type Snapshot struct {
	log    *Log
	it     *pebble.Iterator
	closed error // why it is nil

	segments      []Usage // those that are left; the last was active
	last          frameID
	activeSummary frame

	next       frameID
	positioned bool // it is at the frame before next
	skipped    bool // a frame of this segment
}

// Snapshot takes a snapshot.
func (l *Log) Snapshot() (*Snapshot, error) {
	s := &Snapshot{log: l}
	err := l.use(func() error {
		l.snapshotsMu.Lock()
		l.snapshots[s] = struct{}{}
		l.snapshotsMu.Unlock()
		return s.capture()
	})
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// capture holds usageMu, which Drop needs before it excises. So the iterator has every listed segment.
func (s *Snapshot) capture() (err error) {
	l := s.log
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	s.segments, s.last = append(slices.Clone(l.sealed), l.active.usage), l.acknowledgedLocked()
	s.next = frameOf(s.segments[0].Segment, 0)
	s.activeSummary = l.active.derive(summaryFrame)
	s.activeSummary.oldest = l.oldest.Load()
	s.it, err = l.db.NewIter(nil)
	return err
}

// Next appends the next frame to buf as it is stored, encrypted if the log is.
// After the last frame the number is zero.
func (s *Snapshot) Next(buf []byte) (number uint64, value []byte, err error) {
	for len(s.segments) > 0 {
		segment := s.segments[0].Segment
		id, value, err := s.read(min(frameOf(segment, labelsFrame), s.last+1), buf)
		switch {
		case IsLost(err):
			s.next, s.skipped = s.next+1, true
			continue
		case id != 0 || err != nil:
			return uint64(id), value, err
		case s.skipped:
			id = frameOf(segment, summaryFrame)
			value, err = s.summary(id, buf)
		}
		if s.segments, s.skipped = s.segments[1:], false; len(s.segments) > 0 {
			s.next = frameOf(s.segments[0].Segment, 0)
		}
		if s.positioned = false; id != 0 {
			return uint64(id), value, err
		}
	}
	return 0, nil, nil
}

// read appends the first frame from s.next up to, but not including, end. If there is none, id is zero.
func (s *Snapshot) read(end frameID, buf []byte) (id frameID, value []byte, err error) {
	if s.next >= end {
		return 0, nil, nil
	}
	err = s.log.use(func() error {
		if s.it == nil {
			return s.closed
		}
		step := s.it.Next
		if !s.positioned {
			s.it.SetBounds(s.next.key(), end.key())
			step = s.it.First
		}
		if s.positioned = step(); s.positioned {
			id, value = frameOfKey(s.it.Key()), append(buf, s.it.Value()...)
			s.next, s.skipped = id+1, s.skipped || id != s.next
		}
		return s.it.Error()
	})
	return id, value, s.log.judge((end - 1).segment(), err)
}

func (s *Snapshot) summary(id frameID, buf []byte) ([]byte, error) {
	if id > s.last {
		plain := append(s.activeSummary.appendHeader(nil, id), s.activeSummary.payload...)
		if keys := s.log.cfg.Keys; keys != nil {
			return keys.NewEncrypter().Encrypt(buf, uint64(id), plain), nil
		}
		return append(buf, plain...), nil
	}
	s.next, s.positioned = id, false
	found, value, err := s.read(id+1, buf)
	if found == 0 && err == nil {
		err = damaged(id, "is missing")
	}
	return value, err
}

// Close releases the snapshot.
func (s *Snapshot) Close() {
	s.log.using.RLock()
	defer s.log.using.RUnlock()
	s.closeIterator(ErrClosed)
	s.log.snapshotsMu.Lock()
	defer s.log.snapshotsMu.Unlock()
	delete(s.log.snapshots, s)
}

func (s *Snapshot) closeIterator(why error) {
	if s.it != nil {
		_ = s.it.Close() // Next has reported any error
		s.it, s.closed = nil, why
	}
}
