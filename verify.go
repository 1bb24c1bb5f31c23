package idemkv

import (
	"context"
	"errors"
	"fmt"

	"github.com/idemkv/idemkv/internal/logdb"
)

// Verify reads every entry and summary in the store. It goes on past damage, and
// returns all that it found as ErrDamaged. That includes summaries, which the
// store itself works around. If progress is not nil, it is told how many of the
// log's bytes are done.
func (e *Engine) Verify(ctx context.Context, progress func(done, total int64)) error {
	if err := e.usable(); err != nil {
		return err
	}
	var done, total int64
	stretches := make([][]logdb.Usage, len(e.shards))
	for i := range e.shards {
		stretches[i] = e.shards[i].log.Stretches()
		total += logBytes(stretches[i])
	}
	var damage error
	for i := range e.shards {
		for _, u := range stretches[i] {
			err := errors.Join(ctx.Err(), e.shards[i].log.Verify(u.Stretch))
			if errors.Is(err, ErrDamaged) {
				damage = errors.Join(damage, fmt.Errorf("%s: %w", e.shards[i].path, err))
			} else if err != nil && !errors.Is(err, logdb.ErrDropped) {
				return unavailable(errors.Join(damage, err))
			}
			if done += u.Bytes; progress != nil {
				progress(done, total)
			}
		}
	}
	return unavailable(damage)
}
