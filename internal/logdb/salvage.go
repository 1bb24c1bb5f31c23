package logdb

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/salvage"
	"github.com/idemkv/idemkv/internal/wire"
)

// Check opens a log without changing it, and reads all of it.
func Check(ctx context.Context, cfg Config) error {
	l, err := Open(cfg.forChecking(), func(Item) {})
	if err != nil {
		return err
	}
	defer l.Close()
	for _, u := range l.Segments() {
		if err := errors.Join(ctx.Err(), l.Verify(u.Segment)); err != nil {
			return err
		}
	}
	return nil
}

func (c *Config) forChecking() Config {
	cfg := *c
	cfg.ReadOnly = true
	cfg.Disk = disk.NewGuard(cfg.Disk.Unwrap()) // damage can make Pebble give up, which a guard latches
	return cfg
}

// A Salvage is what can be saved of a damaged log.
type Salvage struct {
	// Lost are the periods whose entries may be gone without a trace.
	Lost []Period
	// Named is how many entries are lost whose hashes a summary still has.
	Named int
	// Corrected is how many flipped bits were put right.
	Corrected int
	// Latest is the latest time in the log.
	Latest int64
	// NeedBytes is the free space that Import needs.
	NeedBytes int64

	remains *remains
	survey  survey
	kept    []uint64 // the segments to import
}

// A Period is a span of time. From is zero for the log's start, and To is Unbounded for the present.
type Period struct{ From, To int64 }

// Unbounded is the end of a period that no later entry bounds.
const Unbounded = math.MaxInt64

