package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv"
)

// flush runs a group and answers its jobs.
func (s *Store) flush(group []*job) {
	if len(group) > 0 {
		start := time.Now()
		sent, err := s.transact(group)
		s.conclude(group, start, sent, err)
	}
}

// transact reports whether the group may have reached the server.
func (s *Store) transact(group []*job) (sent bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), s.opts.Timeout)
	defer cancel()
	conn, err := s.connection(ctx)
	if err != nil {
		return false, err
	}
	defer conn.Release()

	if steps := s.stepsOf(group); len(steps) == 1 {
		err = steps[0].run(ctx, conn)
	} else {
		var batch pgx.Batch
		for _, step := range steps {
			batch.Queue(step.sql, step.args...).Query(step.scan)
		}
		err = conn.SendBatch(ctx, &batch).Close()
	}
	if err == nil {
		err = replicationError(conn)
	}
	return true, err
}

// connection returns one of the store's own, on which replicationError tells of what follows.
func (s *Store) connection(ctx context.Context) (*pgxpool.Conn, error) {
	conn, err := s.own.Acquire(ctx)
	if err == nil {
		delete(conn.Conn().PgConn().CustomData(), notReplicatedNote)
	}
	return conn, err
}

// conclude answers the jobs of a transaction that has ended with err.
func (s *Store) conclude(group []*job, start time.Time, sent bool, err error) {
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
	case sent && err != nil && (!isRejection(err) || hasCode(err, readOnlyTransaction, unknownStatement)):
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
