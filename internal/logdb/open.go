package logdb

import (
	"errors"
	"math"
	"slices"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
)

const firstSegment = 1

// Create makes an empty log in a directory that holds none.
func Create(cfg Config, now int64) error { return createAt(cfg, firstSegment, now) }

func createAt(cfg Config, segment uint64, now int64) error {
	im, err := NewImporter(cfg, nil)
	if err != nil {
		return err
	}
	im.writer.put(frameOf(segment, 0), frame{kind: kindEntries, time: now, oldest: segment})
	return im.Close()
}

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
	l := &Log{
		cfg: cfg, refusal: ErrReadOnly, wake: make(chan struct{}, 1),
		snapshots: map[*Snapshot]struct{}{}, suspects: map[uint64]Suspect{},
	}
	var last frameID
	if err = l.inspect(head); err == nil {
		last, err = l.lastFrame(head)
	}
	if err == nil {
		err = l.recover(last, load)
	}
	if err == nil && !cfg.ReadOnly {
		err = l.startWriting(last)
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// Suspend closes the log's files after a failed write, but keeps what it knows. Writes
// that are queued fail. It must not race with Resume, Drop, Seal or Close.
func (l *Log) Suspend(failure error) {
	_ = l.stop(Suspended(failure)) // the failure is the cause of any error here
}

// Resume opens a suspended log again, once the guard is reset. After an error, Suspend it again.
//
// The log then holds exactly the writes that were acknowledged, so positions stay valid, and
// the time taken does not depend on the number of entries. Whatever follows them in the
// files is removed unread: after a failed sync it may be in the page cache alone.
func (l *Log) Resume() error {
	if l.muddled != nil {
		return l.muddled
	}
	l.usageMu.Lock()
	acknowledged := l.acknowledgedLocked()
	l.usageMu.Unlock()
	if err := l.inspect(acknowledged); err != nil {
		return err
	}
	return l.startWriting(acknowledged)
}

// acknowledgedLocked returns the last frame that is known to be durable.
func (l *Log) acknowledgedLocked() frameID {
	return frameOf(l.active.usage.Segment, len(l.active.frames)) - 1
}

func (l *Log) openDB(mode access, m *mover) error {
	db, err := l.cfg.openPebble(mode, m)
	l.using.Lock()
	defer l.using.Unlock()
	l.db = db
	return err
}

// inspect opens the database for reading, and checks that it reaches a frame that was synced.
// It reads no table, so damage in one does not keep a log from healing.
func (l *Log) inspect(synced frameID) error {
	if err := l.openDB(accessRead, nil); err != nil {
		return err
	}
	flushed, err := l.lastFlushed()
	if err != nil {
		return err
	}
	return l.iterate(flushed+1, math.MaxUint64-1, func(it *pebble.Iterator) error {
		// The WAL must go on where the tables end. Otherwise the manifest has lost its latest tables,
		// and opening for writing would delete them. If the WAL begins a segment, such a
		// loss has taken a summary too, and recover sees that.
		if it.First() && frameOfKey(it.Key()) != flushed+1 && frameOfKey(it.Key()).index() != 0 {
			return damaged(flushed+1, "is in no table that the manifest names")
		}
		if flushed < synced && !it.SeekGE(synced.key()) {
			return damaged(synced, "was synced, but is in none of the tables and .log files that can be read")
		}
		return nil
	})
}

// startWriting reopens the inspected database for writing, with last as its last frame.
func (l *Log) startWriting(last frameID) error {
	if err := errors.Join(l.removeLeftovers(), l.stop(l.refusal)); err != nil {
		return err
	}
	// Opening writes the WAL's frames to a new table, and starts a new manifest. So all that
	// is kept is durable, even if a sync of it has failed or never took place.
	mover := newMover(&l.cfg)
	if err := l.openDB(accessWrite, mover); err != nil {
		return err
	}
	mover.start(l.db)
	l.mover, l.writer = mover, newFrameWriter(l.db, l.cfg.Keys)
	l.head, _ = l.cfg.Disk.OpenReadWrite(l.cfg.headPath(), vfs.WriteCategoryUnspecified) // the guard latches errors
	if err := l.endAt(last); err != nil {
		return err
	}
	if last.index() == lastDataFrame { // its seal was interrupted
		l.cfg.Disk.Fail(l.seal(&batch{last: last, oldest: l.oldest.Load()}))
	}
	if err := l.finishDrops(); err != nil {
		return err
	}

	l.usageMu.Lock()
	next, activeBytes := l.acknowledgedLocked()+1, l.active.usage.Bytes
	l.usageMu.Unlock()
	l.queueMu.Lock()
	defer l.queueMu.Unlock()
	l.nextFrame, l.nextOldest, l.activeBytes, l.refusal = next, l.oldest.Load(), activeBytes, nil
	l.stopped = make(chan struct{})
	go l.commitLoop()
	return nil
}

// endAt durably removes the frames after last, so that their numbers can be used again.
func (l *Log) endAt(last frameID) error {
	found, err := l.lastFlushed() // opening has flushed them all
	if err != nil {
		return err
	}
	if found < last {
		return damaged(last, "is no longer there")
	}
	l.cfg.Disk.Fail(writeHead(l.head, l.cfg.ID, last))
	if found == last {
		return nil
	}
	l.cfg.Disk.Fail(l.head.Sync()) // first, since it may have named one of those frames
	return l.excise(last+1, found+1)
}

// lastFrame finds the end of the log, in or after the segment of from. It seeks forward to
// the last segment first, because Last over the whole log could read a damaged summary.
func (l *Log) lastFrame(from frameID) (last frameID, err error) {
	err = l.iterate(0, math.MaxUint64-1, func(it *pebble.Iterator) error {
		segment := from.segment()
		for it.SeekGE(frameOf(segment+1, 0).key()) {
			segment = max(frameOfKey(it.Key()).segment(), segment+1)
		}
		if err := it.Error(); err != nil {
			return err
		}
		if it.SetBounds(frameOf(segment, 0).key(), nil); it.Last() {
			last = frameOfKey(it.Key())
		}
		return nil
	})
	return last, err
}

// recover reads the summaries from the newest to the oldest. In that order it already
// knows which entries were replaced later, and which segments were dropped.
func (l *Log) recover(last frameID, load func(Item)) error {
	err := l.readFrame(last, func(f frame) error {
		if l.oldest.Store(f.oldest); f.kind != kindEntries || last.index() > lastDataFrame {
			return damaged(last, "is not one that a log can end in")
		}
		return nil
	})
	if err != nil {
		return err
	}
	oldest := l.oldest.Load()
	l.nextFrame = last + 1
	if err := l.rebuild(&l.active, last); err != nil {
		return err
	}

	active := l.active.usage.Segment
	c := parseCheckpoint(l.cfg.Checkpoint, last)
	l.ledgers, l.cfg.Checkpoint, l.unloaded, l.checkpointed = ledgers{}, nil, c.through, c.through
	r := recovery{
		oldest: oldest, load: load, ledgers: l.ledgers, checkpoint: &c, counted: map[Position]bool{},
		replaced: map[uint64][]Position{}, dropped: make([]bool, active-oldest),
	}
	l.sealed = make([]Usage, active-oldest) // until a marker says otherwise, a missing segment is damage
	for i := range l.sealed {
		l.sealed[i].Segment = oldest + uint64(i)
	}
	var s summary
	if err := s.parse(active, l.active.derive(summaryFrame)); err != nil {
		return err
	}
	if _, err := r.take(active, &s); err != nil {
		return err
	}
	delete(l.ledgers, active) // its seal fills that in
	for i := len(l.sealed) - 1; i >= 0; i-- {
		segment := oldest + uint64(i)
		if segment <= c.through {
			u, listed := c.usages[segment]
			if r.dropped[i] = r.dropped[i] || !listed; !r.dropped[i] {
				l.sealed[i] = r.resume(u)
			}
			continue
		}
		if r.dropped[i] {
			continue
		}
		if !r.onlyPinned && l.cfg.MaxLoad > 0 && r.loaded > l.cfg.MaxLoad {
			r.onlyPinned, l.unloaded = true, segment
		}
		if err := l.readSummary(segment, &s); err != nil {
			return err
		}
		if l.sealed[i], err = r.take(segment, &s); err != nil {
			return err
		}
	}
	l.latest.Store(r.later)
	l.sealed = slices.DeleteFunc(l.sealed, func(u Usage) bool { return r.dropped[u.Segment-oldest] })
	return nil
}

// A recovery collects what the segments read so far say about the older ones.
type recovery struct {
	oldest     uint64
	load       func(Item)
	loaded     int64
	onlyPinned bool // are loaded from here on
	ledgers    ledgers
	checkpoint *checkpoint
	counted    map[Position]bool     // the replaced entries that its usages have left out already
	later      int64                 // the latest time
	replaced   map[uint64][]Position // by segment
	dropped    []bool                // indexed by segment minus oldest
}

// take loads the current entries of the next older segment.
func (r *recovery) take(segment uint64, s *summary) (Usage, error) {
	usage, replaced := s.emptyUsage(segment), r.replaced[segment]
	slices.Sort(replaced) // the items are sorted too
	for i := range s.items {
		item := &s.items[i]
		for len(replaced) > 0 && replaced[0] < item.Position {
			replaced = replaced[1:]
		}
		isReplaced := item.replaced || len(replaced) > 0 && replaced[0] == item.Position
		if item.Pinned || isReplaced {
			r.ledgers.note(segment, item, isReplaced || item.Expired(r.later))
		}
		// An entry that expired before a later segment may have left the index, and
		// its key may have a new entry that does not name it. It must stay out.
		if isReplaced || item.Expired(r.later) {
			continue
		}
		if usage.keep(*item); item.Pinned || !r.onlyPinned {
			r.loaded++
			r.load(*item)
		}
	}
	delete(r.replaced, segment)
	r.later = max(r.later, s.time)

	for i, pos := range s.replaces {
		switch id := locate(pos, r.oldest); {
		case id.segment() >= segment: // it lies before the oldest segment
		case isMarker(pos):
			h := holeOf(id)
			if h.first == r.oldest || h.first+h.length > segment {
				return usage, damaged(frameOf(segment, summaryFrame), "marks a hole that cannot be")
			}
			for i := range h.length {
				r.dropped[h.first-r.oldest+i] = true
			}
		case !r.dropped[id.segment()-r.oldest]:
			r.replaced[id.segment()] = append(r.replaced[id.segment()], pos)
			if id.segment() <= r.checkpoint.through && r.checkpoint.has(segment, i) {
				r.counted[pos] = true
			}
		}
	}
	return usage, nil
}
