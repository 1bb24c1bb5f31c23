package logdb

import (
	"math"
	"runtime"
	"time"
)

const (
	// A batch is ample, and stops waiting for entries, once its entries cost as much processor time as
	// a commit lasts, at about entryTime each. Later callers then do their work during its sync. Below
	// minAmple entries, the extra sync would cost more than that overlap gains.
	entryTime = 4 * time.Microsecond
	minAmple  = 512

	// After a commit that took less than quickCommit, the last sixteenth of the woken callers are not waited for.
	// They run while the batch is built, and keep the other cores from falling asleep.
	quickCommit = time.Millisecond
	crowd       = 64

	maxPatience = 200 * time.Microsecond
)

// linger lets the callers that a commit has just woken run before the next one
// starts. Many come straight back, and would otherwise just miss it and wait for
// two syncs. It sets no timer, because Go rounds an idle process's sleep up to a millisecond.
func (l *Log) linger(last *batch, took time.Duration) {
	woken := len(last.entries)
	if woken < 2 {
		return
	}
	early := l.waiting()
	if early == fullBatch {
		return
	}
	enough := early + woken
	if woken > crowd && took < quickCommit {
		enough -= enough / 16
	}
	enough = min(enough, max(int(took/entryTime), minAmple))
	l.queueMu.Lock()
	l.wanted = enough
	l.queueMu.Unlock()

	l.mover.gate.Lock()
	defer l.mover.gate.Unlock()
	// Woken callers are sure to run. Blocking leaves this processor free to take them from busy ones.
	for last.waiters.Load() > 0 && l.waiting() < enough {
		<-l.wake
	}

	// The last of them may still be on their way. Yield while they keep coming.
	start, limit, patience := time.Now(), max(took, quickCommit)/2, min(took/32, maxPatience)
	var elapsed, lastArrival time.Duration
	for waiting := l.waiting(); waiting < enough && elapsed < limit && elapsed-lastArrival <= patience; {
		runtime.Gosched()
		before := elapsed
		elapsed = time.Since(start)
		if now := l.waiting(); now != waiting {
			waiting, lastArrival = now, elapsed
		} else if elapsed == before { // the clock is coarse, or stands still under testing/synctest
			break
		}
	}
}

const fullBatch = math.MaxInt

// waiting returns the number of entries in the next batch, or fullBatch.
func (l *Log) waiting() int {
	l.queueMu.Lock()
	defer l.queueMu.Unlock()
	switch len(l.queue) {
	case 0:
		return 0
	case 1:
		return len(l.queue[0].entries)
	}
	return fullBatch
}
