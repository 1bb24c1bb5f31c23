package idemkv

import (
	"fmt"
	"slices"

	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// rescue copies a stretch's survivors to the end of the log. When it returns nil,
// the index no longer points into the stretch.
func (c *compaction) rescue(survivors []logdb.Item) error {
	var size int64
	var pinned []logdb.Item
	settled, positions := survivors[:0], make([]logdb.Position, 0, len(survivors))
	for _, item := range survivors {
		if size += int64(item.Size); item.Pinned {
			pinned = append(pinned, item)
		} else {
			settled, positions = append(settled, item), append(positions, item.Position)
		}
	}
	// Each copy is written twice, and filling the disk would stop replays too.
	if size > 0 && c.checkFreeSpace(c.shard) < 2*size+smallLog {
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
			return c.beginCopy(op, items[i].Position, entries[i])
		})
}

func (c *compaction) beginCopy(op *operation, pos logdb.Position, entry []byte) (busy <-chan struct{}, err error) {
	var space [4]index.Candidate
	var candidates []index.Candidate
	if candidates, op.reserved, busy = op.stripe.Lookup(op.hash, index.Reserve, space[:0]); busy != nil {
		return busy, nil
	}
	i := slices.IndexFunc(candidates, func(c index.Candidate) bool { return c.Position == pos })
	if i < 0 {
		return nil, op.abort(nil)
	}
	if entry == nil {
		entry = candidates[i].Pinned
	}
	op.old = logdb.Ref{Position: pos, Size: len(entry)}
	return nil, c.write(op, logdb.Entry{Head: entry}, c.clock.nanos())
}
