package logdb

import (
	"errors"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/crypt"
)

// Read returns a copy of the entry at pos, or ErrDropped.
func (l *Log) Read(pos Position) (entry []byte, err error) {
	id := locate(pos, l.floor.Load())
	err = l.readFrame(id, func(f frame) (err error) {
		entry, err = copyEntry(id, f.payload, pos)
		return err
	})
	return entry, err
}

// A Reader is Read for positions in log order. It keeps the last frame.
type Reader struct {
	log     *Log
	id      frameID
	payload []byte
}

// NewReader returns a Reader for one goroutine.
func (l *Log) NewReader() *Reader { return &Reader{log: l} }

// Read is Log.Read.
func (r *Reader) Read(pos Position) ([]byte, error) {
	if id := locate(pos, r.log.floor.Load()); id != r.id {
		err := r.log.readFrame(id, func(f frame) error {
			r.id, r.payload = id, append(r.payload[:0], f.payload...)
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return copyEntry(r.id, r.payload, pos)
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

func (l *Log) lastStretch() uint64 {
	l.queueMu.Lock()
	defer l.queueMu.Unlock()
	return l.nextFrame.stretch()
}

// readFrame passes visit a frame that is valid until it returns.
func (l *Log) readFrame(id frameID, visit func(frame) error) error {
	return l.use(func() error {
		value, closer, err := l.db.Get(id.key())
		if errors.Is(err, pebble.ErrNotFound) {
			return l.missing(id)
		}
		if err != nil {
			return err
		}
		return errors.Join(openFrame(l.cfg.Keys, id, value, visit), closer.Close())
	})
}

// missing explains why a frame is not there.
func (l *Log) missing(id frameID) error {
	if id.stretch() < l.floor.Load() || id.stretch() > l.lastStretch() {
		return ErrDropped
	}
	return damaged(id, "is missing")
}

var plaintexts = sync.Pool{New: func() any { return new([]byte) }}

func openFrame(keys *crypt.Keyring, id frameID, value []byte, visit func(frame) error) (err error) {
	if keys != nil {
		buf := plaintexts.Get().(*[]byte)
		defer plaintexts.Put(buf)
		if value, err = keys.Open((*buf)[:0], uint64(id), value); err != nil {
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

// scan visits the frames of a stretch in order, from its start to last or to its
// end frame, and fails if one is missing. Visit must not call the log.
func (l *Log) scan(last frameID, visit func(frameID, frame) error) error {
	return l.use(func() error {
		id := frameOf(last.stretch(), 0)
		it, err := l.db.NewIter(&pebble.IterOptions{LowerBound: id.key(), UpperBound: (last + 1).key()})
		if err != nil {
			return err
		}
		ended := false
		for ok := it.First(); ok && frameOfKey(it.Key()) == id; ok = it.Next() {
			err = openFrame(l.cfg.Keys, id, it.Value(), func(f frame) error {
				ended = id == last || f.kind == kindEnd
				return visit(id, f)
			})
			if err != nil || ended {
				break
			}
			id++
		}
		if err = errors.Join(err, it.Close()); err == nil && !ended {
			return l.missing(id)
		}
		return err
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
