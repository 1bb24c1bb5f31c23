package idemkv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/backupfile"
	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
	"github.com/idemkv/idemkv/internal/storedir"
)

// Backup writes a backup to w while the store goes on working, and returns its
// time. It holds every write that was acknowledged before then, and is encrypted
// if the store is. Until it is written, compaction frees no disk space. Records
// that cannot be read are quarantined, in the store and in what is restored from the backup.
func (e *Engine) Backup(ctx context.Context, w io.Writer) (time.Time, error) {
	// A store that is restored has no bookmarks, so an unfinished copy would then seem whole.
	if err := cmp.Or(e.usable(), idem.CheckWhole(ctx, e)); err != nil {
		return time.Time{}, err
	}
	taken := e.now()
	snapshots := make([]*logdb.Snapshot, len(e.shards))
	for i := range e.shards {
		snapshot, err := e.shards[i].log.Snapshot()
		if err != nil {
			return time.Time{}, unavailable(err)
		}
		defer snapshot.Close()
		snapshots[i] = snapshot
	}
	// Read the descriptor after the snapshots, so that it has every step of the wall clock that their entries need.
	desc, err := e.refreshDescriptor()
	if err != nil {
		return time.Time{}, unavailable(err)
	}

	out := backupfile.NewWriter(w, taken.UnixNano(), &desc)
	for shard, snapshot := range snapshots {
		for c := (backupfile.Chunk{Shard: shard}); ; {
			c.Number, c.Data, err = snapshot.Next(c.Data[:0])
			if err = errors.Join(ctx.Err(), err); err != nil {
				return time.Time{}, unavailable(err)
			}
			if c.Number == 0 || out.Add(c) != nil { // Close reports the error
				break
			}
		}
	}
	if err := out.Close(); err != nil {
		return time.Time{}, fmt.Errorf("idemkv: writing the backup: %w", err)
	}
	_ = e.quarantineSuspects() // so that Stats shows what was skipped; Health reports an error
	return e.clock.WallOf(taken), nil
}

// Restored tells what a restore brought back, and what it could not.
type Restored struct {
	// Forgotten is the time from the backup to the restore. Keys first used in it
	// are unknown to the store, and a retry with one would run again.
	Forgotten Gap `json:"forgotten"`
	// Records is the number of records restored.
	Records int64 `json:"records"`
	// Indeterminate is how many of them need reconciling, including all that were in flight.
	Indeterminate int64 `json:"indeterminate"`
	// Quarantined is how many of them were unreadable when the backup was taken.
	Quarantined int64 `json:"quarantined"`
}

// Restore makes a store in dir, which must be empty or missing, from a backup.
// Records that were in flight become indeterminate, since their attempts have
// ended in ways that the backup does not know, and their tokens are stale. Until
// Restore has succeeded, Open refuses the directory.
//
// An encrypted backup needs the key of its time in opts, as EncryptionKey or as
// an old one. A plain backup that is restored with a key gives an encrypted store.
func Restore(ctx context.Context, backup io.Reader, dir string, opts Options) (Restored, error) {
	r := restoration{ctx: ctx}
	opts.MustExist, opts.ReadOnly, opts.Tool, opts.Observer = false, false, false, nil
	if err := r.run(backup, dir, opts); err != nil {
		return Restored{}, openError(dir, err)
	}
	return r.report, nil
}

// A restoration is one call of Restore.
type restoration struct {
	*Engine
	ctx        context.Context
	backup     *backupfile.Reader
	report     Restored
	incomplete [][]uint64 // for each shard, the segments that lack frames
}

