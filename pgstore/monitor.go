package pgstore

import (
	"context"
	"time"

	"github.com/idemkv/idemkv/internal/ctxwait"
)

// After a failover, connections to the old server often go silent instead of
// failing. From the outside that looks just like a statement that waits for a
// lock, a disk or a standby, so the store does not judge by its statements.
//
// It pings a connection that does nothing else, the witness. A ping waits for
// none of those things. If the witness is silent while a new connection answers,
// the old connections lead nowhere, and the store replaces them all. If the whole
// server or network is slow, the new connection is slow too, and nothing happens.

// heartbeat is the pause between pings, and the time after which one is overdue.
const heartbeat = time.Second

func (db *database) monitor() {
	for db.life.Err() == nil {
		if old := db.link.Load(); !db.isSilent(old) || !db.replace(old) {
			ctxwait.Sleep(db.life, heartbeat)
		}
	}
}

// isSilent pings l's witness. If no connection answers at all, it gives up on l
// after Options.Timeout.
func (db *database) isSilent(l *link) bool {
	ctx, cancel := context.WithTimeout(db.life, heartbeat+db.opts.Timeout)
	defer cancel()
	failed := make(chan bool, 1)
	go func() { failed <- l.witness.Ping(ctx) != nil }()
	select {
	case <-failed: // a prompt error is not silence: the other connections get theirs too
		return false
	case <-time.After(heartbeat):
	}

	// Probes overlap, because one that starts in the middle of a failover can hang too.
	overtaken, overtake := context.WithCancel(context.Background())
	defer overtake()
	for {
		go db.probe(ctx, overtake)
		select {
		case failedLate := <-failed:
			return failedLate
		case <-overtaken.Done():
			return true
		case <-time.After(2 * heartbeat):
		}
	}
}

// probe pings a new connection. If that answers, the witness gets as long again as it took,
// and at least a heartbeat, before probe calls overtake.
func (db *database) probe(ctx context.Context, overtake func()) {
	pool, err := db.newPool(1)
	if err != nil {
		return
	}
	defer pool.Close()
	start := time.Now()
	if pool.Ping(ctx) == nil {
		time.AfterFunc(max(time.Since(start), heartbeat), overtake)
	}
}

// replace gives the store a new link and interrupts all that waits on old. It reports whether it did.
func (db *database) replace(old *link) bool {
	if db.life.Err() != nil {
		return false
	}
	fresh, err := db.newLink()
	if err != nil { // unlikely, since the same settings have worked before
		return false
	}
	db.opts.Logger.Warn("pgstore: the connections to PostgreSQL have gone silent, and are replaced")
	db.link.Store(fresh)
	db.callers.Reset() // so that DoTx is not handed a silent connection
	old.cut()
	go old.close() // waits out pgx's own timeouts, which Close need not do
	return true
}
