package logdb

import (
	"errors"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// Open opens an existing log and passes load each entry that no later one has
// replaced or outlived.
//
// It checks the log through a read-only database first. Opening for writing
// deletes the files that a damaged manifest or WAL no longer accounts for.
func Open(cfg Config, load func(Item)) (*Log, error) {
	head, err := cfg.readHead()
	if err != nil {
		return nil, err
	}
	l := &Log{cfg: cfg, wake: make(chan struct{}, 1), stopped: make(chan struct{}), snapshots: map[*Snapshot]struct{}{}}
	if l.db, err = cfg.openPebble(accessRead, nil); err != nil {
		return nil, err
	}
	last, err := l.lastFrame(head)
	if err == nil && last < head {
		err = damaged(head, "was synced, but the log ends before it")
	}
	if err == nil {
		err = l.recover(last, load)
	}
	if err == nil && cfg.ReadOnly {
		return l, nil
	}
	if err = errors.Join(err, l.db.Close()); err != nil {
		return nil, err
	}

	// This flushes the WAL, so what was recovered is durable even if it was never synced.
	l.mover = newMover()
	if l.db, err = cfg.openPebble(accessWrite, l.mover.flushed); err != nil {
		return nil, err
	}
	l.mover.start(l.db)
	l.writer = newFrameWriter(l.db, cfg.Keys)
	l.head, _ = cfg.Disk.OpenReadWrite(cfg.headPath(), vfs.WriteCategoryUnspecified) // the guard latches errors
	err = l.resume(last)
	go l.commitLoop()
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// lastFrame finds the end of the log, at or after the stretch of from. It keeps
// within the last stretch, since a step back from it would read a summary.
func (l *Log) lastFrame(from frameID) (last frameID, err error) {
	err = l.use(func() error {
		it, err := l.db.NewIter(nil)
		if err != nil {
			return err
		}
		stretch := from.stretch()
		for it.SeekGE(frameOf(stretch+1, 0).key()) {
			stretch = max(frameOfKey(it.Key()).stretch(), stretch+1)
		}
		if err := it.Error(); err != nil {
			return errors.Join(err, it.Close())
		}
		if it.SetBounds(frameOf(stretch, 0).key(), nil); it.Last() {
			last = frameOfKey(it.Key())
		}
		return it.Close()
	})
	return last, err
}

// resume finishes a seal or a drop that a crash interrupted.
func (l *Log) resume(last frameID) error {
	if found, err := l.lastFrame(last); err != nil {
		return err
	} else if found != last {
		return damaged(last, "is no longer the last one")
	}
	l.cfg.Disk.Fail(writeHead(l.head, l.cfg.ID, last))
	if last.index() == lastDataFrame {
		l.nextFrame = frameOf(last.stretch()+1, 1)
		l.activeBytes = 0
		l.cfg.Disk.Fail(l.seal(&batch{last: last, floor: l.floor.Load()}))
	}
	return l.finishDrops()
}
