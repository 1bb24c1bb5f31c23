package idemkv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
	"github.com/idemkv/idemkv/internal/pack"
)

// The stripes' tables hold the latest few million entries, and all open ones. The settled
// entries of older segments are packed: see package pack. A pack never changes, so a packed
// entry counts only while
//
//   - the log says that it is current: its segment is there, and nothing has replaced it; and
//   - it is not outlived: its expiry is after the latest time in the log.
//
// Those are the tests that a restart applies to a summary, so the index gives the same answers
// whether or not an entry is packed, and any pack can be built again from the log.
//
// What must stay true:
//   - An entry is in a pack that lookups read before it leaves its table.
//   - The log's latest time is stored in a segment after the packed ones. Otherwise a restart
//     without the packs could bring back an outlived entry beside its successor.
//   - Nothing is packed while Options.Now is behind that time, since new entries could then
//     count as outlived before they expire.
//   - A miss in the packs counts only under the key's reservation. Without one, the entry
//     may have just moved from there to the table.

const (
	// maxTableRecords is how many records the tables hold before the older half is packed. A restart
	// loads them in about half a second, and replays of the newer half read no pack.
	maxTableRecords = 6 << 20
	// A new pack takes in each older one that is not mergeRatio times as large as itself. A new key
	// is tested against each pack's filter, so a larger ratio costs writes and makes claims quicker.
	mergeRatio = 3
	// packedEntryBytes is about what an entry takes in a pack's file.
	packedEntryBytes = 12
)

// A packing is the packed part of one shard's index.
type packing struct {
	*pack.Set
	mu      sync.Mutex    // held to change the set
	through atomic.Uint64 // the last packed segment
}

// isPacked reports whether the settled entry at pos is packed, and current as far as the log knows.
func (sh *shard) isPacked(pos logdb.Position) bool {
	oldest := sh.log.Oldest()
	return logdb.SegmentAt(pos, oldest) <= sh.packed.through.Load() && sh.log.IsCurrent(pos, oldest)
}

// holdsPacked reports whether an item of a summary counts as a packed entry.
func (sh *shard) holdsPacked(item logdb.Item) bool {
	return !item.Pinned && sh.isPacked(item.Position) && !item.Expired(sh.log.Latest())
}

// holdsPackedRecord is holdsPacked for the decoded entry at pos.
func (sh *shard) holdsPackedRecord(pos logdb.Position, s *Stored) bool {
	return sh.isPacked(pos) && s.Live(timeOf(sh.log.Latest()))
}

// hasDamagedPack reports whether some of a shard's keys wait for a pack to be rebuilt.
func (sh *shard) hasDamagedPack() bool {
	return slices.ContainsFunc(sh.packed.Packs(), (*pack.Pack).Damaged)
}

// packedCandidates returns the current packed entries for a hash that are not among known.
func (sh *shard) packedCandidates(hash uint64, known []index.Candidate) (found []index.Candidate, err error) {
	err = sh.packed.Find(hash, func(pos, firstSegment uint64) {
		if sh.log.IsCurrent(pos, firstSegment) && !slices.ContainsFunc(known, func(c index.Candidate) bool { return c.Position == pos }) {
			found = append(found, index.Candidate{Position: pos})
		}
	})
	if errors.Is(err, pack.ErrClosed) {
		return nil, ErrClosed
	}
	return found, err
}

// openPacks opens a shard's packs before its log, and returns the log's checkpoint that goes with them.
func (e *Engine) openPacks(sh *shard, cfg *logdb.Config, keys *crypt.Keyring) (checkpoint []byte) {
	stripes := map[int]pack.Stripe{}
	for i, s := range e.stripesOf(sh) {
		stripes[i] = s
	}
	// Packs bypass the disk guard: one that cannot be written costs memory, and no record.
	fsys := e.dir.Disk.Unwrap()
	sh.packed.Set = pack.NewSet(fsys, fsys.PathJoin(sh.path, "index"), cfg.ID^e.desc.Seed, keys, stripes)
	checkpoint, err := sh.packed.Open()
	if err != nil {
		e.opts.Logger.Warn("idemkv: rebuilding the index from the log", "error", err)
	}
	return checkpoint
}

