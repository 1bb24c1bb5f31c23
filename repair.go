package idemkv

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/logdb"
	"github.com/idemkv/idemkv/internal/salvage"
	"github.com/idemkv/idemkv/internal/storedir"
)

// A RepairPlan tells what [Repair] has found, and what it will lose.
type RepairPlan struct {
	// Shards are the damaged shards, which are rebuilt.
	Shards []ShardRepair `json:"shards"`
	// CorrectedBits is the number of flipped bits that are put right, the descriptor's included.
	CorrectedBits int `json:"correctedBits"`
	// Forgotten are the periods whose writes are lost, for [Horizon]. Keys first used in them
	// may be unknown to the store, and a retry with one would run again.
	Forgotten []Gap `json:"forgotten"`
	// Unfinished means that an earlier repair was interrupted. What it has lost is in Horizon already.
	Unfinished bool `json:"unfinished"`
	// FencesOpenRecords is set if this repair or the unfinished one loses writes. Open
	// records then become indeterminate and their tokens stale, as in [Restore].
	FencesOpenRecords bool `json:"fencesOpenRecords"`
}

// Needed reports whether there is anything to repair.
func (p RepairPlan) Needed() bool { return len(p.Shards) > 0 || p.CorrectedBits > 0 || p.Unfinished }

// A ShardRepair is the part of a plan for one shard.
type ShardRepair struct {
	Shard int `json:"shard"`
	// Damage describes the first damage that was found in the shard.
	Damage string `json:"damage"`
	// Quarantined is the most records that become quarantined: they are unreadable, but their keys stay refused.
	Quarantined int `json:"quarantined"`
	// NeedBytes is the free space that the shard's disk must have.
	NeedBytes int64 `json:"needBytes"`
}

// Repair makes a damaged store in dir open again, with all that is still readable. It reads
// the whole store and passes its plan to confirm before it changes anything. If confirm returns
// an error, Repair stops and returns it. A store without damage is left as it is, and confirm
// is not called.
//
// The damaged files are deleted, so copy the directory first if you want to keep them. If
// Repair is interrupted, Open may refuse the store until Repair has been run again.
// An encrypted store needs its key in opts.
func Repair(ctx context.Context, dir string, opts Options, confirm func(RepairPlan) error) (plan RepairPlan, err error) {
	if confirm == nil {
		return plan, fmt.Errorf("%w: Repair needs a function that confirms its plan", ErrInvalid)
	}
	opts.Tool, opts.ReadOnly, opts.Observer = true, false, nil
	r := repair{ctx: ctx, salvages: map[int]*logdb.Salvage{}}
	if r.Engine, err = newEngine(dir, opts); err != nil {
		return plan, openError(dir, descriptorAdvice(err))
	}
	defer func() {
		if released := r.release(); err == nil {
			err = unavailable(released)
		}
	}()
	if err := r.makePlan(); err != nil {
		return plan, repairError(dir, err)
	}
	if !r.plan.Needed() {
		return r.plan, nil
	}
	if err := confirm(r.plan); err != nil {
		return r.plan, err
	}
	return r.plan, repairError(dir, r.carryOut())
}

func repairError(dir string, err error) error {
	if err == nil {
		return nil
	}
	return openError(dir, fmt.Errorf("repairing: %w", err))
}

func descriptorAdvice(err error) error {
	if !errors.Is(err, ErrDamaged) {
		return err
	}
	return fmt.Errorf("%w; a repair cannot make up for that file, so copy it back from another copy of this store, or restore a backup", err)
}

// A repair is one call of Repair.
type repair struct {
	*Engine
	ctx      context.Context
	keys     *crypt.Keyring
	plan     RepairPlan
	salvages map[int]*logdb.Salvage // by shard
	swapping []int                  // the shards that an unfinished repair has rebuilt but not put in place
}

func (r *repair) makePlan() (err error) {
	if r.dir.Found != storedir.HoldsStore {
		return r.errPartialRestore()
	}
	var corrected bool
	if r.desc, corrected, err = r.dir.SalvageDescriptor(); err != nil {
		return descriptorAdvice(err)
	} else if corrected {
		r.plan.CorrectedBits++
	}
	if r.keys, _, err = r.desc.OpenKeys(r.opts.EncryptionKey, r.opts.OldEncryptionKeys); err != nil {
		return err
	}
	if r.plan.Unfinished, r.plan.FencesOpenRecords, err = r.dir.UnfinishedRepair(); err != nil {
		return err
	}
	for shard := range r.desc.Shards {
		if err := r.planShard(shard); err != nil {
			return err
		}
	}
	r.plan.Forgotten = r.lostPeriods()
	r.plan.FencesOpenRecords = r.plan.FencesOpenRecords || len(r.plan.Forgotten) > 0
	return nil
}

