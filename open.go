package idemkv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/disk"
	"github.com/idemkv/idemkv/internal/logdb"
	"github.com/idemkv/idemkv/internal/storedir"
)

// tryOpen also reports whether a second try is worthwhile: the first found the disk
// full, and has spent the reserve.
func tryOpen(dir string, opts Options) (e *Engine, retry bool, err error) {
	if e, err = newEngine(dir, opts); err != nil {
		return nil, false, err
	}
	if err := e.open(); err != nil {
		for i := 0; i < e.desc.Shards && disk.IsFull(err) && !opts.ReadOnly; i++ {
			retry = e.dir.Disk.NewReserve(e.dir.ShardPath(i)).Spend() || retry
		}
		_ = e.release() // err is the cause of any error here
		return nil, retry, err
	}
	return e, false, nil
}

// lockPoll is how often Open asks for a directory that is in use, under Options.LockWait.
const lockPoll = 10 * time.Millisecond

// newEngine locks dir and returns an engine that has no shards yet.
func newEngine(dir string, opts Options) (e *Engine, err error) {
	e = &Engine{opts: opts, meter: NewMeter(opts.Observer), compacting: make(chan struct{}, 1)}
	if e.rules, err = e.opts.resolve(); err != nil {
		return nil, err
	}
	e.Shorthands, e.waiting.Capacity = driver.ShorthandsOf(e), e.opts.MaxWaiters
	if err = e.clock.Init(opts.Now, e.opts.tuning.system); err != nil {
		return nil, err
	}
	for start := time.Now(); ; time.Sleep(lockPoll) {
		e.dir, err = storedir.Lock(e.opts.FS, dir, !e.opts.MustExist)
		if !errors.Is(err, disk.ErrLocked) || time.Since(start) >= e.opts.LockWait {
			break
		}
	}
	if errors.Is(err, disk.ErrLocked) && e.opts.LockWait > 0 {
		return nil, fmt.Errorf("%w: %s is still open in this or another process after LockWait, %v", ErrInUse, dir, e.opts.LockWait)
	} else if err != nil {
		return nil, err
	}
	for i := range e.stripes {
		e.stripes[i].CountPinned = e.held.countPinned
	}
	e.life, e.endLife = context.WithCancel(context.Background())
	return e, nil
}

func (e *Engine) open() error {
	switch e.dir.Found {
	case storedir.HoldsPartialRestore:
		return e.errPartialRestore()
	case storedir.HoldsNothing:
		if err := e.create(); err != nil {
			return err
		}
	case storedir.HoldsStore:
		if err := e.dir.CheckNoRepair(); err != nil {
			return err
		}
	}

	var err error
	if e.desc, err = e.dir.ReadDescriptor(); err != nil {
		return err
	}
	if e.opts.Shards != 0 && e.opts.Shards != e.desc.Shards {
		return fmt.Errorf("%w: Shards is %d, but the store at %s was created with %d", ErrInvalid, e.opts.Shards, e.dir.Path, e.desc.Shards)
	}
	keys, rotate, err := e.desc.OpenKeys(e.opts.EncryptionKey, e.opts.OldEncryptionKeys)
	if err != nil {
		return err
	}
	if keys == nil && e.opts.EncryptionKey != nil {
		return fmt.Errorf("%w: the store is not encrypted; to encrypt it, restore a backup of it with the key", ErrEncryptionKey)
	}
	if err := e.upgradeDescriptor(keys, rotate); err != nil {
		return err
	}
	if err := e.openShards(keys, 0); err != nil || e.opts.ReadOnly {
		return err
	}
	if !e.opts.Tool {
		if err := idem.CheckWhole(e.life, e); err != nil {
			return err
		}
	}
	if _, err := e.refreshDescriptor(); err != nil {
		return err
	}
	if err := e.dir.Finish(); err != nil {
		return err
	}
	e.dir.Disk.KeepSpares(spareDescriptors + len(e.shards))
	e.tidy(e.life)
	return e.dir.Disk.Err()
}

func (e *Engine) errPartialRestore() error {
	return fmt.Errorf("%w: a restore into %s did not finish; run it again", ErrNotStore, e.dir.Path)
}

// upgradeDescriptor runs before any frame is written in the latest format, or under a new data key.
func (e *Engine) upgradeDescriptor(keys *crypt.Keyring, rotate bool) error {
	older := e.desc.Format < storedir.LatestFormat
	if e.opts.ReadOnly || !older && !rotate {
		return nil
	}
	if older && e.opts.Tool {
		return fmt.Errorf("%w: the store has format %d, and writing would raise it to %d, which its service may not read; "+
			"start the upgraded service on it first, or use a tool of the service's release", ErrInvalid, e.desc.Format, storedir.LatestFormat)
	}
	e.desc.Format = storedir.LatestFormat
	if rotate {
		e.desc.Rekey(keys, e.opts.EncryptionKey)
	}
	return e.dir.WriteDescriptor(&e.desc)
}

