package idemkv

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/ctxwait"
	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// This file lets Copy read and write the engine. Every change is an entry at the end of a log, so a
// point in the store's history is a cursor for each shard, and needs no clock.

// Mark implements Exporter.
func (e *Engine) Mark(context.Context, bool) (idem.Mark, error) {
	if err := e.usable(); err != nil {
		return idem.Mark{}, err
	}
	ends := make([]logdb.Cursor, len(e.shards))
	for i := range e.shards {
		var err error
		if ends[i], err = e.shards[i].log.End(); err != nil {
			return idem.Mark{}, unavailable(err)
		}
	}
	point, _ := json.Marshal(ends) // no field can fail
	packed, _, _ := e.countPacked()
	return idem.Mark{
		Store: fmt.Sprintf("engine %016x %d", e.desc.ID, len(e.desc.Gaps)), // a repair that loses writes adds a gap
		Point: string(point), Now: e.clock.WallOf(e.now()),
		Records: packed + e.held.records.Load(), Quarantined: e.held.quarantined.Load(),
	}, nil
}

// cursorsOf returns a cursor for each shard, or nil for an empty point.
func (e *Engine) cursorsOf(point string) (cursors []logdb.Cursor, err error) {
	if point != "" && (json.Unmarshal([]byte(point), &cursors) != nil || len(cursors) != len(e.shards)) {
		return nil, idem.ErrForeignSpan
	}
	return cursors, nil
}

// Export implements Exporter. It holds up no call and no compaction.
func (e *Engine) Export(ctx context.Context, span idem.Span) iter.Seq2[idem.Page, error] {
	return func(yield func(idem.Page, error) bool) {
		x := export{Engine: e, ctx: ctx, yield: yield}
		err := cmp.Or(ctx.Err(), e.usable())
		if err == nil && span.Open {
			err = x.open()
		} else if err == nil {
			err = x.settled(span)
		}
		if err != nil && !errors.Is(err, errSearchDone) {
			yield(idem.Page{}, unavailable(err))
		}
	}
}

// An export is one call of Export.
type export struct {
	*Engine
	ctx   context.Context
	yield func(idem.Page, error) bool
	pager idem.Pager
}

// add takes a record whose memory is its own.
func (x *export) add(s *Stored) error {
	if x.clock.Show(&s.Record); x.pager.Add(s) {
		return x.flush("")
	}
	return nil
}

func (x *export) flush(resume string) error {
	if err := cmp.Or(x.ctx.Err(), x.usable()); err != nil {
		return err
	}
	if !x.yield(x.pager.Take(resume), nil) {
		return errSearchDone
	}
	return nil
}

func (x *export) open() error {
	now := x.now()
	for pinned := range openRecords(x.stripes[:]) {
		if pinned.Live(now) && !pinned.Quarantined {
			s := *pinned
			s.Unshare()
			if err := x.add(&s); err != nil {
				return err
			}
		}
	}
	return x.flush("")
}

// resumeFormat holds a shard, and the frame up to which it is exported.
const resumeFormat = "%d %d"

