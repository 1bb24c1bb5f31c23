package idemkv

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"time"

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
