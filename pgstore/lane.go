package pgstore

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// lanes send the queue's jobs to the database. A group is one transaction in one
// round trip, and costs about as much as five of its jobs, so groups must be large.
// Yet a lone caller must wait for nobody.
//
// One lane at a time gathers, while the others' groups are under way. It sets off
// once it has as many jobs as they do. Callers who come back as soon as they are
// answered thus form two halves, of which one commits while the other is gathered.
type lanes struct {
	queue     chan *job
	gathering sync.Mutex
	underWay  atomic.Int64  // jobs that are sent and not answered
	crowded   atomic.Bool   // the last group had more than one job
	answered  chan struct{} // tells the gathering lane that underWay has fallen
}

const (
	queueLength = 1024
	// maxGroup keeps a transaction within the 64 locks that PostgreSQL sets aside for each.
	maxGroup      = 64
	maxGroupBytes = 1 << 20
	// gatherPatience bounds how long a group that is slow or stuck holds up the next.
	gatherPatience = time.Millisecond
)

func (s *Store) runLane() {
	var group []*job
	for {
		if group = s.lanes.gather(group[:0]); len(group) == 0 {
			return
		}
		s.flush(stillWanted(group))
		s.lanes.land(len(group))
		clear(group)
	}
}

// gather appends the next group, and counts it as under way. It is empty only
// when the queue is closed.
func (l *lanes) gather(group []*job) []*job {
	l.gathering.Lock()
	defer l.gathering.Unlock()
	defer func() { l.underWay.Add(int64(len(group))) }()

	var patience <-chan time.Time
	size, mayYield := 0, true
	for len(group) < maxGroup && size < maxGroupBytes {
		var j *job
		switch {
		case len(group) == 0 || len(l.queue) > 0:
			j = <-l.queue
		case mayYield && l.crowded.Load():
			runtime.Gosched() // to callers who were just answered, and are about to ask again
			mayYield = false
			continue
		case len(group) >= int(l.underWay.Load()):
			return group
		default:
			if patience == nil {
				patience = time.After(gatherPatience)
			}
			select {
			case j = <-l.queue:
			case <-l.answered:
				mayYield = true
				continue
			case <-patience:
			}
		}
		if j == nil {
			break
		}
		group, size = append(group, j), size+j.size()
	}
	return group
}

// land notes that a group of that many jobs is no longer under way.
func (l *lanes) land(jobs int) {
	l.crowded.Store(jobs > 1)
	l.underWay.Add(-int64(jobs))
	select {
	case l.answered <- struct{}{}:
	default:
	}
}