func (e *Engine) create() error {
	e.desc = storedir.Descriptor{
		Format: storedir.LatestFormat, ID: storedir.RandomUint64(), Seed: storedir.RandomUint64(), Shards: cmp.Or(e.opts.Shards, 1),
		Created: e.clock.Now().UTC(), Retention: e.rules.Retention,
	}
	keys := e.desc.NewKeys(e.opts.EncryptionKey)
	if err := e.dir.Begin(storedir.Creating); err != nil {
		return err
	}
	for i := range e.desc.Shards {
		if err := logdb.Create(e.logConfig(i, keys), e.clock.Nanos()); err != nil {
			return err
		}
	}
	return e.dir.WriteDescriptor(&e.desc)
}

func (e *Engine) logConfig(shard int, keys *crypt.Keyring) logdb.Config {
	if e.caches == nil {
		e.caches = logdb.NewCaches(e.opts.CacheBytes, e.desc.Shards)
	}
	return logdb.Config{
		Dir: e.dir.ShardPath(shard), Disk: e.dir.Disk, ID: e.desc.ID + uint64(shard),
		ReadOnly: e.opts.ReadOnly, SegmentBytes: e.segmentBytes(e.dir.ShardPath(shard)),
		Caches: e.caches, Keys: keys, Logger: e.opts.Logger,
		Describe: e.describe,
	}
}

// openShards opens the logs, and loads the index from its packs and their summaries. The clock
// goes on from the logs' last time, or from latest if that is later.
func (e *Engine) openShards(keys *crypt.Keyring, latest int64) error {
	e.keyring = keys
	if _, err := e.dir.Disk.Stat(e.dir.Disk.PathJoin(e.dir.ShardPath(e.desc.Shards), logdb.HeadName)); err == nil {
		return errWrongDescriptor
	}
	e.shards = make([]shard, e.desc.Shards)
	pinned := make([][]logdb.Item, len(e.shards))
	var loading errgroup.Group
	for i := range e.shards {
		sh, cfg := &e.shards[i], e.logConfig(i, keys)
		sh.path, sh.segmentBytes, sh.space.reserve = cfg.Dir, cfg.SegmentBytes, e.dir.Disk.NewReserve(cfg.Dir)
		cfg.Committed = func(entries, bytes int, took time.Duration) { // on the shard's committer
			e.meter.Synced(entries, took)
			e.noteCommit(sh, entries, bytes)
		}
		if cfg.Checkpoint = e.openPacks(sh, &cfg, keys); !e.opts.ReadOnly {
			cfg.MaxLoad = 2 * e.shardTableRecords()
		}
		loading.Go(func() (err error) {
			pinned[i], err = e.openShard(sh, cfg)
			return err
		})
	}
	if err := loading.Wait(); err != nil {
		return err
	}

	loading.SetLimit(runtime.GOMAXPROCS(0))
	for stripes := range slices.Chunk(e.stripes[:], 64) {
		loading.Go(func() error {
			for i := range stripes {
				e.held.records.Add(int64(stripes[i].FinishLoad()))
			}
			return nil
		})
	}
	_ = loading.Wait()

	for i := range e.shards {
		latest = max(latest, sum(e.shards[i].log.Segments()).Time)
	}
	e.clock.Resume(e.desc.Timeline, latest)
	e.opened, e.saved = e.clock.Now(), e.desc
	for i := range e.shards {
		if err := e.packUnloaded(&e.shards[i]); err != nil {
			return err
		}
		if err := e.loadOpenRecords(pinned[i]); err != nil {
			return err
		}
		e.tendSpace(&e.shards[i])
	}
	e.countPacked()
	return nil
}

var errWrongDescriptor = fmt.Errorf("%w: the %s descriptor does not belong to these shards", ErrDamaged, storedir.DescriptorName)

// openShard opens a log and gives its entries to the index. It returns the open records among them.
func (e *Engine) openShard(sh *shard, cfg logdb.Config) (pinned []logdb.Item, err error) {
	var oldest logdb.Item
	strays := false
	sh.log, err = logdb.Open(cfg, func(item logdb.Item) {
		if len(e.shards) > 1 && e.routeOf(item.Hash).shard != sh {
			strays = true
			return
		}
		e.stripeOf(item.Hash).Load(item.Hash, item.Position)
		if oldest = item; item.Pinned {
			pinned = append(pinned, item)
		}
	})
	if err != nil {
		return nil, err
	}
	// Under another seed than the summaries have, every key in them would look new.
	if oldest.Position != 0 {
		var meta logdb.Meta
		entry, err := sh.log.Read(oldest.Position)
		strays = strays || err == nil && e.describe(entry, &meta) == nil && meta.Hash != oldest.Hash
	}
	if strays {
		return nil, errWrongDescriptor
	}
	return pinned, nil
}

func (e *Engine) loadOpenRecords(items []logdb.Item) error {
	slices.SortFunc(items, func(a, b logdb.Item) int { return cmp.Compare(a.Position, b.Position) }) // as a stripe keeps them
	for _, item := range items {
		r := e.routeOf(item.Hash)
		entry, err := r.shard.log.Read(item.Position)
		if errors.Is(err, ErrDamaged) {
			err = e.quarantineEntry(r, item.Position, err)
		} else if err == nil {
			err = decodeEntry(entry, new(Stored))
			r.stripe.Pin(item.Hash, item.Position, entry, nil)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
