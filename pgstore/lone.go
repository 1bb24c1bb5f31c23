package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
)

// A loneWrite is a write that its caller sends itself, because nothing else is
// under way. That spares it waking a lane and being woken in turn.
//
// It speaks the protocol directly, because pgx ends a query that is cancelled by
// closing its connection, and nobody would learn whether a claim was committed.
// Here a caller who gives up leaves the rest of the answer to a goroutine.
type loneWrite struct {
	*job
	start time.Time
	conn  *pgxpool.Conn
	// sent is set once the server may have the write, and heard once its answer is whole.
	sent, heard bool
	failure     error // what the answer has said so far
}

// allowsLoneWrites reports whether statements may be prepared by name, and no tracer would miss them.
func allowsLoneWrites(config *pgx.ConnConfig) bool {
	return config.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement && config.Tracer == nil
}

// sendAlone sends a job that is counted as under way and as working. It returns
// when the job is answered or its context ends.
func (s *Store) sendAlone(j *job) {
	// The pool's hooks are not shown the values of one caller's context.
	ctx, cancel := context.WithDeadline(context.Background(), j.deadline)
	defer cancel()
	defer context.AfterFunc(j.ctx, cancel)()

	w := &loneWrite{job: j, start: time.Now()}
	err := w.send(ctx, s)
	if err == nil {
		err = w.receive(ctx)
	}
	if !w.isPending() {
		w.finish(s, err)
		return
	}
	interrupted := ctx.Err() != nil
	go func(err error) {
		if interrupted {
			ctx, cancel := context.WithDeadline(context.Background(), j.deadline)
			defer cancel()
			err = w.receive(ctx)
		}
		w.finish(s, err)
	}(err)
}

func (w *loneWrite) isPending() bool { return w.sent && !w.heard }

func (w *loneWrite) finish(s *Store, err error) {
	defer s.working.Done()
	if err == nil {
		err = replicationError(w.conn)
	}
	if w.isPending() {
		defer s.hangUp(w.conn.Hijack().PgConn())
	} else if w.conn != nil {
		w.conn.Release()
	}
	s.lanes.land(1)
	s.conclude([]*job{w.job}, w.start, w.sent, err)
}

var binaryResults = []int16{pgx.BinaryFormatCode}

// send cannot block in its last step: the write is small, and the socket empty.
func (w *loneWrite) send(ctx context.Context, s *Store) (err error) {
	if w.conn, err = s.connection(ctx); err != nil {
		return err
	}
	conn, step := w.conn.Conn(), s.writeStep(single, w.write)
	prepared, err := conn.Prepare(ctx, step.sql, step.sql)
	if err != nil {
		return err
	}
	var args pgx.ExtendedQueryBuilder
	if err := args.Build(conn.TypeMap(), prepared, step.args); err != nil {
		return err
	}
	out := conn.PgConn().Frontend()
	out.SendBind(&pgproto3.Bind{
		PreparedStatement: prepared.Name, ParameterFormatCodes: args.ParamFormats, Parameters: args.ParamValues, ResultFormatCodes: binaryResults,
	})
	out.SendExecute(&pgproto3.Execute{})
	out.SendSync(&pgproto3.Sync{})
	w.sent = true
	return out.Flush()
}

// receive reads the answer. If ctx ends first, another call can go on with it.
func (w *loneWrite) receive(ctx context.Context) error {
	conn := w.conn.Conn()
	for {
		message, err := conn.PgConn().ReceiveMessage(ctx)
		if err != nil {
			return err
		}
		switch message := message.(type) {
		case *pgproto3.DataRow:
			var now pgtype.Timestamptz
			w.failure = conn.TypeMap().Scan(pgtype.TimestamptzOID, pgx.BinaryFormatCode, message.Values[1], &now)
			w.write.stamp(timeOf(now))
		case *pgproto3.ErrorResponse:
			w.failure = pgconn.ErrorResponseToPgError(message)
		case *pgproto3.ReadyForQuery:
			w.heard = true
			return w.failure
		}
	}
}

// hangUp ends a connection whose answer is overdue. A server that waits for a
// lock or a standby would not notice that, so it is told to stop.
func (s *Store) hangUp(conn *pgconn.PgConn) {
	_ = s.bounded(context.Background(), func(ctx context.Context) error { // nothing depends on it
		if conn.IsClosed() {
			return nil
		}
		_ = conn.CancelRequest(ctx)
		return conn.Close(ctx)
	})
}
