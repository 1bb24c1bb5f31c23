package idemkv

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// Indeterminate implements Finder. It reads only the open records, which are in memory.
func (e *Engine) Indeterminate(ctx context.Context) iter.Seq2[Record, error] {
	return e.Find(ctx, Query{State: StateIndeterminate, WithResults: true})
}

// Find implements Finder. A lookup reads seven bytes for each key, reference and request ID
// in the store, unless it has both Scope and Key. To yield no record twice, Find keeps
// about 40 bytes for each one that it has yielded.
func (e *Engine) Find(ctx context.Context, q Query) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		s := search{Engine: e, ctx: ctx, query: q, yield: yield, seen: make(map[[2]uint64]struct{})}
		if err := s.run(); err != nil && !errors.Is(err, errSearchDone) {
			yield(Record{}, err)
		}
	}
}

// Horizon implements Operable.
func (e *Engine) Horizon(context.Context) (Horizon, error) {
	now := e.now()
	desc, _ := e.refreshDescriptor() // usable reports a failure
	since := e.clock.WallOf(desc.RemembersSince(now))
	gaps := slices.DeleteFunc(slices.Clone(desc.Gaps), func(g Gap) bool { return g.To.Before(since) })
	return Horizon{Since: since, Gaps: gaps, Quarantined: e.held.quarantined.Load()}, e.usable()
}

var errSearchDone = errors.New("search has all that it wants")

// A search reads the open records first, and then the log from its oldest segment. A record
// only ever moves in that direction, when it is settled or relocated, so none is missed.
// Quarantine alone moves one back, and then the open records are read once more.
type search struct {
	*Engine
	ctx   context.Context
	query Query
	yield func(Record, error) bool
	seen  map[[2]uint64]struct{} // 128-bit hashes of the scopes and keys that were yielded
}

func (s *search) run() error {
	if err := cmp.Or(s.query.Check(), s.ctx.Err(), s.usable()); err != nil {
		return err
	}
	s.now() // notices a step of the wall clock, which the query's times may already include
	if q := &s.query; q.Scope != "" && q.Key != "" {
		cur, err := s.read(s.ctx, q.Scope, q.Key, new(Stored))
		if err != nil {
			return err
		}
		return s.offer(cur, 0)
	}
	if err := s.searchOpenRecords(); err != nil {
		return err
	}
	if state := s.query.State; state != StateFree && !state.Settled() {
		return s.usable()
	}
	for i := range s.shards {
		if err := s.searchLog(&s.shards[i]); err != nil {
			return err
		}
	}
	if s.held.quarantined.Load() > 0 {
		return s.searchOpenRecords()
	}
	return nil
}

