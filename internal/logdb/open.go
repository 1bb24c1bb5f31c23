package logdb

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"slices"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/idemkv/idemkv/internal/disk"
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
	l.mover = &mover{wake: make(chan struct{}, 1)}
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

// resume finishes a seal or a drop that a crash interrupted.
func (l *Log) resume(last frameID) error {
	if found, err := l.lastFrame(last); err != nil {
		return err
	} else if found != last {
		return damaged(last, "is no longer the last one")
	}
	l.cfg.Disk.Fail(writeHead(l.head, l.cfg.ID, last))
	if last.index() == lastDataFrame {
		l.nextFrame = frameOf(last.segment()+1, 1)
		l.activeBytes = 0
		l.cfg.Disk.Fail(l.seal(&batch{last: last, oldest: l.oldest.Load()}))
	}
	return l.finishDrops()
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
	l.nextOldest, l.nextFrame = oldest, last+1
	if err := l.rebuild(&l.active, last); err != nil {
		return err
	}
	l.activeBytes = l.active.usage.Bytes

	active := l.active.usage.Segment
	r := recovery{oldest: oldest, load: load, replaced: map[uint64][]Position{}, dropped: make([]bool, active-oldest)}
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
	for i := len(l.sealed) - 1; i >= 0; i-- {
		if r.dropped[i] {
			continue
		}
		if err := l.readSummary(oldest+uint64(i), &s); err != nil {
			return err
		}
		if l.sealed[i], err = r.take(oldest+uint64(i), &s); err != nil {
			return err
		}
	}
	l.sealed = slices.DeleteFunc(l.sealed, func(u Usage) bool { return r.dropped[u.Segment-oldest] })
	return nil
}

// A recovery collects what the segments read so far say about the older ones.
type recovery struct {
	oldest   uint64
	load     func(Item)
	later    int64                 // the latest time
	replaced map[uint64][]Position // by segment
	dropped  []bool                // indexed by segment minus oldest
}

// take loads the current entries of the next older segment.
func (r *recovery) take(segment uint64, s *summary) (Usage, error) {
	usage, replaced := s.emptyUsage(segment), r.replaced[segment]
	slices.Sort(replaced) // the items are sorted too
	for _, item := range s.items {
		for len(replaced) > 0 && replaced[0] < item.Position {
			replaced = replaced[1:]
		}
		// An entry that expired before a later segment may have left the index, and
		// its key may have a new entry that does not name it. It must stay out.
		if !item.replaced && !item.Expired(r.later) && (len(replaced) == 0 || replaced[0] != item.Position) {
			usage.keep(item)
			r.load(item)
		}
	}
	delete(r.replaced, segment)
	r.later = max(r.later, s.time)

	for _, pos := range s.replaces {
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
		}
	}
	return usage, nil
}

// The head file names a frame that was durable, so a log that ends before that frame
// is damaged. Pebble alone cannot tell: it takes a WAL or manifest that is missing or
// cut short for the result of a crash, and opens without what was in it.
//
// The file is overwritten after each sync, within one sector, and is itself
// synced only on Close. It can lag after a power loss, but is never ahead.
const (
	headName = "HEAD"
	headSize = 8 + 8 + 4
)

func encodeHead(id uint64, last frameID) []byte {
	buf := binary.LittleEndian.AppendUint64(make([]byte, 0, headSize), id)
	buf = binary.LittleEndian.AppendUint64(buf, uint64(last))
	return binary.LittleEndian.AppendUint32(buf, crc32.ChecksumIEEE(buf))
}

func writeHead(f vfs.File, id uint64, last frameID) error {
	_, err := f.WriteAt(encodeHead(id, last), 0)
	return err
}

func (c *Config) headPath() string { return c.Disk.PathJoin(c.Dir, headName) }

func (c *Config) readHead() (frameID, error) {
	buf, err := disk.ReadFile(c.Disk, c.headPath(), headSize+1)
	if err != nil {
		return 0, classify(err)
	}
	if len(buf) != headSize || crc32.ChecksumIEEE(buf[:16]) != binary.LittleEndian.Uint32(buf[16:]) {
		return 0, fmt.Errorf("%w: %s fails its checksum", ErrDamaged, c.headPath())
	}
	if binary.LittleEndian.Uint64(buf) != c.ID {
		return 0, fmt.Errorf("%w: %s belongs to another shard or store", ErrDamaged, c.Dir)
	}
	return frameID(binary.LittleEndian.Uint64(buf[8:])), nil
}
