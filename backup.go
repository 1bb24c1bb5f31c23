package idemkv

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/idemkv/idemkv/internal/crypt"
	"github.com/idemkv/idemkv/internal/index"
	"github.com/idemkv/idemkv/internal/logdb"
)

// Backup writes a backup to w while the store goes on working, and returns its
// time. It holds every write that was acknowledged before then, and is encrypted
// if the store is. Until it is written, compaction frees no disk space.
func (e *Engine) Backup(ctx context.Context, w io.Writer) (time.Time, error) {
	if err := e.usable(); err != nil {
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
	// After the snapshots, so that its format covers them.
	desc, err := e.refreshDescriptor()
	if err != nil {
		return time.Time{}, unavailable(err)
	}

	sum := sha256.New()
	out := bufio.NewWriterSize(io.MultiWriter(w, sum), 1<<20) // keeps its first error for Flush
	_, _ = out.WriteString(backupMagic)
	_ = writeChunk(out, 0, uint64(taken.UnixNano()), desc.encode())
	for shard, snapshot := range snapshots {
		var buf []byte
		for {
			number, frame, err := snapshot.Next(buf[:0])
			if err = errors.Join(ctx.Err(), err); err != nil {
				return time.Time{}, unavailable(err)
			}
			if buf = frame; number == 0 || writeChunk(out, shard, number, frame) != nil {
				break
			}
		}
	}
	_ = writeChunk(out, 0, 0, nil)
	err = out.Flush()
	if err == nil {
		_, err = w.Write(sum.Sum(nil))
	}
	if err != nil {
		return time.Time{}, fmt.Errorf("idemkv: writing the backup: %w", err)
	}
	return e.clock.wallOf(taken), nil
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

type restoration struct {
	*Engine
	ctx    context.Context
	backup *backupReader
	taken  int64 // the backup's time, in store time
	report Restored
}

func (r *restoration) run(backup io.Reader, dir string, opts Options) (err error) {
	// What can be refused from the backup's start is refused before dir is created.
	if r.backup, err = newBackupReader(backup); err != nil {
		return err
	}
	header, text, err := r.backup.next()
	if err != nil {
		return err
	}
	desc, err := decodeDescriptor(text)
	if err != nil {
		return err
	}
	if _, err := opts.resolve(); err != nil {
		return err
	}
	if opts.Shards != 0 && opts.Shards != desc.Shards {
		return fmt.Errorf("%w: Shards is %d, but the backup has %d", ErrInvalid, opts.Shards, desc.Shards)
	}
	source, _, err := desc.unlock(&opts)
	if err != nil {
		return err
	}

	var found contents
	if r.Engine, found, err = newEngine(dir, opts); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.dir.lock.Close()) }()
	defer r.endLife()
	if found == holdsStore {
		return fmt.Errorf("%w: %s already holds a store; restore into an empty directory", ErrInvalid, dir)
	}
	r.desc, r.desc.ID = desc, randomUint64()
	r.taken = int64(header.number)
	if err := r.dir.begin(restoringName); err != nil {
		return err
	}
	if err := errors.Join(r.fill(source), r.closeShards()); err != nil {
		return errors.Join(err, r.dir.clearShards())
	}
	r.desc.Gaps, r.desc.timeline = append(r.desc.Gaps, r.report.Forgotten), *r.clock.timeline.Load()
	if err := r.dir.writeDescriptor(&r.desc); err != nil {
		return err
	}
	return r.dir.finish()
}

func (r *restoration) fill(source *crypt.Keyring) error {
	keys := r.desc.newKeys(r.opts.EncryptionKey) // so that an old master key opens nothing here
	if err := r.importLogs(source, keys); err != nil {
		return err
	}
	if err := r.openShards(keys, r.taken); err != nil {
		return err
	}
	r.report.Forgotten = Gap{r.clock.wallOf(timeOf(r.taken)).UTC(), r.clock.wallOf(r.clock.now()).UTC()}
	if err := r.fenceAll(); err != nil {
		return err
	}
	stats, err := r.Stats(r.ctx)
	r.report.Records, r.report.Indeterminate = stats.Records, stats.Indeterminate
	return err
}

func (r *restoration) importLogs(source, keys *crypt.Keyring) error {
	header, frame, err := r.backup.next()
	for shard := 0; err == nil && shard < r.desc.Shards; shard++ {
		var importer *logdb.Importer
		if importer, err = logdb.NewImporter(r.logConfig(shard, keys), source); err != nil {
			return err
		}
		for err == nil && header.number != 0 && int(header.shard) == shard {
			if err = errors.Join(r.ctx.Err(), importer.Add(header.number, frame)); err == nil {
				header, frame, err = r.backup.next()
			}
		}
		err = errors.Join(err, importer.Close())
	}
	if err != nil {
		return err
	}
	return r.backup.checkSum()
}

// fenceAll makes every open record indeterminate as of now, under a token that
// nobody has. The backup cannot know which of the old tokens were fenced out since.
func (r *restoration) fenceAll() error {
	var open []Token
	for s := range openRecords(r.stripes[:]) {
		open = append(open, s.Token())
	}
	return r.rewrite(r.ctx, len(open), func(i int) uint64 { return r.hashOf(open[i].Scope(), open[i].Key()) },
		func(i int, op *operation) (<-chan struct{}, error) {
			s, busy, err := r.load(op, open[i].Scope(), open[i].Key(), index.Reserve, new(Stored))
			if busy != nil || err != nil {
				return busy, err
			}
			if s == nil { // its summary has another hash for it
				return nil, op.abort(errMalformedEntry)
			}
			now := r.clock.now()
			// Its attempt may have gone on after the backup, so the expiry that it had is void too.
			s.Fence, s.Restored, s.ExpiresAt = NewFence(), true, time.Time{}
			next, _, _ := r.rules.Update(s, s.Token(), &Update{Kind: Abandon}, now) // which its own token always can
			return nil, r.write(op, encodeEntry(&next), now.UnixNano())
		})
}
