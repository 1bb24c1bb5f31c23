package logdb

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"

	"github.com/idemkv/idemkv/internal/salvage"
)

// A salvagedFrame is a frame that was read straight from one of Pebble's files.
type salvagedFrame struct {
	frame
	id       frameID
	sequence uint64

	slots int // how many entries it has
}

// remains are the tables and WALs in a log's directory, whatever the manifest says of them.
type remains struct {
	cfg       *Config
	files     map[uint64][]string // by segment, those that have frames of it
	bytes     int64
	corrected int
	// wal is the newest WAL, without its records.
	wal salvage.File
	// endsInWAL means that this WAL has a record that is newer than every table. Pebble flushes
	// a WAL only after it has begun the next one, so no later file can then be missing.
	endsInWAL bool
}

func (c *Config) readRemains(ctx context.Context) (*remains, error) {
	names, err := c.Disk.List(c.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	r := &remains{cfg: c, files: map[uint64][]string{}}
	slices.Sort(names)
	var newestWAL, inWAL, inTables uint64 // the last two are the highest sequence numbers
	for _, name := range names {
		number, isWAL, ok := salvage.ParseName(name)
		if !ok {
			continue
		}
		file, err := r.read(ctx, name)
		if err != nil {
			return nil, err
		}
		r.bytes, r.corrected = r.bytes+file.Size, r.corrected+file.Corrected
		var highest uint64
		for _, record := range file.Records {
			highest = max(highest, record.Sequence)
			if segment := frameOfKey(record.Key).segment(); !slices.Contains(r.files[segment], name) {
				r.files[segment] = append(r.files[segment], name)
			}
		}
		if !isWAL {
			inTables = max(inTables, highest)
		} else if number > newestWAL {
			newestWAL, inWAL, r.wal = number, highest, *file
			r.wal.Records = nil
		}
	}
	r.endsInWAL = inWAL > inTables
	return r, nil
}

func (r *remains) read(ctx context.Context, name string) (*salvage.File, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return salvage.Read(r.cfg.Disk.Unwrap(), r.cfg.Disk.PathJoin(r.cfg.Dir, name))
}

// eachSegment visits the segments that have a readable frame, in order. It holds the files of one at a time.
func (r *remains) eachSegment(ctx context.Context, visit func(*salvagedSegment) error) (err error) {
	var loaded map[string]*salvage.File
	var sequence uint64 // the highest so far
	for _, number := range slices.Sorted(maps.Keys(r.files)) {
		former, newest := loaded, map[frameID]salvage.Record{}
		loaded = map[string]*salvage.File{}
		for _, name := range r.files[number] {
			if loaded[name] = former[name]; loaded[name] == nil {
				if loaded[name], err = r.read(ctx, name); err != nil {
					return err
				}
			}
			for _, record := range loaded[name].Records {
				if id := frameOfKey(record.Key); id.segment() == number && record.Sequence >= newest[id].Sequence {
					newest[id] = record
				}
			}
		}

		s := &salvagedSegment{number: number}
		for _, id := range slices.Sorted(maps.Keys(newest)) {
			// Frames are written in order. One that is older than a frame before it was rolled
			// back after a failed write. A zero says nothing: it is what a compaction would leave.
			if record := newest[id]; record.Sequence == 0 || record.Sequence > sequence {
				sequence = max(sequence, record.Sequence)
				s.dropRolledBack(r.cfg, id, record.Sequence, loaded)
				s.add(r.cfg, id, record)
			}
		}
		if s.dropContradicted(r.cfg, loaded); len(s.frames) > 0 || s.summary != nil {
			if err := visit(s); err != nil {
				return err
			}
		}
	}
	return nil
}

// A salvagedSegment is the readable frames of a segment.
type salvagedSegment struct {
	number  uint64
	frames  []salvagedFrame // in order, without labels and summary
	summary *salvagedFrame
	parsed  summary
}

// add takes the next frame, unless it fails a check that an import would make.
func (s *salvagedSegment) add(cfg *Config, id frameID, record salvage.Record) {
	_ = decodeFrame(cfg.Keys, id, record.Value, func(f frame) error { // a frame with an error is lost
		f.payload = slices.Clone(f.payload)
		next := salvagedFrame{frame: f, id: id, sequence: record.Sequence}
		switch {
		case f.kind == kindSummary && s.parsed.parse(s.number, f) == nil:
			s.summary = &next
		case id.index() < labelsFrame && !s.ended():
			if err := s.countSlots(cfg, &next); err != nil {
				return err
			}
			s.frames = append(s.frames, next)
		}
		return nil
	})
}

func (s *salvagedSegment) countSlots(cfg *Config, f *salvagedFrame) error {
	var meta Meta
	return eachEntry(f.id, f.payload, func(_, replaces Position, entry []byte) error {
		f.slots++
		if old := s.find(locate(replaces, s.number)); replaces != 0 && old != nil && slotOf(replaces) > old.slots {
			return damaged(f.id, "replaces an entry that does not exist")
		}
		if len(entry) == 0 {
			return nil
		}
		return cfg.Describe(entry, &meta)
	})
}

func (s *salvagedSegment) find(id frameID) *salvagedFrame {
	i, found := slices.BinarySearchFunc(s.frames, id, func(f salvagedFrame, id frameID) int { return int(int64(f.id - id)) })
	if !found {
		return nil
	}
	return &s.frames[i]
}

func (s *salvagedSegment) ended() bool {
	return len(s.frames) > 0 && s.frames[len(s.frames)-1].kind == kindEnd
}

// needsSummary reports whether frames are lost whose entries the summary can name.
func (s *salvagedSegment) needsSummary() bool {
	return s.summary != nil && (!s.ended() || s.frames[len(s.frames)-1].id.index() >= len(s.frames))
}
