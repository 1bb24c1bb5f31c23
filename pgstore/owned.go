package pgstore

import (
	"sync"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// ownedRows remembers the rows of this process's attempts, so that an update can
// be written without a read. A row that is out of date costs a miss, and no more.
type ownedRows struct {
	mu   sync.Mutex
	rows map[idem.Token]ownedRow
}

type ownedRow struct {
	row *row // nil if it is too large to keep
	// leaseEnd is by this process's clock, which can be read while the database is away.
	leaseEnd time.Time
}

// These bound the memory of attempts that are never settled here.
const (
	maxOwnedRows            = 1 << 14
	maxOwnedCheckpointBytes = 1 << 10
)

// put remembers a row that was just written.
func (o *ownedRows) put(r *row) {
	owned := ownedRow{leaseEnd: r.leaseEnd()}
	if len(r.Checkpoint) <= maxOwnedCheckpointBytes {
		owned.row = r.detached()
	}
	o.set(r.Token(), owned)
}

func (o *ownedRows) set(tok idem.Token, owned ownedRow) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.rows == nil || len(o.rows) >= maxOwnedRows {
		o.rows = make(map[idem.Token]ownedRow)
	}
	o.rows[tok] = owned
}

// take returns and forgets what is known of tok's row, which may be nothing.
func (o *ownedRows) take(tok idem.Token) ownedRow {
	o.mu.Lock()
	defer o.mu.Unlock()
	owned := o.rows[tok]
	delete(o.rows, tok)
	return owned
}
