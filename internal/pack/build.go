package pack

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/index"
)

// A Batch gathers entries for a new pack, in memory. The zero value is empty.
type Batch struct {
	stripes [index.Stripes][]Entry
}

// Add adds an entry. Expected is about how many its stripe will get.
func (b *Batch) Add(hash, pos uint64, expected int) {
	entries := &b.stripes[index.StripeOf(hash)]
	if *entries == nil {
		*entries = make([]Entry, 0, expected+expected/8)
	}
	*entries = append(*entries, Entry{pos, index.Local(hash)})
}

// Build writes a pack of a batch, which may be nil, and of those entries of sources that keep
// accepts. The pack is of no use until it is given to Replace, or else to Discard.
func (s *Set) Build(ctx context.Context, span Span, batch *Batch, sources []*Pack, keep func(pos uint64) bool) (*Pack, error) {
	if err := s.fsys.MkdirAll(s.dir, disk.DirMode); err != nil {
		return nil, err
	}
	p := s.newPack(rand.Uint64(), span)
	var merged, spare, source []Entry
	var buf []byte
	err := p.write(s.fsys, func(stripe int) (_ []Entry, err error) {
		if merged = merged[:0]; batch != nil {
			merged = append(merged, batch.stripes[stripe]...)
			slices.SortFunc(merged, func(a, b Entry) int { return cmp.Compare(a.Local, b.Local) })
		}
		for _, from := range slices.Backward(sources) { // the newest are the smallest
			pt := &from.parts[stripe]
			if source, err = from.readPages(source[:0], pt, 0, pt.pages(), &buf); err != nil {
				return nil, err
			}
			source = slices.DeleteFunc(source, func(e Entry) bool { return !keep(e.Position) })
			merged, spare = merge(spare[:0], merged, source), merged
		}
		return merged, ctx.Err()
	})
	if err == nil {
		err = p.open(s.fsys)
	}
	if err != nil {
		return nil, errors.Join(err, s.remove(p.path))
	}
	return p, nil
}

func merge(dst, a, b []Entry) []Entry {
	dst = slices.Grow(dst, len(a)+len(b))
	for len(a) > 0 && len(b) > 0 {
		if a[0].Local <= b[0].Local {
			dst, a = append(dst, a[0]), a[1:]
		} else {
			dst, b = append(dst, b[0]), b[1:]
		}
	}
	return append(append(dst, a...), b...)
}

// Discard closes and deletes a pack that is not in the set.
func (s *Set) Discard(p *Pack) {
	p.close()
	_ = s.remove(p.path) // or else the next Tidy does
}
