package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
)

// PostgreSQL hides a commit until the synchronous standby has it, unless the wait
// is cancelled or the primary restarts. Then a result can be read that a failover
// would take back, and nothing in its row says so.
//
// The standby receives the log in order, so a confirmed commit proves that it has
// every transaction that ended before. A replay therefore reads its row again in a
// transaction that commits something, unless an earlier such commit covers the
// transaction that wrote the row.

// A watermark says that the standby has all transactions with an ID before xid.
type watermark struct {
	xid   uint32
	taken time.Time
}

// watermarkLife is far less than the time in which transaction IDs can wrap around.
const watermarkLife = 10 * time.Minute

func (m *watermark) covers(xid uint32) bool {
	return m != nil && time.Since(m.taken) < watermarkLife && int32(xid-m.xid) < 0
}

// The row lock keeps nobody waiting. It is there to be logged, since a commit
// with nothing in the log does not wait for the standby.
const confirmSQL = `SELECT pg_snapshot_xmin(pg_current_snapshot())::xid
	FROM {schema}.idemkv_format WHERE ` + commitDurably + ` FOR KEY SHARE`

// confirmStep makes a group's commit wait for the standby, and fills in the watermarks of its jobs.
func (s *Store) confirmStep(reads []*job) step {
	return step{sql: s.names.Replace(confirmSQL), scan: func(rows pgx.Rows) error {
		oldest, err := pgx.CollectOneRow(rows, pgx.RowTo[pgtype.Uint32])
		for _, j := range reads {
			if j.confirms() {
				j.watermark.xid = oldest.Uint32
			}
		}
		return err
	}}
}

// loadReplicated is load, but returns a settled record only if the synchronous standby has it.
func (s *Store) loadReplicated(ctx context.Context, id identity) (*row, error) {
	mark := s.replicated.Load() // a later one could be that of another primary
	cur, err := s.load(ctx, id)
	if err != nil || !cur.writer.Valid || !cur.State.Settled() || !cur.Live(cur.seenAt) || mark.covers(cur.writer.Uint32) {
		return cur, err
	}
	j := s.newJob(ctx, id, nil)
	j.watermark = &watermark{taken: time.Now()}
	if cur, err = s.read(j); err == nil {
		s.replicated.Store(j.watermark)
	}
	return cur, err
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

// replicated runs a transaction on conn, and fails it if its wait for the standby was cancelled.
func replicated(conn *pgxpool.Conn, transaction func() error) error {
	notes := conn.Conn().PgConn().CustomData()
	delete(notes, notReplicatedNote)
	err := transaction()
	if err == nil && notes[notReplicatedNote] != nil {
		return errNotReplicated
	}
	return err
}
