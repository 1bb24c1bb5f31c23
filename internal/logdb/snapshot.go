package logdb

import (
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
)

// A Snapshot yields a prefix of the log that holds every write acknowledged
// before it was taken. Segments that are dropped meanwhile keep their disk
// space until it is closed. It is for one goroutine, and does not hold up the
// log's Close. It leaves out summaries and labels, which an Importer derives.
type Snapshot struct {
	log           *Log
	it            *pebble.Iterator // nil once closed
	started       bool
	segment, last uint64
}

// Snapshot takes a snapshot.
func (l *Log) Snapshot() (*Snapshot, error) {
	s := &Snapshot{log: l, segment: l.oldest.Load()}
	err := l.use(func() (err error) {
		if s.it, err = l.db.NewIter(nil); err != nil {
			return err
		}
		s.last = l.lastSegment()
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
		for ; s.segment <= s.last; s.segment, s.started = s.segment+1, false {
			step := s.it.Next
			if !s.started {
				s.it.SetBounds(frameOf(s.segment, 0).key(), frameOf(s.segment, labelsFrame).key())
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

// An Importer makes a log from the frames of a Snapshot.
type Importer struct {
	cfg     Config
	source  *crypt.Keyring
	db      *pebble.DB
	writer  frameWriter
	segment builder
}

// NewImporter starts a log in a directory that holds none. The frames to come
// are encrypted under source, or not at all if that is nil.
func NewImporter(cfg Config, source *crypt.Keyring) (*Importer, error) {
	_ = cfg.Disk.MkdirAll(cfg.Dir, disk.DirMode) // the guard latches errors
	_ = disk.SyncDir(cfg.Disk, cfg.Disk.PathDir(cfg.Dir))
	db, err := cfg.openPebble(accessCreate, nil)
	if err != nil {
		return nil, err
	}
	return &Importer{cfg: cfg, source: source, db: db, writer: newFrameWriter(db, cfg.Keys)}, nil
}

// Add takes the next frame, and derives a segment's summary after its last.
func (im *Importer) Add(number uint64, value []byte) error {
	id := frameID(number)
	// Open checks that each hole between segments is marked.
	begins := id.index() == 0 && id > im.writer.id && (im.writer.id == 0 || im.writer.id.index() == summaryFrame)
	if !begins && (im.writer.id == 0 || id != im.writer.id+1) {
		return damaged(id, "is out of order")
	}
	if id.index() == 0 {
		im.segment.reset(id.segment())
	}
	err := decodeFrame(im.source, id, value, func(f frame) error {
		if id.index() >= labelsFrame {
			return damaged(id, "does not belong in a snapshot")
		}
		im.writer.put(id, f)
		err := im.segment.addFrame(id, f, im.cfg.Describe)
		if f.kind == kindEnd {
			im.writer.putDerived(&im.segment, f.oldest)
		}
		return err
	})
	if err == nil && im.writer.batch.Len() >= maxBatchBytes {
		err = im.writer.commit(pebble.NoSync)
	}
	return errors.Join(err, im.cfg.Disk.Err())
}

// Close makes the log durable and ready for Open.
func (im *Importer) Close() error {
	err := errors.Join(im.writer.commit(pebble.NoSync), im.db.Flush(), im.db.Close())
	if err == nil {
		err = disk.WriteFile(im.cfg.Disk, im.cfg.headPath(), encodeHead(im.cfg.ID, im.writer.id))
	}
	return errors.Join(im.cfg.Disk.Err(), err)
}
