package logdb

import (
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2"
)

// commitLoop is the only writer of frames. Callers fill the next batch while it
// syncs the present one, so batches grow with the load and no timer is needed.
//
// What must stay true:
//   - Batches reach Pebble in the order of their frames, so a crash leaves a
//     prefix of the log, and a later sync covers every earlier batch.
//   - A batch succeeds only if the disk guard is clean after its sync. Pebble's
//     own answer says nothing, since the guard hides errors from it.
//   - A stretch's summary is written before any frame of the next one.
func (l *Log) commitLoop() {
	defer close(l.stopped)
	var spent []queued
	for {
		b, closing := l.takeBatch(spent)
		spent = nil
		if b == nil {
			if closing {
				return
			}
			<-l.wake
			continue
		}
		took := l.commit(b)
		l.usageMu.Lock() // before anyone learns of the batch, so that readers of the summary find it there
		close(b.done)
		if b.err == nil {
			l.cfg.Disk.Fail(l.accountLocked(b))
		}
		l.usageMu.Unlock()
		if b.seals && l.cfg.Disk.Err() == nil {
			l.cfg.Disk.Fail(l.seal(b))
		}
		l.linger(len(b.entries), took)
		clear(b.entries)
		spent = b.entries[:0]
	}
}

func (l *Log) takeBatch(spent []queued) (b *batch, closing bool) {
	l.queueMu.Lock()
	defer l.queueMu.Unlock()
	if spent != nil {
		l.spare = spent
	}
	if len(l.queue) > 0 {
		b = l.queue[0]
		l.queue = slices.Delete(l.queue, 0, 1)
	}
	return b, l.closing
}

func (l *Log) commit(b *batch) time.Duration {
	if b.err = l.cfg.Disk.Err(); b.err != nil {
		return 0
	}
	b.began = time.Now()
	l.committing.Store(b)
	defer l.committing.Store(nil)

	w, entries := &l.writer, b.entries
	for id := b.first; id <= b.last; id++ {
		w.begin(id, frame{kind: kindEntries, time: b.time, floor: b.floor})
		for len(entries) > 0 && entries[0].pos>>slotBits == id.position(0)>>slotBits {
			w.buf = appendEntry(w.buf, entries[0].pos, entries[0].replaces.Position, entries[0].entry)
			entries = entries[1:]
		}
		w.end()
	}
	l.cfg.Disk.Fail(w.commit(pebble.Sync))
	l.cfg.Disk.Fail(writeHead(l.head, l.cfg.ID, b.last))
	b.err = l.cfg.Disk.Err()
	took := time.Since(b.began)
	l.cfg.Committed(len(b.entries), b.bytes, took)
	return took
}

// seal ends the stretch of b and begins the next, so that a log never ends in a
// summary, whose damage would hide where it ends. It needs no sync of its own:
// without it, the stretch is still the active one after a restart.
func (l *Log) seal(b *batch) error {
	w, next := &l.writer, frameOf(b.last.stretch()+1, 0)
	w.put(b.last+1, frame{kind: kindEnd, time: l.active.usage.Time, floor: b.floor})
	w.putDerived(&l.active, b.floor)
	w.put(next, frame{kind: kindEntries, floor: b.floor})
	if err := w.commit(pebble.NoSync); err != nil {
		return err
	}

	l.usageMu.Lock()
	defer l.usageMu.Unlock()
	l.sealed = append(l.sealed, l.active.usage)
	l.active.reset(next.stretch())
	l.active.reach(next, 0)
	return nil
}

// Stalled returns for how long the commit that is under way has been running.
func (l *Log) Stalled() time.Duration {
	if b := l.committing.Load(); b != nil {
		return time.Since(b.began)
	}
	return 0
}
