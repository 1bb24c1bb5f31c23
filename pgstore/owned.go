package pgstore

import (
	"sync"

	"github.com/idemkv/idemkv"
)

// ownedRows remembers the rows of this process's attempts, so that an update can
// be written without a read. A row that is out of date costs a miss, and no more.
type ownedRows struct {
	mu   sync.Mutex
	rows map[idemkv.Token]*row
}

// These bound the memory of attempts that are never settled here.
const (
	maxOwnedRows            = 1 << 14
	maxOwnedCheckpointBytes = 1 << 10
)

func (o *ownedRows) put(r *row) {
	if len(r.Checkpoint) > maxOwnedCheckpointBytes {
		return
	}
	own := r.detached()
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.rows == nil || len(o.rows) >= maxOwnedRows {
		o.rows = make(map[idemkv.Token]*row)
	}
	o.rows[r.Token()] = own
}

// take returns and forgets tok's row, or returns nil.
func (o *ownedRows) take(tok idemkv.Token) *row {
	o.mu.Lock()
	defer o.mu.Unlock()
	r := o.rows[tok]
	delete(o.rows, tok)
	return r
}