// packUnloaded packs the entries that are neither in a pack nor loaded by opening the log. If
// that fails, it puts them in the tables.
func (e *Engine) packUnloaded(sh *shard) error {
	unloaded, checkpointed := sh.log.Unloaded()
	if sh.packed.through.Store(checkpointed); checkpointed == 0 {
		sh.packed.Clear()
	}
	if e.opts.ReadOnly {
		return nil
	}
	// A catalog (the list of packs) that does not match the log must be deleted, or it could
	// seem to match once the log has grown.
	if err := sh.packed.Tidy(checkpointed != 0); err != nil && checkpointed == 0 {
		return err
	}
	segments := segmentsIn(sh.log, checkpointed+1, unloaded)
	if len(segments) == 0 {
		return nil
	}
	err := e.packSegments(e.life, sh, segments)
	if err == nil {
		return nil
	}
	e.opts.Logger.Warn("idemkv: the index cannot be packed, and stays in memory for now", "error", err)
	return eachCurrent(sh.log, segments, func(item logdb.Item) {
		if sh.log.IsCurrent(item.Position, segments[0].Segment) {
			e.stripeOf(item.Hash).Insert(item.Hash, item.Position)
			e.held.records.Add(1)
		}
	})
}

// segmentsIn returns the sealed segments from first to last.
func segmentsIn(log *logdb.Log, first, last uint64) []logdb.Usage {
	segments := log.Segments()
	return slices.DeleteFunc(segments[:len(segments)-1], func(u logdb.Usage) bool { return u.Segment < first || u.Segment > last })
}

// eachCurrent visits the settled entries of segments, except those that had expired by the time
// of a later segment. A few of them may have been replaced.
func eachCurrent(log *logdb.Log, segments []logdb.Usage, visit func(logdb.Item)) error {
	later, latest := map[uint64]int64{}, int64(0) // for each segment, the latest time of those after it
	for _, u := range slices.Backward(log.Segments()) {
		later[u.Segment], latest = latest, max(latest, u.Time)
	}
	for _, u := range segments {
		latest := later[u.Segment]
		err := log.Settled(u.Segment, func(item logdb.Item) {
			if !item.Expired(latest) {
				visit(item)
			}
		})
		if err != nil && !errors.Is(err, logdb.ErrDropped) {
			return err
		}
	}
	return nil
}

// tendIndex rebuilds damaged packs, packs what the tables have no room for, and
// removes dropped segments from the packs.
func (e *Engine) tendIndex(ctx context.Context) (err error) {
	for i := range e.shards {
		sh := &e.shards[i]
		sh.packed.mu.Lock()
		_ = sh.packed.Load(ctx) // reads the filters, and so shows renewPacks which packs are damaged
		err = errors.Join(err, e.renewPacks(ctx, sh), e.packOldest(ctx, sh))
		_ = sh.packed.Load(ctx)
		sh.packed.mu.Unlock()
	}
	e.countPacked()
	return err
}

// countPacked updates the totals that the limits on records and memory use.
func (e *Engine) countPacked() (records, memory, files int64) {
	for i := range e.shards {
		sh := &e.shards[i]
		m, f := sh.packed.Size()
		records, memory, files = records+sum(segmentsIn(sh.log, 0, sh.packed.through.Load())).Settled, memory+m, files+f
	}
	e.held.packedRecords.Store(records)
	e.held.packedBytes.Store(memory)
	return records, memory, files
}

func (e *Engine) shardTableRecords() int64 {
	return max(e.opts.tuning.tableRecords/int64(len(e.shards)), 1)
}

// packOldest packs the older half of a shard's share of the tables, once that is full.
func (e *Engine) packOldest(ctx context.Context, sh *shard) error {
	segments := segmentsIn(sh.log, sh.packed.through.Load()+1, logdb.NoSegment)
	left, n := sum(segments).Settled, 0
	if left <= e.shardTableRecords() {
		return nil
	}
	for ; left > e.shardTableRecords()/2; n++ {
		left -= segments[n].Settled
	}
	oldest := sh.log.Oldest() // before any of the tables' entries can be dropped
	if err := e.packSegments(ctx, sh, segments[:n]); err != nil {
		return err
	}
	through := segments[n-1].Segment
	for _, s := range e.stripesOf(sh) {
		e.held.records.Add(-int64(s.Unload(func(pos uint64) bool { return logdb.SegmentAt(pos, oldest) <= through })))
	}
	return nil
}

