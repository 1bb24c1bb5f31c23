package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idemkv/idemkv/driver"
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

// Confirm loads rows in a transaction whose commit waits for the standby.
func (db *database) Confirm(ctx context.Context, rows []*driver.Row) error {
	taken := time.Now()
	var oldest pgtype.Uint32
	err := db.transact(ctx, step{sql: db.names.Replace(confirmSQL), scan: into(&oldest)}, db.loadStep(db.loadWhole, rows))
	if err == nil {
		db.replicated.Store(&watermark{oldest.Uint32, taken})
	}
	return err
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
