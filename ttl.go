package idemkv

import (
	"context"
	"errors"

	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// TTL compaction has two halves. A sweep reads a stretch's summary and takes
// expired entries out of the index. A drop copies the survivors of the oldest
// stretches to the end of the log, and removes those stretches from the disk.
//
// What must stay true:
//   - Stretches go strictly oldest first. An entry therefore leaves the log
//     before the one that replaced it, and cannot come back to life.
//   - A survivor is copied under its key's reservation, only if it is still
//     current, and the index points at the synced copy before the stretch goes.
//   - The time of a sweep is in the log before the sweep evicts anything, so that
//     a restart leaves out the same entries whatever its clock says.

// Compact removes every record that has expired, and every result that was
// erased, from memory and from the store's files, and waits for that. It copies
// the live records that are older than the last of those, so it can be slow on a
// large store. A store compacts itself in the background, more lazily.
func (e *Engine) Compact(ctx context.Context) error {
	return e.compact(ctx, true)
}

func (e *Engine) compact(ctx context.Context, thorough bool) (err error) {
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
		sh := &e.shards[i]
		c := compaction{Engine: e, ctx: ctx, shard: sh, thorough: thorough, now: e.clock.nanos(), lowSpace: sh.lowSpace.Load() != nil}
		err = errors.Join(err, c.run())
		e.checkFreeSpace(sh)
	}
	return unavailable(err)
}

// A compaction is one pass over one shard.
type compaction struct {
	*Engine
	ctx      context.Context
	shard    *shard
	thorough bool
	lowSpace bool
	now      int64
	marked   bool
}

func (c *compaction) run() error {
	log := c.shard.log
	if c.shouldSeal() {
		if err := log.Seal(c.now); err != nil {
			return err
		}
	}
	c.step("sealed")

	// A stretch that cannot be swept must not keep the others in memory.
	var sweepErr error
	stretches := log.Stretches()
	dirty, pressed := 0, c.lowSpace || c.atRecordLimit()
	for i, u := range stretches[:len(stretches)-1] {
		if c.thorough || u.Due <= c.now || pressed && u.FirstDeadline <= c.now {
			_, holdsRemoved, err := c.sweep(u, c.thorough)
			if sweepErr = errors.Join(sweepErr, err); holdsRemoved && c.thorough {
				dirty = i + 1
			}
		}
		if err := c.interrupted(); err != nil {
			return err
		}
	}
	c.step("swept")

	sealed := len(stretches) - 1 // any sealed since then lie behind the mark
	stretches = log.Stretches()
	count := min(max(dirty, worthDropping(stretches, c.now, c.lowSpace)), sealed)
	if err := c.drop(stretches[:count]); err != nil {
		return errors.Join(sweepErr, err)
	}
	if c.thorough || count > 0 && (c.lowSpace || logBytes(log.Stretches()) < smallLog) {
		sweepErr = errors.Join(sweepErr, log.Scrub(c.ctx))
		c.step("scrubbed")
	}
	return sweepErr
}

func (c *compaction) step(name string) {
	if hook := c.opts.tuning.compactionStep; hook != nil {
		hook(name)
	}
}

func (c *compaction) interrupted() error {
	if err := c.usable(); err != nil {
		return err
	}
	return c.ctx.Err()
}

// sweep evicts a sealed stretch's expired entries. It returns those that may still
// be current, and whether the stretch holds a settled or expired entry that no longer is.
// Unless exact, it spares the index a look at the settled entries that have not expired.
func (c *compaction) sweep(u logdb.Usage, exact bool) (survivors []logdb.Item, holdsRemoved bool, err error) {
	if !c.marked {
		if err := c.shard.log.Mark(c.now); err != nil {
			return nil, false, err
		}
		c.marked = true
	}
	evicted := 0
	survivors, err = c.shard.log.Survey(u.Stretch, func(item logdb.Item) bool {
		expired, presence := item.Expired(c.now), index.Unsure
		switch {
		case expired && item.Deadline < u.FirstDeadline: // an earlier sweep saw it go
			presence = index.Absent
		case expired || exact || item.Pinned:
			presence = c.stripeOf(item.Hash).Probe(item.Hash, item.Position, expired)
		}
		if presence == index.Evicted {
			evicted++
		}
		// An entry that is reserved just now may be one that was erased before.
		holdsRemoved = holdsRemoved || presence != index.Present && (!item.Pinned || expired)
		return presence == index.Present || presence == index.Unsure
	})
	c.records.Add(-int64(evicted))
	c.meter.Expired(evicted)
	return survivors, holdsRemoved, err
}

// drop removes stretches from the front of the log. It goes in steps, so that it
// needs free space for the survivors of about one stretch.
func (c *compaction) drop(stretches []logdb.Usage) error {
	var copied int64
	for i, u := range stretches {
		if err := c.interrupted(); err != nil {
			return err
		}
		survivors, _, err := c.sweep(u, true)
		if err == nil {
			err = c.rescue(survivors, &copied)
		}
		if err != nil {
			if i > 0 { // those before it are clear, and dropping them may cure err
				err = errors.Join(err, c.shard.log.Drop(u.Stretch, c.now))
			}
			return err
		}
		c.step("copied")
		if i == len(stretches)-1 || copied >= c.shard.stretchBytes/2 {
			if err := c.shard.log.Drop(u.Stretch+1, c.now); err != nil {
				return err
			}
			copied = 0
			c.step("dropped")
		}
	}
	return nil
}