func (x *export) settled(span idem.Span) error {
	from, err := x.cursorsOf(span.From)
	to, toErr := x.cursorsOf(span.To)
	if err = cmp.Or(err, toErr); err != nil {
		return err
	}
	var first int
	var resumed logdb.Cursor
	if _, err := fmt.Sscanf(cmp.Or(span.Resume, "0 0"), resumeFormat, &first, &resumed.Frame); err != nil || first < 0 || first >= len(x.shards) {
		return idem.ErrForeignSpan
	}
	for i := first; i < len(x.shards); i, resumed = i+1, (logdb.Cursor{}) {
		var after logdb.Cursor
		if from != nil {
			// If someone has put older files in the store's place, the cursor says nothing of them.
			if continues, err := x.shards[i].log.Continues(from[i]); err != nil {
				return err
			} else if continues {
				after = from[i]
			}
		}
		after.Frame = max(after.Frame, resumed.Frame)
		if to != nil {
			_, err = x.exportLog(i, x.shards[i].log.Segments(), after, to[i])
		} else {
			err = x.exportLogToItsEnd(i, after)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// exportLogToItsEnd goes on past the present end for as long as records that it has yet to read move there.
func (x *export) exportLogToItsEnd(shard int, after logdb.Cursor) error {
	log := x.shards[shard].log
	for {
		// The survivors of a segment that is no longer in this list are before the end that is read after it.
		before := log.Segments()
		end, err := log.End()
		if err != nil {
			return err
		}
		last := before[len(before)-1].Segment
		for segment := last + 1; segment <= end.Segment(); segment++ {
			before = append(before, logdb.Usage{Segment: segment})
		}
		if moved, err := x.exportLog(shard, before, after, end); err != nil || !moved {
			return err
		}
		after = end
	}
}

// exportLog exports the current entries between two cursors. It reports whether a record may have moved beyond the second.
func (x *export) exportLog(shard int, segments []logdb.Usage, after, through logdb.Cursor) (moved bool, err error) {
	for _, u := range segments {
		if u.Segment < after.Segment() || u.Segment > through.Segment() {
			continue
		}
		entries, err := x.readSegment(&x.shards[shard], u.Segment, after, through)
		if errors.Is(err, logdb.ErrDropped) {
			moved = true
			continue
		} else if err != nil {
			return false, err
		}
		now := x.now()
		for _, entry := range entries {
			var s Stored
			if err := decodeEntry(entry.data, &s); err != nil {
				return false, err
			}
			if !s.Live(now) {
				continue
			}
			switch current, err := x.positionOf(&s, entry.pos); {
			case err != nil:
				return false, err
			case current == entry.pos:
				if err := x.add(&s); err != nil {
					return false, err
				}
			case current != 0 && !through.Covers(current, u.Segment):
				moved = true
			}
		}
		// An export that resumes here goes on to a later end, and so finds the records that have moved.
		if err := x.flush(fmt.Sprintf(resumeFormat, shard, min(logdb.CursorAfter(u.Segment).Frame, through.Frame))); err != nil {
			return false, err
		}
	}
	return moved, nil
}

type loggedEntry struct {
	pos  logdb.Position
	data []byte
}

// readSegment returns copies of a segment's settled entries between two cursors, and quarantines those that it cannot read.
func (x *export) readSegment(sh *shard, segment uint64, after, through logdb.Cursor) (entries []loggedEntry, err error) {
	keep := func(pos logdb.Position, entry []byte) error {
		if stateOfEntry(entry).Settled() && !after.Covers(pos, segment) && through.Covers(pos, segment) {
			entries = append(entries, loggedEntry{pos, slices.Clone(entry)})
		}
		return nil
	}
	if err = sh.log.Scan(segment, keep); errors.Is(err, ErrDamaged) {
		if entries, err = nil, x.quarantine(sh, segment, nil); err == nil {
			err = sh.log.ScanReadable(segment, keep)
		}
	}
	return entries, err
}

// positionOf returns where the current entry is of a key that had a settled one at pos, or zero if it has none.
func (x *export) positionOf(s *Stored, pos logdb.Position) (logdb.Position, error) {
	if x.isCurrent(s, pos) {
		return pos, nil
	}
	op := operation{route: x.routeOf(x.hashOf(s.Scope, s.Key))}
	for {
		cur, busy, err := x.load(&op, s.Scope, s.Key, index.Read, new(Stored))
		if busy == nil && cur != nil && cur.Quarantined { // which can stand in the entry's own position
			return 0, op.abort(nil)
		} else if busy == nil {
			return op.old.Position, op.abort(err)
		}
		if err := ctxwait.For(x.ctx, busy); err != nil {
			return 0, err
		}
	}
}

// Import implements Portable. A store that is full refuses new records as it does new keys.
func (e *Engine) Import(ctx context.Context, records []Stored, compareOnly bool) ([]idem.Match, error) {
	for i := range records {
		if err := records[i].CheckImport(); err != nil {
			return nil, err
		}
	}
	matches := make([]idem.Match, len(records))
	err := e.rewrite(ctx, len(records), func(i int) uint64 { return e.hashOf(records[i].Scope, records[i].Key) },
		func(i int, op *operation) (<-chan struct{}, error) {
			w := newWorkspace()
			defer w.release()
			held, busy, err := e.load(op, records[i].Scope, records[i].Key, index.Reserve, &w.Stored)
			if busy != nil || err != nil {
				return busy, err
			}
			now, incoming := e.now(), records[i]
			e.clock.Take(&incoming.Record)
			if matches[i] = incoming.Match(held, now); matches[i] != idem.MatchLacking || compareOnly {
				return nil, op.abort(nil)
			}
			op.takeOver, w.Stored = held.Live(now), incoming
			if err = e.admit(op); err == nil {
				err = e.admitUpdate(op, &Update{Kind: Complete, Result: incoming.Result}, &incoming)
			}
			if err != nil {
				return nil, e.giveUp(op, err)
			}
			return nil, e.write(op, w, now)
		})
	if err = cmp.Or(err, e.usable()); err != nil {
		return nil, err
	}
	return matches, nil
}

// Bookmark implements Portable.
func (e *Engine) Bookmark(_ context.Context, source string) (string, error) {
	e.savedMu.Lock()
	text := e.saved.Bookmarks[source]
	e.savedMu.Unlock()
	if e.keyring != nil {
		text, _ = e.keyring.Decrypt(nil, 0, text) // without it, a copy starts from the beginning
	}
	return string(text), e.usable()
}

// SetBookmark implements Portable.
func (e *Engine) SetBookmark(_ context.Context, source, text string) error {
	now := e.now()
	if err := e.usable(); err != nil {
		return err
	}
	e.savedMu.Lock()
	defer e.savedMu.Unlock()
	if e.released {
		return ErrClosed
	} else if e.opts.ReadOnly {
		return fmt.Errorf("%w: opened read-only", ErrUnavailable)
	}
	bookmarks := map[string][]byte{} // a new one, since copies of the descriptor share the old
	maps.Copy(bookmarks, e.saved.Bookmarks)
	if bookmarks[source] = []byte(text); e.keyring != nil {
		bookmarks[source] = e.keyring.NewEncrypter().Encrypt(nil, 0, []byte(text))
	}
	e.saved.Bookmarks, e.saved.Copied = bookmarks, now.UTC()
	return unavailable(e.dir.WriteDescriptor(&e.saved))
}
