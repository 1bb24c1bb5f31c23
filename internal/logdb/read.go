package logdb

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/crypt"
)

// Read returns a copy of the entry at pos, or ErrDropped.
func (l *Log) Read(pos Position) (entry []byte, err error) {
	id := locate(pos, l.oldest.Load())
	err = l.readFrame(id, func(f frame) (err error) {
		entry, err = copyEntry(id, f.payload, pos)
		return err
	})
	return entry, err
}

// Limits of one ReadRun. They keep it from holding up Close, and bound its memory.
const (
	maxRunEntries = 512
	maxRunBytes   = 1 << 20
)

// ReadRun is Read for ascending positions within one segment, at a fraction of the cost.
// It returns the entries of a prefix of positions, and at least one.
func (l *Log) ReadRun(positions []Position) (entries [][]byte, err error) {
	positions = positions[:min(len(positions), maxRunEntries)]
	entries = make([][]byte, 0, len(positions))
	oldest, bytes := l.oldest.Load(), 0
	// take copies the next entries from their frame.
	take := func(id frameID, f frame) error {
		for len(entries) < len(positions) && locate(positions[len(entries)], oldest) == id {
			entry, err := copyEntry(id, f.payload, positions[len(entries)])
			if err != nil {
				return err
			}
			entries, bytes = append(entries, entry), bytes+len(entry)
		}
		return nil
	}
	last := locate(positions[len(positions)-1], oldest)
	defer func() { err = l.judge(last.segment(), err) }()
	err = l.iterate(locate(positions[0], oldest), last, func(it *pebble.Iterator) (err error) {
		for err == nil && len(entries) < len(positions) && bytes < maxRunBytes {
			id, step := locate(positions[len(entries)], oldest), it.Next
			if !it.Valid() || frameOfKey(it.Key()) != id-1 {
				it.SetBounds(id.key(), (last + 1).key()) // SeekGE would read the blocks in between
				step = it.First
			}
			if !step() || frameOfKey(it.Key()) != id {
				return l.missing(id)
			}
			err = decodeFrame(l.cfg.Keys, id, it.Value(), func(f frame) error { return take(id, f) })
		}
		return err
	})
	return entries, err
}

// iterate runs do with an iterator over the frames from first to last. If the iterator
// fails, its error is returned, since do sees only a missing frame.
func (l *Log) iterate(first, last frameID, do func(*pebble.Iterator) error) error {
	return l.use(func() error {
		it, err := l.db.NewIter(&pebble.IterOptions{LowerBound: first.key(), UpperBound: (last + 1).key()})
		if err != nil {
			return err
		}
		err = do(it)
		return cmp.Or(it.Close(), err)
	})
}

func copyEntry(id frameID, payload []byte, pos Position) (entry []byte, err error) {
	err = eachEntry(id, payload, func(at, _ Position, data []byte) error {
		if at == pos {
			entry = slices.Clone(data)
		}
		return nil
	})
	if err == nil && len(entry) == 0 {
		return nil, damaged(id, "lacks an entry")
	}
	return entry, err
}

func (l *Log) lastSegment() uint64 {
	l.queueMu.Lock()
	defer l.queueMu.Unlock()
	return l.nextFrame.segment()
}

// readFrame passes visit a frame that is valid until it returns.
func (l *Log) readFrame(id frameID, visit func(frame) error) (err error) {
	defer func() { err = l.judge(id.segment(), err) }()
	return l.use(func() error {
		value, closer, err := l.db.Get(id.key())
		if errors.Is(err, pebble.ErrNotFound) {
			return l.missing(id)
		}
		if err != nil {
			return err
		}
		return errors.Join(decodeFrame(l.cfg.Keys, id, value, visit), closer.Close())
	})
}

// missing explains why a frame is not there.
func (l *Log) missing(id frameID) error {
	l.usageMu.Lock()
	dropped := id.segment() < l.active.usage.Segment && l.sealedLocked(id.segment()) == nil
	l.usageMu.Unlock()
	if dropped || id.segment() > l.lastSegment() {
		return ErrDropped
	}
	return damaged(id, "is missing")
}

var plaintexts = sync.Pool{New: func() any { return new([]byte) }}

func decodeFrame(keys *crypt.Keyring, id frameID, value []byte, visit func(frame) error) (err error) {
	if keys != nil {
		buf := plaintexts.Get().(*[]byte)
		defer plaintexts.Put(buf)
		if value, err = keys.Decrypt((*buf)[:0], uint64(id), value); err != nil {
			return damaged(id, "fails authentication")
		}
		*buf = value
	}
	f, err := parseFrame(id, value)
	if err != nil {
		return err
	}
	return visit(f)
}

// scan visits the frames of a segment in order, from its start to last or to its
// end frame, and fails if one is missing. Visit must not call the log.
func (l *Log) scan(last frameID, visit func(frameID, frame) error) (err error) {
	defer func() { err = l.judge(last.segment(), err) }()
	id := frameOf(last.segment(), 0)
	return l.iterate(id, last, func(it *pebble.Iterator) error {
		ended := false
		for ok := it.First(); ok && frameOfKey(it.Key()) == id; ok = it.Next() {
			err := decodeFrame(l.cfg.Keys, id, it.Value(), func(f frame) error {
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

// Scan visits the entries of a segment that were committed before the call, with
// bytes that are valid during the visit. Visit must not call the log.
func (l *Log) Scan(segment uint64, visit func(pos Position, entry []byte) error) error {
	last := l.lastFrameOf(segment)
	if last < frameOf(segment, 0) {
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

// lastFrameOf returns the last frame that a scan of a segment may need to read.
func (l *Log) lastFrameOf(segment uint64) frameID {
	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	if segment < l.active.usage.Segment {
		return frameOf(segment, labelsFrame-1)
	}
	return l.acknowledgedLocked()
}
