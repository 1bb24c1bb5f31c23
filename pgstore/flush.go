package pgstore

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv/idem"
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
	err = s.bounded(context.Background(), func(ctx context.Context) error {
		return s.link.Load().work.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
			sent = true
			return replicated(conn, func() error { return s.send(ctx, conn, s.stepsOf(group)...) })
		})
	})
	return sent, err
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
	case errors.Is(err, errSilent): // the connections have been replaced already
	case sent && err != nil && (!isRejection(err) || hasCode(err, readOnlyTransaction, unknownStatement)):
		s.link.Load().work.Reset() // the other connections lead to the same server
	}
	inDoubt := sent && err != nil && !isRejection(err)
	for _, j := range group {
		j.inDoubt, j.err = inDoubt, err
		if err == nil && j.write != nil && j.write.applied && j.write.next.State != idem.StateInFlight {
			s.watches.wake(j.id)
		}
		close(j.done)
	}
}
