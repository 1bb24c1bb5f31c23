package idemkv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// TTL compaction has two halves. A sweep reads a segment's summary and takes
// expired entries out of the index. A drop relocates a segment's live entries, its
// survivors, to the end of the log, and removes the segment from the disk.
//
// What must stay true:
//   - A survivor is copied under its key's reservation, only if it is still
//     current, and the index points at the synced copy before the segment goes.
//   - The time of a sweep is in the log before the sweep evicts anything, so that
//     a restart leaves out the same entries whatever its clock says.
//   - No entry comes back to life. Before a segment is dropped ahead of an older one,
//     the log takes tombstones for what it replaced there, and a time as late as its own.

// Compact removes every record that has expired, and every result that was
// erased, from memory and from the store's files, and waits for that. To do so it
// copies every live record that was written before the newest removed one, however
// long ago that was removed, so it can be slow on a large store. A store also
// compacts itself in the background, more lazily.
func (e *Engine) Compact(ctx context.Context) error {
	return e.compact(ctx, true)
}

func (e *Engine) compact(ctx context.Context, thorough bool) error {
	return e.forEachShard(ctx, func(c *compaction) error {
		c.thorough = thorough
		return errors.Join(c.confine(), c.run())
	})
}

// forEachShard runs a pass over each shard, once no other compaction is running.
func (e *Engine) forEachShard(ctx context.Context, pass func(*compaction) error) (err error) {
	select {
	case e.compacting <- struct{}{}:
		defer func() { <-e.compacting }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := e.usable(); err != nil {
		return err
	}
	for i := range e.shards {
		err = errors.Join(err, pass(e.newCompaction(ctx, &e.shards[i])))
		e.measureSpace(&e.shards[i])
	}
	e.countPacked()
	return unavailable(err)
}

func (e *Engine) newCompaction(ctx context.Context, sh *shard) *compaction {
	return &compaction{Engine: e, ctx: ctx, shard: sh, now: e.clock.Nanos(), lowSpace: e.diskRefusal(sh) != nil}
}

// A compaction is one pass over one shard.
type compaction struct {
	*Engine
	ctx      context.Context
	shard    *shard
	thorough bool // for Compact
	lowSpace bool
	now      int64
	marked   bool // now is stored in the log
}

func (c *compaction) run() error {
	log := c.shard.log
	if c.shouldSeal() {
		if err := log.Seal(c.now); err != nil {
			return err
		}
	}
	c.step("sealed")

	// A segment that cannot be swept or dropped must not hold up the others.
	var failures error
	segments := log.Segments()
	sealed := len(segments) - 1 // a segment that is sealed during this pass could come after the time that sweep stores
	// For Compact, segments[:dirty] may hold bytes of removed records, and must go. A store that is
	// pressed for disk or memory sweeps a segment as soon as anything in it has expired.
	dirty, pressed := 0, c.lowSpace || c.memoryRefusal() != nil
	for i, u := range segments[:sealed] {
		if c.thorough || u.Due <= c.now || pressed && u.FirstDeadline <= c.now {
			_, holdsRemoved, err := c.sweep(u, c.thorough)
			failures = errors.Join(failures, err)
			// Earlier entries of a removed record can be in any older segment.
			if followedByHole := segments[i+1].Segment != u.Segment+1; c.thorough && (holdsRemoved || followedByHole) {
				dirty = i + 1
			}
		}
		if err := c.interrupted(); err != nil {
			return err
		}
	}
	c.step("swept")

	segments = log.Segments()
	picks := slices.Concat(segments[:dirty], c.worthDropping(segments[dirty:sealed], segments[sealed:]))
	dropped, err := c.dropAll(picks)
	if failures = errors.Join(failures, err); c.interrupted() != nil {
		return cmp.Or(failures, c.interrupted())
	}
	if c.thorough || dropped && (c.lowSpace || sum(log.Segments()).Bytes < smallLog) {
		failures = errors.Join(failures, log.Scrub(c.ctx))
		c.step("scrubbed")
	}
	return failures
}

func (c *compaction) step(name string) {
	if hook := c.opts.tuning.compactionStep; hook != nil {
		hook(name)
	}
}

func (c *compaction) interrupted() error { return cmp.Or(c.usable(), c.ctx.Err()) }

// sweep evicts a sealed segment's expired entries from the index. It returns the entries
// that may still be current, and whether the segment holds bytes that Compact must remove.
// Unless exact is set, it takes unexpired settled entries for current without a lookup.
func (c *compaction) sweep(u logdb.Usage, exact bool) (survivors []logdb.Item, holdsRemoved bool, err error) {
	if !c.marked {
		if err := c.shard.log.Mark(c.now); err != nil {
			return nil, false, err
		}
		c.marked = true
	}
	evicted, outlived := 0, 0
	survivors, err = c.shard.log.Survey(u.Segment, func(item logdb.Item) bool {
		expired, presence := item.Expired(c.now), index.Unsure
		evictedBefore := expired && item.Deadline < u.FirstDeadline // by an earlier sweep
		switch {
		case evictedBefore:
			presence = index.Absent
		case expired || exact || item.Pinned:
			presence = c.stripeOf(item.Hash).Probe(item.Hash, item.Position, expired)
		}
		switch {
		case presence == index.Evicted:
			evicted++
		case presence != index.Absent || item.Pinned || evictedBefore:
		case c.shard.holdsPacked(item): // asked second, since an entry leaves the table only once it is packed
			presence = index.Present
		case c.shard.isPacked(item.Position):
			outlived++
		}
		// An entry whose key is reserved counts as removed, since it may have been erased.
		holdsRemoved = holdsRemoved || presence != index.Present && (!item.Pinned || expired)
		return presence == index.Present || presence == index.Unsure
	})
	c.held.records.Add(-int64(evicted))
	c.meter.Expired(evicted + outlived)
	return survivors, holdsRemoved, err
}

// dropAll reports whether any drop succeeded, and the first error.
func (c *compaction) dropAll(picks []logdb.Usage) (dropped bool, err error) {
	apart := c.shouldCopyApart(picks)
	if apart {
		err = c.shard.log.Seal(c.now)
	}
	for _, u := range picks {
		if stop := c.interrupted(); stop != nil {
			return dropped, stop
		}
		if u.Segment != c.shard.log.Oldest() && !c.mayLeaveHole(u) {
			continue // the drop of an older segment has failed
		}
		dropErr := c.drop(u)
		dropped, err = dropped || dropErr == nil, cmp.Or(err, dropErr)
		c.shard.dropFailed = err != nil
	}
	if apart && err == nil {
		err = c.shard.log.Seal(c.now)
	}
	return dropped, err
}

// mayLeaveHole reports whether a segment may be dropped ahead of an older one. It may not
// if its time is later than now: it was sealed during this pass, or Options.Now went back.
func (c *compaction) mayLeaveHole(u logdb.Usage) bool { return u.Time <= c.now }

// tidy rewrites the segments that a healing has cut, or that restarts have split into many small
// tables. If that fails, as it may on a full disk, maintain tries again.
func (e *Engine) tidy(ctx context.Context) {
	err := e.forEachShard(ctx, func(c *compaction) (err error) {
		segments, fragmented := c.shard.log.Untidy()
		if c.opts.tuning.manualCompaction {
			segments = nil
		}
		for _, segment := range slices.Concat(segments, fragmented) {
			err = errors.Join(err, c.evacuate(segment))
		}
		return err
	})
	e.untidy.Store(err != nil)
}

// evacuate drops a segment however much of it is live, and seals it first if it is the active one.
// It does nothing for a segment that is not in the log.
func (c *compaction) evacuate(segment uint64) error {
	log := c.shard.log
	if segments := log.Segments(); segments[len(segments)-1].Segment == segment {
		if err := log.Seal(c.now); err != nil {
			return err
		}
	}
	c.now, c.marked = c.clock.Nanos(), false // the segment may have taken writes since the pass began
	for _, u := range log.Segments() {
		if u.Segment == segment && (segment == log.Oldest() || c.mayLeaveHole(u)) {
			return c.drop(u)
		}
	}
	return nil
}

// drop removes a segment from the log.
func (c *compaction) drop(u logdb.Usage) error {
	err := c.relocate(u)
	if errors.Is(err, ErrDamaged) {
		if err = c.quarantine(c.shard, u.Segment, nil); err == nil {
			err = c.relocate(u)
		}
	}
	if err != nil {
		return err
	}
	c.step("copied")
	if err := c.shard.log.Drop(u.Segment, c.now); err != nil {
		return err
	}
	c.step("dropped")
	return nil
}

// relocate copies a segment's survivors to the end of the log. When it returns nil,
// the index no longer points into the segment.
func (c *compaction) relocate(u logdb.Usage) error {
	survivors, _, err := c.sweep(u, true)
	if err != nil {
		return err
	}
	standIns := c.held.quarantined.Load() > 0 // a stand-in is pinned even if the summary shows a settled entry
	var size int64
	var pinned []logdb.Item
	settled, positions := survivors[:0], make([]logdb.Position, 0, len(survivors))
	for _, item := range survivors {
		if size += int64(item.Size); item.Pinned || standIns && c.stripeOf(item.Hash).IsPinned(item.Position) {
			pinned = append(pinned, item)
		} else {
			settled, positions = append(settled, item), append(positions, item.Position)
		}
	}
	// Each copy is written twice, to the WAL and to a table. Filling the disk would stop replays too.
	if c.measureSpace(c.shard); size > 0 && !c.makeRoom(c.shard, 2*size+smallLog) {
		return fmt.Errorf("%w: no room to copy %d bytes of live records", ErrFull, size)
	}

	if err := c.copy(pinned, make([][]byte, len(pinned))); err != nil {
		return err
	}
	for done := 0; done < len(settled); {
		// An entry never changes, so it can be read before its key is reserved.
		entries, err := c.shard.log.ReadRun(positions[done:])
		if err == nil {
			err = c.copy(settled[done:], entries)
		}
		if err != nil {
			return err
		}
		done += len(entries)
	}
	return nil
}

// copy writes each entry again if its item is still current. A nil entry is a pinned one.
func (c *compaction) copy(items []logdb.Item, entries [][]byte) error {
	if err := c.interrupted(); err != nil {
		return err
	}
	return c.rewrite(c.ctx, len(entries), func(i int) uint64 { return items[i].Hash },
		func(i int, op *operation) (<-chan struct{}, error) {
			if i == len(entries)-1 {
				defer c.step("copying")
			}
			return c.beginCopy(op, items[i], entries[i])
		})
}

func (c *compaction) beginCopy(op *operation, item logdb.Item, entry []byte) (<-chan struct{}, error) {
	var space [usualCandidates]index.Candidate
	found, busy := op.stripe.Lookup(op.hash, index.Reserve, space[:0])
	if op.reserved = found.Reserved; busy != nil {
		return c.unlessFailed(busy)
	}
	i := slices.IndexFunc(found.Candidates, func(c index.Candidate) bool { return c.Position == item.Position })
	if i < 0 && (entry == nil || !c.shard.holdsPacked(item)) {
		return nil, op.abort(nil)
	}
	if entry == nil {
		entry = found.Candidates[i].Pinned
	}
	op.old = logdb.Ref{Position: item.Position, Size: len(entry)}
	return nil, c.enqueue(op, logdb.Entry{Head: entry}, nil, c.clock.Nanos())
}