// NewSalvage reads a log's files without Pebble, and changes nothing.
func NewSalvage(ctx context.Context, cfg Config) (*Salvage, error) {
	head, corrected, err := cfg.salvageHead()
	if err != nil {
		return nil, err
	}
	r, err := cfg.readRemains(ctx)
	if err != nil {
		return nil, err
	}
	s := &Salvage{remains: r, survey: newSurvey(), Corrected: r.corrected + corrected}
	var entries int64
	err = r.eachSegment(ctx, func(segment *salvagedSegment) error {
		s.survey.take(segment, cfg.Describe)
		for _, f := range segment.frames {
			entries += int64(f.slots)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}

	s.Latest = s.survey.latest
	s.Lost = s.survey.periods(s.endIsLost(head))
	for _, segment := range s.survey.segments {
		if s.survey.droppedAt(segment.number) == 0 {
			s.kept, s.Named = append(s.kept, segment.number), s.Named+segment.named
		}
	}
	// The new tables are no larger than the old files, but for the labels of keys, which those may lack.
	// The WALs of the import come on top.
	s.NeedBytes = r.bytes + entries*(labelSize+offsetSize) + min(s.survey.bytes, (memTables+1)*memTableBytes) + 1<<20
	return s, nil
}

// endIsLost reports whether acknowledged frames may follow the last readable one.
func (s *Salvage) endIsLost(head frameID) bool {
	r := s.remains
	switch {
	case head == 0: // files that are lost or cut short look like ones that were never written
		return true
	case head >= s.survey.next, r.wal.UnreadableTail: // the head can lag, so it does not vouch for the tail
		return true
	case r.endsInWAL:
		return false
	}
	// The last frames may have been rolled back, and those that took their numbers lost. Or the
	// head lags, and a WAL is lost. A closed WAL and the manifest together rule out both.
	return !r.wal.ClosedEmpty || s.survey.written > head || !r.cfg.pebbleHas(head)
}

// pebbleHas reports whether the manifest's tables are all there, and a frame can be read through it.
func (c *Config) pebbleHas(id frameID) bool {
	l := &Log{cfg: c.forChecking(), suspects: map[uint64]Suspect{}}
	defer l.Close()
	return l.inspect(id) == nil && l.readFrame(id, func(frame) error { return nil }) == nil
}

// salvageHead returns the frame that the head file names, or zero if that is unreadable.
func (c *Config) salvageHead() (head frameID, corrected int, err error) {
	buf, err := disk.ReadFile(c.Disk, c.headPath(), headSize+1)
	if salvage.IsPassing(err) {
		return 0, 0, err
	}
	var id uint64
	valid := func() bool {
		r := wire.NewReader(buf)
		id, head = r.Uint64(), frameID(r.Uint64())
		return bytes.Equal(buf, encodeHead(id, head))
	}
	if !valid() {
		if corrected = 1; !salvage.Search(buf, valid) {
			return 0, 0, nil
		}
	}
	if id != c.ID {
		return 0, 0, fmt.Errorf("%w: %s belongs to another shard or store; put the right directory in its place", ErrDamaged, c.Dir)
	}
	return head, corrected, nil
}

// markers returns the markers for the segments that are missing between the kept ones.
func (s *Salvage) markers() (markers []Position) {
	for i := 1; i < len(s.kept); i++ {
		markers = hole{s.kept[i-1] + 1, s.kept[i] - s.kept[i-1] - 1}.appendMarkers(markers)
	}
	return markers
}

// Import makes a valid log of the salvage in dir, with every entry at its old position. If
// entries were lost, those that they replaced are current again, beside any later ones.
func (s *Salvage) Import(ctx context.Context, dir string) error {
	cfg := *s.remains.cfg
	cfg.Dir = dir
	im, err := NewImporter(cfg, nil)
	if err != nil {
		return err
	}
	w, again := salvageWriter{importer: im}, newSurvey()
	err = s.remains.eachSegment(ctx, func(segment *salvagedSegment) error {
		again.take(segment, cfg.Describe)
		if _, kept := slices.BinarySearch(s.kept, segment.number); kept {
			w.putSegment(segment)
		}
		return w.err
	})
	if err == nil && !reflect.DeepEqual(again, s.survey) {
		err = errors.New("the files read differently the second time, so the disk may be failing; copy the store to another one, and repair the copy")
	}
	if err == nil {
		s.putLastSegment(&w)
	}
	return errors.Join(err, w.err, im.Close())
}

// putLastSegment ends the log in a new segment, which says what is missing before it.
func (s *Salvage) putLastSegment(w *salvageWriter) {
	oldest, id := uint64(firstSegment), frameOf(firstSegment, 0)
	if len(s.kept) > 0 {
		oldest, id = s.kept[0], frameOf(s.kept[len(s.kept)-1]+1, 0)
	}
	w.put(id, frame{kind: kindEntries, oldest: oldest})
	for markers := range slices.Chunk(s.markers(), lastSlot) {
		id++
		f := frame{kind: kindEntries, oldest: oldest}
		for i, marker := range markers {
			f.payload = appendEntry(f.payload, id.position(i+1), marker, Entry{})
		}
		w.put(id, f)
	}
}

// A salvageWriter passes frames to an Importer, until the first error.
type salvageWriter struct {
	importer *Importer
	buf      []byte
	err      error
}

func (w *salvageWriter) put(id frameID, f frame) {
	if w.err == nil {
		w.buf = append(f.appendHeader(w.buf[:0], id), f.payload...)
		w.err = w.importer.Add(uint64(id), w.buf)
	}
}

// emptySlots is the payload that stands in for a lost frame. Later entries may replace any of its slots.
var emptySlots = bytes.Repeat(appendEntry(nil, 0, 0, Entry{}), lastSlot)

// putSegment writes a segment as a sealed one.
func (w *salvageWriter) putSegment(s *salvagedSegment) {
	if s.needsSummary() {
		for _, f := range append(s.frames, *s.summary) {
			w.put(f.id, f.frame)
		}
		return
	}
	id, end := frameOf(s.number, 0), frame{kind: kindEnd}
	for _, f := range s.frames {
		for ; id < f.id; id++ {
			w.put(id, frame{kind: kindEntries, oldest: f.oldest, payload: emptySlots})
		}
		w.put(id, f.frame)
		id, end.time, end.oldest = id+1, max(end.time, f.time), f.oldest
	}
	if !s.ended() {
		w.put(id, end)
	}
}