func (r *restoration) run(backup io.Reader, dir string, opts Options) (err error) {
	// Check the options and the backup's descriptor first, so that a mistake creates no directory.
	if r.backup, err = backupfile.NewReader(backup); err != nil {
		return err
	}
	desc := r.backup.Descriptor
	if _, err := opts.resolve(); err != nil {
		return err
	}
	if opts.Shards != 0 && opts.Shards != desc.Shards {
		return fmt.Errorf("%w: Shards is %d, but the backup has %d", ErrInvalid, opts.Shards, desc.Shards)
	}
	source, _, err := desc.OpenKeys(opts.EncryptionKey, opts.OldEncryptionKeys)
	if err != nil {
		return err
	}

	if r.Engine, err = newEngine(dir, opts); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.dir.Unlock()) }()
	defer r.endLife()
	if r.dir.Found == storedir.HoldsStore {
		return fmt.Errorf("%w: %s already holds a store; restore into an empty directory", ErrInvalid, dir)
	}
	desc.Bookmarks = nil // they can be ahead of the backup's records
	r.desc, r.desc.ID, r.restoring = desc, storedir.RandomUint64(), true
	if err := r.dir.Begin(storedir.Restoring); err != nil {
		return err
	}
	if err := errors.Join(r.fill(source), r.closeShards()); err != nil {
		return errors.Join(err, r.dir.ClearShards())
	}
	r.desc.Format = storedir.LatestFormat
	r.desc.Gaps, r.desc.Timeline = append(r.desc.Gaps, r.report.Forgotten), *r.clock.Timeline()
	if err := r.dir.WriteDescriptor(&r.desc); err != nil {
		return err
	}
	return r.dir.Finish()
}

// fill writes the backup's logs, which source decrypts, and opens them to fence and count their records.
func (r *restoration) fill(source *crypt.Keyring) error {
	keys := r.desc.NewKeys(r.opts.EncryptionKey) // fresh data keys, which no old master key can decrypt
	if err := r.importLogs(source, keys); err != nil {
		return err
	}
	if err := r.openShards(keys, r.backup.Taken); err != nil {
		return err
	}
	r.report.Forgotten = Gap{From: r.clock.WallOf(timeOf(r.backup.Taken)).UTC(), To: r.clock.WallOf(r.clock.Now()).UTC()}
	// Fence first. Dropping a segment sweeps it, which would evict open records by their old expiry.
	if err := r.fenceAll(); err != nil {
		return err
	}
	if err := r.confineIncomplete(); err != nil {
		return err
	}
	stats, err := r.Stats(r.ctx)
	r.report.Records, r.report.Indeterminate, r.report.Quarantined = stats.Records, stats.Indeterminate, stats.Quarantined
	return err
}

func (r *restoration) importLogs(source, keys *crypt.Keyring) error {
	chunk, err := r.backup.Next()
	for shard := 0; err == nil && shard < r.desc.Shards; shard++ {
		var importer *logdb.Importer
		if importer, err = logdb.NewImporter(r.logConfig(shard, keys), source); err != nil {
			return err
		}
		for err == nil && chunk.Number != 0 && chunk.Shard == shard {
			if err = errors.Join(r.ctx.Err(), importer.Add(chunk.Number, chunk.Data)); err == nil {
				chunk, err = r.backup.Next()
			}
		}
		err = errors.Join(err, importer.Close())
		r.incomplete = append(r.incomplete, importer.Incomplete())
	}
	if err != nil {
		return err
	}
	return r.backup.CheckSum()
}

// confineIncomplete quarantines the records of the frames that could not be read, and drops their segments.
func (r *restoration) confineIncomplete() (err error) {
	for i, segments := range r.incomplete {
		for _, segment := range segments {
			err = errors.Join(err, r.newCompaction(r.ctx, &r.shards[i]).evacuate(segment))
		}
	}
	return err
}

// fenceAll makes every open record indeterminate as of now, under a new token that nobody
// holds. Any of the old tokens may have lost its record after the backup was taken.
func (r *restoration) fenceAll() error {
	var open []Token
	for s := range openRecords(r.stripes[:]) {
		// A stand-in for a settled record is left as it is, so that it keeps its expiry.
		if !s.Quarantined || s.State == StateInFlight || s.ExpiresAt.IsZero() {
			open = append(open, s.Token())
		}
	}
	return r.rewrite(r.ctx, len(open), func(i int) uint64 { return r.hashOf(open[i].Scope(), open[i].Key()) },
		func(i int, op *operation) (<-chan struct{}, error) {
			var w workspace
			s, busy, err := r.load(op, open[i].Scope(), open[i].Key(), index.Reserve, &w.Stored)
			if busy != nil || err != nil {
				return busy, err
			}
			if s == nil { // the summary holds a wrong hash for this entry
				return nil, op.abort(errMalformedEntry)
			}
			now := r.clock.Now()
			// The attempt may have gone on after the backup, so its old expiry no longer holds.
			s.Fence, s.Restored, s.ExpiresAt = NewFence(), true, time.Time{}
			_, _ = r.rules.Apply(s, s.Token(), &Update{Kind: Abandon}, now) // never refused with the record's own token
			return nil, r.write(op, &w, now)
		})
}
