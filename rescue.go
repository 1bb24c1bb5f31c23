package idemkv

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/idemkv/idemkv/internal/ctxwait"
	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// rescue copies a stretch's survivors to the end of the log, and adds their size
// to copied. When it returns nil, the index no longer points into the stretch.
func (c *compaction) rescue(survivors []logdb.Item, copied *int64) error {
	var size int64
	for _, item := range survivors {
		size += int64(item.Size)
	}
	// Each copy is written twice, and filling the disk would stop replays too.
	if size > 0 && c.checkFreeSpace(c.shard) < 2*size+smallLog {
		return fmt.Errorf("%w: no room to copy %d bytes of live records", ErrFull, size)
	}
	*copied += size

	reader := c.shard.log.NewReader()
	ops := make([]operation, 0, min(len(survivors), copyChunk))
	for len(survivors) > 0 {
		var busy <-chan struct{}
		var bytes int
		err := c.interrupted()
		for err == nil && busy == nil && len(survivors) > 0 && len(ops) < copyChunk && bytes < smallLog {
			var op operation
			if busy, err = c.beginCopy(&op, survivors[0], reader); busy == nil {
				survivors = survivors[1:]
			}
			if op.queued {
				ops, bytes = append(ops, op), bytes+op.entry.Size()
			}
		}
		c.step("copying")
		for i := range ops {
			err = cmp.Or(err, c.commit(&ops[i]))
		}
		ops = ops[:0]
		if err == nil && busy != nil {
			err = ctxwait.For(c.ctx, busy)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// beginCopy queues a copy of item if that is still its key's entry.
func (c *compaction) beginCopy(op *operation, item logdb.Item, reader *logdb.Reader) (busy <-chan struct{}, err error) {
	var space [4]index.Candidate
	var candidates []index.Candidate
	op.route = c.routeOf(item.Hash)
	if candidates, op.reserved, busy = op.stripe.Lookup(op.hash, index.Reserve, space[:0]); busy != nil {
		return busy, nil
	}
	i := slices.IndexFunc(candidates, func(c index.Candidate) bool { return c.Position == item.Position })
	if i < 0 {
		return nil, op.abort(nil)
	}
	entry := candidates[i].Pinned
	if entry == nil {
		if entry, err = reader.Read(item.Position); err != nil {
			return nil, op.abort(err)
		}
	}
	op.old = logdb.Ref{Position: item.Position, Size: len(entry)}
	return nil, c.write(op, logdb.Entry{Head: entry}, c.now)
}
