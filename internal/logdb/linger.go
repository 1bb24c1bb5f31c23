package logdb

import (
	"math"
	"runtime"
	"time"
)

// linger lets the callers that a commit has just woken run before the next one
// starts. Many come straight back, and would otherwise just miss it and wait for
// two syncs. It only yields the processor, and only while they keep coming.
//
// After a quick commit it stops at a batch that is amply shared. The other callers
// then run during its sync, where the processors would be idle.
func (l *Log) linger(woken int, lastCommit time.Duration) {
	if woken < 2 {
		return
	}
	start, early := time.Now(), l.waiting()
	enough, limit := early+woken, lastCommit/2
	if lastCommit < quickCommit {
		enough, limit = min(enough, amplyShared), quickCommit
	}
	// A yield returns at once while the callers run on other processors.
	patience := min(lastCommit/32, maxPatience)
	var elapsed, lastArrival, longestYield time.Duration
	for waiting := early; waiting < enough && elapsed < limit && elapsed-lastArrival <= patience; {
		runtime.Gosched()
		before := elapsed
		elapsed = time.Since(start)
		longestYield = max(longestYield, elapsed-before)
		if now := l.waiting(); now != waiting {
			waiting, lastArrival = now, elapsed
		} else if elapsed == before { // the clock is coarse, or stands still under testing/synctest
			break
		}
	}
	if longestYield >= busyYield && (l.pacer.paidOff || early >= steadyArrivals) {
		l.pacer.pause(l.waiting)
	} else {
		l.pacer.paidOff = false
	}
}

const (
	quickCommit = 500 * time.Microsecond
	maxPatience = 200 * time.Microsecond
	// amplyShared is the batch whose sync costs less than its entries.
	amplyShared = 128
	// steadyArrivals during a commit show that there are more callers than it woke.
	steadyArrivals = 4
	// busyYield is how long a yield takes only if no processor is idle.
	busyYield = 40 * time.Microsecond

	pauseStep = 200 * time.Microsecond
	maxPause  = time.Millisecond
	maxRest   = 250 * time.Millisecond
)

// A pacer spaces out the syncs of a process that is short of processor time. Its
// requests queue anyway, and each sync costs as much time as several of them. It
// sleeps, since a yield does not poll the network. Without it, the middleware serves
// small requests 7% slower.
//
// A pause is a loss if the process runs out of work. Go then oversleeps to a whole
// millisecond, which tells the pacer to rest, twice as long each time in a row.
type pacer struct {
	paidOff bool
	rest    time.Duration
	resumes time.Time
}

func (p *pacer) pause(waiting func() int) {
	start, first := time.Now(), waiting()
	if p.paidOff = false; start.Before(p.resumes) || first >= amplyShared {
		return
	}
	gathered := first
	for slept := time.Duration(0); gathered < amplyShared && slept < maxPause; gathered = waiting() {
		time.Sleep(pauseStep)
		before := slept
		if slept = time.Since(start); slept-before >= 4*pauseStep {
			p.rest = min(max(2*p.rest, time.Millisecond), maxRest)
			p.resumes = time.Now().Add(p.rest)
			return
		}
	}
	p.paidOff, p.rest = gathered-first >= 2*steadyArrivals, p.rest/2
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