// packSegments packs the segments that follow the packed ones, and merges them with the packs that are not much larger.
func (e *Engine) packSegments(ctx context.Context, sh *shard, segments []logdb.Usage) error {
	latest := sh.log.Latest()
	switch {
	case latest > e.clock.Nanos():
		return errors.New("the clock is behind the log")
	case !e.hasRoomToPack(sh, sum(segments).Settled):
		return fmt.Errorf("%w: %s has no room to pack the index", ErrFull, sh.path)
	}
	if err := sh.log.Mark(latest); err != nil {
		return err
	}
	packs := sh.packed.Packs()
	keep, entries := len(packs), sum(segments).Settled
	for ; keep > 0 && packs[keep-1].Entries < mergeRatio*entries && !packs[keep-1].Damaged() && e.hasRoomToPack(sh, entries+packs[keep-1].Entries); keep-- {
		entries += packs[keep-1].Entries
	}
	through := segments[len(segments)-1].Segment
	built, err := e.buildPack(ctx, sh, packs[keep:], segments)
	if err == nil {
		err = sh.replacePacks(append(slices.Clone(packs[:keep]), built), built, through)
	}
	return err
}

// renewPacks builds each damaged pack again from the log, and rewrites one that has lost a third of its segments.
func (e *Engine) renewPacks(ctx context.Context, sh *shard) error {
	for _, p := range sh.packed.Packs() {
		segments := segmentsIn(sh.log, p.First, p.Last)
		var built *pack.Pack
		var err error
		switch {
		case len(segments) == 0:
		case p.Damaged():
			if !e.makeRoom(sh, 2*p.Entries*packedEntryBytes) { // twice, for buildPack's partial packs and the merged one
				return fmt.Errorf("%w: %s has no room to rebuild a file of the index", ErrFull, sh.path)
			}
			e.opts.Logger.Warn("idemkv: rebuilding a damaged file of the index", "dir", sh.path)
			built, err = e.buildPack(ctx, sh, nil, segments)
		case 3*uint64(len(segments)) <= 2*p.Count && e.hasRoomToPack(sh, p.Entries):
			built, err = e.buildPack(ctx, sh, []*pack.Pack{p}, nil)
		default:
			continue
		}
		if err != nil {
			return err
		}
		packs := slices.Clone(sh.packed.Packs())
		packs[slices.Index(packs, p)] = built
		if err := sh.replacePacks(slices.DeleteFunc(packs, func(p *pack.Pack) bool { return p == nil }), built, sh.packed.through.Load()); err != nil {
			return err
		}
	}
	return nil
}

// hasRoomToPack reports whether a pack of that many entries leaves half of the floor free.
func (e *Engine) hasRoomToPack(sh *shard, entries int64) bool {
	return e.measureSpace(sh)-entries*packedEntryBytes >= min(e.floor(sh), sh.space.defaultFloor())/2
}

// replacePacks stores a new list of packs. It discards built, which may be nil, if that fails.
func (sh *shard) replacePacks(packs []*pack.Pack, built *pack.Pack, through uint64) error {
	if err := sh.packed.Replace(packs, sh.log.Checkpoint(through)); err != nil {
		if built != nil {
			sh.packed.Discard(built)
		}
		return err
	}
	sh.packed.through.Store(through)
	return nil
}

// buildPack makes one pack of sources and of the segments that follow them. It has no more than the
// tables' worth of entries in memory at a time, and writes further ones to packs of their own first.
func (e *Engine) buildPack(ctx context.Context, sh *shard, sources []*pack.Pack, segments []logdb.Usage) (*pack.Pack, error) {
	span := pack.Span{First: logdb.NoSegment}
	for _, p := range sources {
		span.First, span.Last = min(span.First, p.First), p.Last
	}
	for _, u := range segments {
		span.First, span.Last = min(span.First, u.Segment), u.Segment
	}
	first, present := span.First, make([]bool, span.Last-span.First+1)
	for _, u := range segmentsIn(sh.log, span.First, span.Last) {
		if present[u.Segment-first] = true; span.Count == 0 {
			span.First = u.Segment
		}
		span.Count++
	}
	keep := func(pos uint64) bool { return present[logdb.SegmentAt(pos, first)-first] }

	for sources = slices.Clone(sources); ; {
		n, entries := 0, int64(0)
		for ; n < len(segments) && entries < e.shardTableRecords(); n++ {
			entries += segments[n].Settled
		}
		batch, perStripe := new(pack.Batch), int(entries)*len(e.shards)/index.Stripes
		err := eachCurrent(sh.log, segments[:n], func(item logdb.Item) {
			if keep(item.Position) {
				batch.Add(item.Hash, item.Position, perStripe)
			}
		})
		if err != nil {
			return nil, err
		}
		if segments = segments[n:]; len(segments) == 0 {
			return sh.packed.Build(ctx, span, batch, sources, keep)
		}
		partial, err := sh.packed.Build(ctx, span, batch, nil, nil)
		if err != nil {
			return nil, err
		}
		defer sh.packed.Discard(partial)
		sources = append(sources, partial)
	}
}