func (s *search) searchOpenRecords() error {
	// Start at random, so that a caller who stops early does not always see the same records.
	start := rand.IntN(len(s.stripes))
	for _, stripes := range [][]stripe{s.stripes[start:], s.stripes[:start]} {
		for stored := range openRecords(stripes) {
			if err := s.offer(stored, 0); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *search) searchLog(sh *shard) error {
	log := sh.log
	segments := log.Segments()
	for len(segments) > 0 {
		u := segments[0]
		segments = segments[1:]
		// A segment that was last written before Since has no record created after it,
		// unless the clock went back.
		if len(segments) > 0 && s.opts.Now == nil && !s.query.Since.IsZero() && timeOf(s.clock.Timeline().LatestWallUpTo(u.Time)).Before(s.query.Since) {
			continue
		}
		err := s.searchSegment(log, u.Segment, false)
		if errors.Is(err, ErrDamaged) {
			if err = unavailable(s.quarantine(sh, u.Segment, nil)); err == nil {
				err = s.searchSegment(log, u.Segment, true)
			}
		}
		if errors.Is(err, logdb.ErrDropped) { // its survivors are now at the end
			segments = slices.DeleteFunc(log.Segments(), func(next logdb.Usage) bool { return next.Segment <= u.Segment })
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (s *search) searchSegment(log *logdb.Log, segment uint64, damaged bool) error {
	if err := s.ctx.Err(); err != nil {
		return err
	}
	positions, err := s.candidates(log, segment, damaged)
	if err != nil {
		return unavailable(err)
	}
	var stored Stored
	for len(positions) > 0 {
		entries, err := log.ReadRun(positions)
		if err != nil {
			return unavailable(err)
		}
		for i, entry := range entries {
			if err := decodeEntry(entry, &stored); err != nil {
				return unavailable(err)
			}
			if err := s.offer(&stored, positions[i]); err != nil {
				return err
			}
		}
		positions = positions[len(entries):]
	}
	return nil
}

// candidates returns the settled entries of a segment that may match.
func (s *search) candidates(log *logdb.Log, segment uint64, damaged bool) (positions []logdb.Position, err error) {
	scan := log.Scan
	if damaged {
		scan = log.ScanReadable
	} else if label := cmp.Or(s.query.RequestID, s.query.Reference); label != "" {
		return log.Labelled(segment, s.labelOf(label))
	} else if s.query.Key != "" {
		if positions, err = log.Keyed(segment, s.labelOf(s.query.Key)); !errors.Is(err, logdb.ErrNoKeyLabels) {
			return positions, err
		}
	}
	var stored Stored
	now := s.clock.Now()
	err = scan(segment, func(pos logdb.Position, entry []byte) error {
		if !stateOfEntry(entry).Settled() {
			return nil
		}
		if err := decodeEntry(entry, &stored); err != nil {
			return err
		}
		if _, ok := s.selected(&stored, now); ok {
			positions = append(positions, pos)
		}
		return nil
	})
	return positions, err
}

// selected is Query.Select in wall time.
func (s *search) selected(stored *Stored, now time.Time) (Record, bool) {
	rec, live := (&Query{WithResults: s.query.WithResults}).Select(stored, now)
	s.clock.Show(&rec)
	return rec, live && s.query.Matches(&rec)
}

// offer yields a record if it matches and has not been yielded. A record from the log has
// a non-zero pos. If that entry has been replaced, the key's current record is offered instead.
func (s *search) offer(stored *Stored, pos logdb.Position) error {
	rec, ok := s.selected(stored, s.clock.Now())
	if !ok {
		return nil
	}
	if err := cmp.Or(s.ctx.Err(), s.usable()); err != nil {
		return err
	}
	if pos != 0 && !s.isCurrent(stored, pos) {
		cur, err := s.read(s.ctx, rec.Scope, rec.Key, new(Stored))
		if err != nil {
			return err
		}
		if rec, ok = s.selected(cur, s.clock.Now()); !ok {
			return nil
		}
	}

	sum := xxh3.HashString128Seed(rec.Key, xxh3.HashStringSeed(rec.Scope, ^s.desc.Seed))
	id := [2]uint64{sum.Hi, sum.Lo}
	if _, seen := s.seen[id]; seen {
		return nil
	}
	s.seen[id] = struct{}{}
	detach(&rec)
	if !s.yield(rec, nil) || len(s.seen) == s.query.Limit {
		return errSearchDone
	}
	return nil
}

// isCurrent reports whether a settled entry is sure to be its key's current one.
func (e *Engine) isCurrent(stored *Stored, pos logdb.Position) bool {
	r := e.routeOf(e.hashOf(stored.Scope, stored.Key))
	presence := r.stripe.Probe(r.hash, pos, false)
	return presence == index.Present || presence == index.Absent && r.shard.holdsPackedRecord(pos, stored)
}

// detach gives a record memory of its own. Otherwise it would share the checkpoint of an
// entry in the index, and keep alive a result that was not asked for.
func detach(rec *Record) {
	for _, s := range []*string{&rec.Scope, &rec.Key, &rec.Operation, &rec.Reference, &rec.Result.Type} {
		*s = strings.Clone(*s)
	}
	rec.RequestIDs = append([]string(nil), rec.RequestIDs...)
	for i, id := range rec.RequestIDs {
		rec.RequestIDs[i] = strings.Clone(id)
	}
	rec.Checkpoint = slices.Clone(rec.Checkpoint)
}
