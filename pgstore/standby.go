package pgstore

import (
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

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

func replicationError(conn *pgxpool.Conn) error {
	if conn.Conn().PgConn().CustomData()[notReplicatedNote] != nil {
		return errNotReplicated
	}
	return nil
}
