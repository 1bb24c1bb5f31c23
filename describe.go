package idemkv

import (
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv/internal/logdb"
)

// labelOf hashes a reference or a request ID, for Find.
func (e *Engine) labelOf(text string) uint32 {
	return uint32(xxh3.HashStringSeed(text, e.desc.Seed) &^ e.opts.tuning.hashMask)
}

var scratchRecords = sync.Pool{New: func() any { return new(Stored) }}

// describe tells the log what its summaries keep of an entry. Open records need
// no labels, because Find searches them in memory.
func (e *Engine) describe(entry []byte, meta *logdb.Meta) error {
	s := scratchRecords.Get().(*Stored)
	defer func() { // its strings point into memory that Pebble frees
		clear(s.RequestIDs)
		*s = Stored{Record: Record{RequestIDs: s.RequestIDs}}
		scratchRecords.Put(s)
	}()
	if err := decodeEntry(entry, s); err != nil {
		return err
	}
	*meta = logdb.Meta{Hash: e.hashOf(s.Scope, s.Key), Pinned: !s.State.Settled(), Labels: meta.Labels[:0]}
	if !s.ExpiresAt.IsZero() {
		meta.Deadline = s.ExpiresAt.UnixNano()
	}
	if meta.Pinned {
		return nil
	}
	for _, id := range s.RequestIDs {
		meta.Labels = append(meta.Labels, e.labelOf(id))
	}
	if s.Reference != "" {
		meta.Labels = append(meta.Labels, e.labelOf(s.Reference))
	}
	return nil
}
