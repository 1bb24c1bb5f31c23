package logdb

import (
	"context"
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
)

// An Importer makes a log from the frames of a Snapshot.
type Importer struct {
	cfg    Config
	source *crypt.Keyring
	db     *pebble.DB
	mover  *mover
	writer frameWriter

	segment    builder
	lacking    bool   // the present segment lacks a frame
	oldest     uint64 // as the last frame has it
	incomplete []uint64
}

// NewImporter starts a log in a directory that holds none. The frames to come
// are encrypted under source, or not at all if that is nil.
func NewImporter(cfg Config, source *crypt.Keyring) (*Importer, error) {
	_ = cfg.Disk.MkdirAll(cfg.Dir, disk.DirMode) // the guard latches errors
	_ = disk.SyncDir(cfg.Disk, cfg.Disk.PathDir(cfg.Dir))
	mover := newMover(&cfg)
	db, err := cfg.openPebble(accessCreate, mover)
	if err != nil {
		return nil, err
	}
	return &Importer{cfg: cfg, source: source, db: db, mover: mover, writer: newFrameWriter(db, cfg.Keys)}, nil
}

// Add takes the next frame, and derives a segment's summary after its last. A segment
// that lacks frames must be followed by its summary instead.
func (im *Importer) Add(number uint64, value []byte) error {
	id, previous := frameID(number), im.writer.id
	begins := id.segment() != previous.segment()
	// Open checks that each hole between segments is marked.
	if id <= previous || id.index() == labelsFrame || begins && previous != 0 && previous.index() != summaryFrame {
		return damaged(id, "is out of order")
	}
	if begins {
		im.segment.reset(id.segment())
		im.lacking = id.index() != 0
	} else if id != previous+1 {
		im.lacking = true
	}
	err := decodeFrame(im.source, id, value, func(f frame) error { return im.add(id, f) })
	if err == nil && im.writer.batch.Len() >= maxBatchBytes {
		err = im.writer.commit(pebble.NoSync)
		im.mover.move(context.Background(), im.db) // here, so that level 0 never grows
	}
	return errors.Join(err, im.cfg.Disk.Err())
}

func (im *Importer) add(id frameID, f frame) error {
	im.writer.put(id, f)
	switch im.oldest = f.oldest; {
	case f.kind == kindSummary:
		im.incomplete, im.lacking = append(im.incomplete, id.segment()), false
		return new(summary).parse(id.segment(), f)
	case im.lacking:
		return nil
	}
	err := im.segment.addFrame(id, f, im.cfg.Describe)
	if f.kind == kindEnd {
		im.writer.putDerived(&im.segment, f.oldest)
	}
	return err
}

// Incomplete returns the segments that lack frames. See Log.Losses.
func (im *Importer) Incomplete() []uint64 { return im.incomplete }

// Close makes the log durable and ready for Open.
func (im *Importer) Close() (err error) {
	switch last := im.writer.id; {
	case im.lacking:
		err = damaged(last, "ends a segment that lacks frames, and has no summary")
	case last.index() == summaryFrame: // a log never ends in one
		im.writer.put(last+1, frame{kind: kindEntries, oldest: im.oldest})
	}
	err = errors.Join(err, im.writer.commit(pebble.NoSync), im.db.Flush())
	im.mover.move(context.Background(), im.db)
	if err = errors.Join(err, im.db.Close()); err == nil {
		err = disk.WriteFile(im.cfg.Disk, im.cfg.headPath(), encodeHead(im.cfg.ID, im.writer.id))
	}
	return errors.Join(im.cfg.Disk.Err(), err)
}
