package logdb

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"
)

// Deduplicate leaves each key of a closed log with one current entry, its latest. A key has
// more when the entry that replaced one of them is lost. Same tells whether two entries
// with one hash are of one key. An entry that cannot be read counts as being of that key.
func Deduplicate(ctx context.Context, cfg Config, same func(a, b []byte) bool) (err error) {
	type current struct {
		hash uint64
		pos  Position
	}
	var all []current
	cfg.Committed = func(int, int, time.Duration) {}
	l, err := Open(cfg, func(item Item) { all = append(all, current{item.Hash, item.Position}) })
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.Close()) }()
	start := frameOf(l.Oldest(), 0).position(0) // positions wrap around
	slices.SortFunc(all, func(a, b current) int {
		return cmp.Or(cmp.Compare(a.hash, b.hash), cmp.Compare((a.pos-start)&positionMask, (b.pos-start)&positionMask))
	})

	for i, old := range all {
		for _, later := range all[i+1:] {
			if later.hash != old.hash {
				break
			}
			a, errA := l.Read(old.pos)
			b, errB := l.Read(later.pos)
			if err := cmp.Or(ctx.Err(), unlessDamaged(errA), unlessDamaged(errB)); err != nil {
				return err
			}
			if errA != nil || errB != nil || same(a, b) {
				if _, err := l.Append(Entry{}, nil, Ref{old.pos, len(a)}, 0); err != nil {
					return err
				}
				break
			}
		}
	}
	return l.Mark(0)
}

func unlessDamaged(err error) error {
	if errors.Is(err, ErrDamaged) {
		return nil
	}
	return err
}