func (r *repair) planShard(i int) error {
	if swapping, err := r.dir.IsSwapping(i); swapping || err != nil {
		r.swapping, r.plan.Unfinished = append(r.swapping, i), true
		return err
	}
	leftOver, unfinished := r.dir.PartialBuild(i)
	r.plan.Unfinished = r.plan.Unfinished || unfinished
	cfg := r.logConfig(i, r.keys)
	damage := logdb.Check(r.ctx, cfg)
	if damage == nil || r.ctx.Err() != nil || salvage.IsPassing(damage) {
		return damage
	}
	s, err := logdb.NewSalvage(r.ctx, cfg)
	if err != nil {
		return err
	}
	if free := r.measureSpace(&shard{path: cfg.Dir}) + leftOver; free < s.NeedBytes {
		return fmt.Errorf("%w: rebuilding %s needs %d bytes, and %d are free", ErrFull, cfg.Dir, s.NeedBytes, free)
	}
	r.salvages[i] = s
	r.plan.CorrectedBits += s.Corrected
	r.plan.Shards = append(r.plan.Shards, ShardRepair{Shard: i, Damage: damage.Error(), Quarantined: s.Named, NeedBytes: s.NeedBytes})
	return nil
}

// gapMargin widens a lost period. A frame bears the time of its last write, and
// the calls whose writes are next to it began a little earlier or ended a little later.
const gapMargin = time.Second

// lostPeriods returns what the shards have lost in wall time, in order and without overlaps.
func (r *repair) lostPeriods() (merged []Gap) {
	var latest int64
	var periods []logdb.Period
	for _, s := range r.salvages {
		latest, periods = max(latest, s.Latest), append(periods, s.Lost...)
	}
	created := r.desc.Created.UnixNano()
	r.clock.Resume(r.desc.Timeline, max(latest, created))
	now := max(r.clock.Nanos(), latest)
	var gaps []Gap
	for _, p := range periods {
		// The wall clock may have been set back within the period.
		from, to := r.clock.WallOf(timeOf(max(p.From, created))), timeOf(r.clock.Timeline().LatestWallUpTo(min(p.To, now)))
		if end := r.clock.WallOf(timeOf(min(p.To, now))); end.Before(from) {
			from = end
		}
		gaps = append(gaps, Gap{From: from.Add(-gapMargin).UTC(), To: to.Add(gapMargin).UTC()})
	}
	slices.SortFunc(gaps, func(a, b Gap) int { return a.From.Compare(b.From) })
	for _, gap := range gaps {
		if last := len(merged) - 1; last < 0 || gap.From.After(merged[last].To) {
			merged = append(merged, gap)
		} else if gap.To.After(merged[last].To) {
			merged[last].To = gap.To
		}
	}
	return merged
}

// carryOut makes the changes. Open refuses the store from before an old log is touched until
// all is done, and a repair that is run again finds out from the directory what is left to do.
func (r *repair) carryOut() error {
	for _, gap := range r.plan.Forgotten {
		// An unfinished repair may have recorded it.
		if !slices.ContainsFunc(r.desc.Gaps, func(g Gap) bool { return !g.From.After(gap.From) && !g.To.Before(gap.To) }) {
			r.desc.Gaps = append(r.desc.Gaps, gap)
		}
	}
	r.desc.Format = storedir.LatestFormat
	begin := func() error {
		return errors.Join(r.dir.WriteDescriptor(&r.desc), r.dir.BeginRepair(r.plan.FencesOpenRecords))
	}

	for shard := range r.desc.Shards {
		if err := r.dir.ClearBuild(shard); err != nil {
			return err
		}
	}
	for _, shard := range r.swapping {
		if err := r.dir.FinishSwap(shard); err != nil {
			return err
		}
	}
	for _, planned := range r.plan.Shards {
		if err := r.dir.BuildShard(planned.Shard, func(dir string) error { return r.salvages[planned.Shard].Import(r.ctx, dir) }); err != nil {
			return err
		}
		if err := errors.Join(begin(), r.dir.SwapShard(planned.Shard)); err != nil { // the guard skips the swap if begin fails
			return err
		}
	}
	if err := begin(); err != nil { // in case no shard was damaged
		return err
	}
	if err := errors.Join(r.mendRecords(), r.closeShards()); err != nil {
		return err
	}
	return r.dir.FinishRepair()
}

// mendRecords runs once the logs are rebuilt. If writes were lost, it leaves each key one entry and
// fences the open records. Then it quarantines what is unreadable. It can be repeated.
func (r *repair) mendRecords() error {
	for shard := 0; r.plan.FencesOpenRecords && shard < r.desc.Shards; shard++ {
		if err := logdb.Deduplicate(r.ctx, r.logConfig(shard, r.keys), sameKey); err != nil {
			return err
		}
	}
	if err := r.openShards(r.keys, 0); err != nil {
		return err
	}
	if _, err := r.refreshDescriptor(); err != nil {
		return err
	}
	// Fence first. Dropping a segment sweeps it, which would evict open records by their old expiry.
	if r.plan.FencesOpenRecords {
		if err := (&restoration{Engine: r.Engine, ctx: r.ctx}).fenceAll(); err != nil {
			return err
		}
	}
	for _, shard := range slices.AppendSeq(r.swapping, maps.Keys(r.salvages)) {
		if err := r.confineShard(&r.shards[shard]); err != nil {
			return err
		}
	}
	return nil
}

// confineShard reads a rebuilt log back, and quarantines the records of the segments that lack frames.
func (r *repair) confineShard(sh *shard) error {
	for _, u := range sh.log.Segments() {
		err := errors.Join(r.ctx.Err(), sh.log.Verify(u.Segment))
		if errors.Is(err, ErrDamaged) {
			err = r.newCompaction(r.ctx, sh).evacuate(u.Segment)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func sameKey(a, b []byte) bool {
	var s Stored
	return decodeEntry(a, &s) == nil && hasIdentity(b, s.Scope, s.Key)
}
