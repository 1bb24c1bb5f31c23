package peer

import (
	"context"
	"runtime"
	"sync"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/idemkv/idemkv"
	"github.com/idemkv/idemkv/internal/workload"
)

// A database is an embedded key-value store.
type database interface {
	// view calls use with the key's value, if it has one.
	view(key []byte, use func(value []byte)) error
	// commit writes the pairs and syncs them. It may reorder them, and is never
	// called concurrently.
	commit(pairs []pair) error
	Close() error
}

type pair struct{ key, value []byte }

// grouped is the Contender on a database. All writes that arrive during one commit
// share the next, so a lone caller waits for nobody and a crowd needs few syncs.
type grouped struct {
	db      database
	stripes [1 << 16]stripe

	committing sync.Mutex // taken before joining
	joining    sync.Mutex
	next       *group

	// Under committing: the callers that the last commit woke or kept waiting, and how long to wait for the next of them.
	expected int
	patience time.Duration
}

// A stripe is locked until a write to one of its keys is synced, since each of the
// databases would show the write to readers before that.
type stripe struct {
	sync.RWMutex
	claims uint64
}

type group struct {
	pairs     []pair
	committed chan struct{}
	err       error
}

func groupedStore(db database, module, dir string) *Store {
	g := &grouped{db: db}
	return &Store{Contender: g, Version: moduleVersion(module), DataDir: dir, Preload: g.preload}
}

func (g *grouped) Serve(_ context.Context, req idemkv.Request, result []byte) (workload.Outcome, []byte, error) {
	key := workload.Key(&req)
	s := &g.stripes[xxh3.Hash(key)%uint64(len(g.stripes))]
	if outcome, stored, err := g.claim(s, key, &req); outcome != workload.Won || err != nil {
		return outcome, stored, err
	}
	s.Lock()
	defer s.Unlock()
	return workload.Won, nil, g.write(pair{key, workload.CompletedValue(&req, result)})
}

func (g *grouped) claim(s *stripe, key []byte, req *idemkv.Request) (workload.Outcome, []byte, error) {
	s.RLock()
	claimsSeen := s.claims
	outcome, stored, err := g.look(key, req)
	s.RUnlock()
	if outcome != workload.Won || err != nil {
		return outcome, stored, err
	}

	s.Lock()
	defer s.Unlock()
	if s.claims != claimsSeen { // otherwise the first read still holds
		if outcome, stored, err = g.look(key, req); outcome != workload.Won || err != nil {
			return outcome, stored, err
		}
	}
	s.claims++
	return workload.Won, nil, g.write(pair{key, workload.ClaimedValue(req)})
}

// look answers Won if the key is free.
func (g *grouped) look(key []byte, req *idemkv.Request) (outcome workload.Outcome, stored []byte, refusal error) {
	outcome = workload.Won
	if err := g.db.view(key, func(value []byte) { outcome, stored, refusal = workload.Answer(req, value) }); err != nil {
		return 0, nil, err
	}
	return outcome, stored, refusal
}

// write returns once p is synced. The first to join a group commits it.
func (g *grouped) write(p pair) error {
	g.joining.Lock()
	leads := g.next == nil
	if leads {
		g.next = &group{committed: make(chan struct{})}
	}
	mine := g.next
	mine.pairs = append(mine.pairs, p)
	g.joining.Unlock()

	if leads {
		g.committing.Lock()
		g.awaitCallers()
		g.joining.Lock()
		g.next = nil
		g.joining.Unlock()
		began := time.Now()
		mine.err = g.db.commit(mine.pairs)
		g.patience, g.expected = time.Since(began)/32, len(mine.pairs)+g.joined()
		close(mine.committed)
		g.committing.Unlock()
	}
	<-mine.committed
	return mine.err
}

func (g *grouped) joined() int {
	g.joining.Lock()
	defer g.joining.Unlock()
	if g.next == nil {
		return 0
	}
	return len(g.next.pairs)
}

// awaitCallers lets those that the last commit woke join the next, as idemkv does.
func (g *grouped) awaitCallers() {
	runtime.Gosched()
	for size, arrived := g.joined(), time.Now(); size < g.expected && time.Since(arrived) <= g.patience; {
		runtime.Gosched()
		if now := g.joined(); now != size {
			size, arrived = now, time.Now()
		}
	}
}

func (g *grouped) preload(_ context.Context, completed Completed) error {
	const pairsPerCommit = 10_000 // within Badger's limit on a transaction
	var pairs []pair
	for req, result := range completed {
		if len(pairs) == pairsPerCommit {
			if err := g.db.commit(pairs); err != nil {
				return err
			}
			pairs = nil
		}
		pairs = append(pairs, pair{workload.Key(&req), workload.CompletedValue(&req, result)})
	}
	return g.db.commit(pairs)
}

func (g *grouped) Close() error { return g.db.Close() }
