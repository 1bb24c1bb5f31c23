package pgstore

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idemkv/idemkv"
)

// A job is one read or one write, on its way through the queue. Each lane takes
// all that have gathered while it was busy, and sends them as one transaction in
// one round trip. So a lone caller waits for nobody, and many share a commit.
type job struct {
	ctx      context.Context // once it has ended, the job is not sent
	deadline time.Time
	id       identity
	write    *write // nil for a read

	done    chan struct{} // closed when the fields below and the write are final
	row     row
	err     error
	inDoubt bool // the write may have been committed despite err
}

const (
	// maxGroup keeps a transaction within the 64 locks that PostgreSQL sets aside for each.
	maxGroup      = 64
	maxGroupBytes = 1 << 20
	queueLength   = 1024
)

func (s *Store) submit(ctx context.Context, id identity, w *write) (*job, error) {
	j := &job{ctx: ctx, deadline: time.Now().Add(s.opts.Timeout), id: id, write: w, done: make(chan struct{})}
	s.closing.RLock()
	defer s.closing.RUnlock()
	if err := s.usable(ctx); err != nil {
		return nil, err
	}
	select {
	case s.queue <- j:
		return j, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// load reads a key's row.
func (s *Store) load(ctx context.Context, id identity) (*row, error) {
	j, err := s.submit(ctx, id, nil)
	if err != nil {
		return nil, err
	}
	if err := await(ctx, j.done); err != nil {
		return nil, err
	}
	return &j.row, cmp.Or(j.err, j.row.check())
}

// save sends a write and waits for its outcome.
func (s *Store) save(w *write) (inDoubt bool, err error) {
	j, err := s.submit(context.Background(), identityOf(&w.next.Record), w)
	if err != nil {
		return false, err
	}
	<-j.done
	return j.inDoubt, j.err
}

// await waits for done. It returns ctx's error if that has ended, even if done is closed too.
func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (s *Store) runLane() {
	var group []*job
	for first := range s.queue {
		group = s.gather(first, group)
		s.flush(group)
		clear(group)
	}
}

// gather returns j and the jobs behind it, without those that nobody waits for any more.
func (s *Store) gather(j *job, space []*job) []*job {
	group, size, now := space[:0], 0, time.Now()
	for j != nil {
		if j.err = j.ctx.Err(); j.err == nil && now.After(j.deadline) {
			j.err = errTimeout
		}
		if j.err != nil {
			close(j.done)
		} else if group = append(group, j); j.write != nil {
			size += len(j.write.next.Result.Body) + len(j.write.next.Checkpoint)
		}
		if len(group) == maxGroup || size >= maxGroupBytes {
			break
		}
		select {
		case j = <-s.queue:
		default:
			j = nil
		}
	}
	return group
}

// flush runs a group and answers its jobs.
func (s *Store) flush(group []*job) {
	if len(group) == 0 {
		return
	}
	start := time.Now()
	sent, err := s.transact(group)
	applied := 0
	for _, j := range group {
		if j.write != nil && j.write.applied {
			j.write.applied = err == nil
			applied++
		}
	}
	switch {
	case err == nil && applied > 0:
		s.meter.Synced(applied, time.Since(start))
	case isContention(err) && len(group) > 1: // find the job that is to blame
		s.flush(group[:len(group)/2])
		s.flush(group[len(group)/2:])
		return
	case isContention(err) && group[0].write != nil:
		err = nil // a miss
	case sent && err != nil && (!isRejection(err) || hasCode(err, readOnlyTransaction)):
		s.own.Reset() // the other connections lead to the same server
	}
	inDoubt := sent && err != nil && !isRejection(err)
	err = unavailable(context.Background(), err)
	for _, j := range group {
		j.inDoubt, j.err = inDoubt, err
		if err == nil && j.write != nil && j.write.applied && j.write.next.State != idemkv.StateInFlight {
			s.watches.wake(j.id)
		}
		close(j.done)
	}
}

// transact reports whether the group may have reached the server.
func (s *Store) transact(group []*job) (sent bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), s.opts.Timeout)
	defer cancel()
	conn, err := s.own.Acquire(ctx)
	if err != nil {
		return false, err
	}
	defer conn.Release()
	notes := conn.Conn().PgConn().CustomData()
	delete(notes, notReplicatedNote)

	if steps := s.stepsOf(group); len(steps) == 1 {
		rows, _ := conn.Query(ctx, steps[0].sql, steps[0].args...) // rows has the error
		err = steps[0].scan(rows)
	} else {
		var batch pgx.Batch
		for _, step := range steps {
			batch.Queue(step.sql, step.args...).Query(step.scan)
		}
		err = conn.SendBatch(ctx, &batch).Close()
	}
	if err == nil && notes[notReplicatedNote] != nil {
		err = errNotReplicated
	}
	return true, err
}

const notReplicatedNote = "idemkv: not replicated"

// noteCancelledReplication watches for the one case in which PostgreSQL reports
// success for a commit that the synchronous standby may lack: someone cancelled
// the wait for it. All that tells is a warning.
func noteCancelledReplication(next pgconn.NoticeHandler) pgconn.NoticeHandler {
	return func(conn *pgconn.PgConn, notice *pgconn.Notice) {
		if notice.Routine == "SyncRepWaitForLSN" {
			conn.CustomData()[notReplicatedNote] = true
		}
		if next != nil {
			next(conn, notice)
		}
	}
}
