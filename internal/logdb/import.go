package logdb

import (
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
)

// An Importer makes a log from the frames of a Snapshot.
type Importer struct {
	cfg     Config
	source  *crypt.Keyring
	db      *pebble.DB
	writer  frameWriter
	stretch builder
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

// Add takes the next frame, and derives a stretch's summary after its last.
func (im *Importer) Add(number uint64, value []byte) error {
	id := frameID(number)
	// Open checks that each gap between stretches is marked.
	begins := id.index() == 0 && id > im.writer.id && (im.writer.id == 0 || im.writer.id.index() == summaryFrame)
	if !begins && (im.writer.id == 0 || id != im.writer.id+1) {
		return damaged(id, "is out of order")
	}
	if id.index() == 0 {
		im.stretch.reset(id.stretch())
	}
	err := openFrame(im.source, id, value, func(f frame) error {
		if id.index() >= labelsFrame {
			return damaged(id, "does not belong in a snapshot")
		}
		im.writer.put(id, f)
		err := im.stretch.addFrame(id, f, im.cfg.Describe)
		if f.kind == kindEnd {
			im.writer.putDerived(&im.stretch, f.floor)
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
