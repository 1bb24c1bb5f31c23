package pgstore

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/idemkv/idemkv/internal/ctxwait"
)

// A job is one read or one write, on its way through the queue to a lane.
type job struct {
	ctx      context.Context // once it has ended, the job is not sent
	deadline time.Time
	id       identity
	write    *write // nil for a read
	// watermark is set for a read whose transaction must wait for the standby.
	watermark *watermark

	done    chan struct{} // closed when the fields below and the write are final
	row     row
	err     error
	inDoubt bool // the write may have been committed despite err
}

func (s *Store) newJob(ctx context.Context, id identity, w *write) *job {
	return &job{ctx: ctx, deadline: time.Now().Add(s.opts.Timeout), id: id, write: w, done: make(chan struct{})}
}

func (j *job) confirms() bool { return j.watermark != nil }

// size counts the parts of a job that can be large.
func (j *job) size() int {
	if j.write == nil {
		return 0
	}
	return len(j.write.next.Result.Body) + len(j.write.next.Checkpoint)
}

// isLarge reports whether the server would compress the job's row.
func (j *job) isLarge() bool { return j.size() > 2000 }

// submit sets a job on its way. If it returns nil, the job will be answered.
func (s *Store) submit(j *job) error {
	s.closing.RLock()
	defer s.closing.RUnlock()
	if err := s.usable(j.ctx); err != nil {
		return err
	}
	select {
	case s.lanes.queue <- j:
		return nil
	case <-j.ctx.Done():
		return j.ctx.Err()
	}
}

// load reads a key's row.
func (s *Store) load(ctx context.Context, id identity) (*row, error) {
	return s.read(s.newJob(ctx, id, nil))
}

func (s *Store) read(j *job) (*row, error) {
	if err := s.submit(j); err != nil {
		return nil, err
	}
	if err := ctxwait.For(j.ctx, j.done); err != nil {
		return nil, err
	}
	return &j.row, cmp.Or(j.err, j.row.check())
}

// save sends a write and waits for its outcome.
func (s *Store) save(w *write) (inDoubt bool, err error) {
	j := s.newJob(context.Background(), identityOf(&w.next.Record), w)
	if err := s.submit(j); err != nil {
		return false, err
	}
	<-j.done
	return j.inDoubt, j.err
}

// stillWanted answers the jobs that nobody waits for any more, and returns the others.
func stillWanted(group []*job) []*job {
	now := time.Now()
	return slices.DeleteFunc(group, func(j *job) bool {
		if j.err = j.ctx.Err(); j.err == nil && now.After(j.deadline) {
			j.err = errTimeout
		}
		gone := j.err != nil
		if gone {
			close(j.done)
		}
		return gone
	})
}
