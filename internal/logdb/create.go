package logdb

import (
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
)

const firstStretch = 1

// Create makes an empty log in a directory that holds none.
func Create(cfg Config, now int64) error { return createAt(cfg, firstStretch, now) }

func createAt(cfg Config, stretch uint64, now int64) error {
	im, err := NewImporter(cfg, nil)
	if err != nil {
		return err
	}
	im.put(frameOf(stretch, 0), frame{kind: kindEntries, time: now, floor: stretch})
	return im.Close()
}

// An Importer makes a log from the frames of a Snapshot.
type Importer struct {
	cfg    Config
	source *crypt.Keyring
	db     *pebble.DB
	writer frameWriter
}

// NewImporter starts a log in a directory that holds none. The frames to come
// are encrypted under source, or not at all if that is nil.
func NewImporter(cfg Config, source *crypt.Keyring) (*Importer, error) {
	if err := disk.MkdirAll(cfg.Disk, cfg.Dir); err != nil {
		return nil, err
	}
	db, err := cfg.openPebble(accessCreate, nil)
	if err != nil {
		return nil, err
	}
	return &Importer{cfg: cfg, source: source, db: db, writer: newFrameWriter(db, cfg.Keys)}, nil
}

// Add takes the next frame.
func (im *Importer) Add(number uint64, value []byte) error {
	id := frameID(number)
	if id <= im.writer.id {
		return damaged(id, "is out of order")
	}
	err := openFrame(im.source, id, value, func(f frame) error {
		im.put(id, f)
		return nil
	})
	if err == nil && im.writer.batch.Len() >= maxBatchBytes {
		err = im.writer.commit(pebble.NoSync)
	}
	return errors.Join(err, im.cfg.Disk.Err())
}

func (im *Importer) put(id frameID, f frame) {
	im.writer.begin(id, f)
	im.writer.buf = append(im.writer.buf, f.payload...)
	im.writer.end()
}

// Close makes the log durable and ready for Open.
func (im *Importer) Close() error {
	err := errors.Join(im.writer.commit(pebble.NoSync), im.db.Flush(), im.db.Close())
	if err == nil {
		err = disk.WriteFile(im.cfg.Disk, im.cfg.headPath(), encodeHead(im.cfg.ID, im.writer.id))
	}
	return errors.Join(im.cfg.Disk.Err(), err)
}
