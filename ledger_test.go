package idemkv

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// A ledger drives a store until it fails, and knows what must be there when it
// has healed or is opened again: for each key, what was last acknowledged or shown, or else a
// write that was under way.
type ledger struct {
	t         *testing.T
	time      fakeClock
	keys      [48]ledgerKey
	ids       atomic.Int64
	acks      atomic.Int64
	withHoles int         // how many of its lives began with a hole in the log
	failure   func(error) // is given each error that is not an answer of the rules
	// mend, unless nil, removes the cause of any failure so far. It reports false if that is for good.
	mend       func() bool
	recoveries uint64
}

type ledgerKey struct {
	known   string // a description; empty for no record
	pending []string
	expires time.Time // the earliest at which a settled description may go
	token   Token
}

func (l *ledger) options(opts Options) Options {
	opts.Now, opts.Lease = l.time.Now, time.Second
	opts.tuning.patience, opts.tuning.healSpeedup = -1, 100
	return small(opts)
}

func (l *ledger) request(k int) Request {
	req := request(fmt.Sprint("key-", k))
	req.RequestID, req.Retention = fmt.Sprint(l.ids.Add(1)), 2*time.Second
	if k%4 == 0 {
		req.Retention = 15 * time.Second
	}
	return req
}

func describeOpen(requestID string, checkpoint []byte) string {
	return fmt.Sprintf("open %s %s", requestID, checkpoint)
}

func describeRecord(rec Record) string {
	switch {
	case rec.State == StateFree:
		return ""
	case rec.State.Settled():
		return "done " + string(rec.Result.Body)
	}
	return describeOpen(rec.RequestID(), rec.Checkpoint)
}

// audit checks every key. What it sees is acknowledged from then on.
func (l *ledger) audit(e *Engine) (ok bool) {
	for k := range l.keys {
		key := &l.keys[k]
		rec, err := e.Get(ctx, "merchant", fmt.Sprint("key-", k))
		if err != nil && !errors.Is(err, ErrNotFound) {
			l.failure(err)
			return false
		}
		allowed := append([]string{key.known}, key.pending...)
		if !key.expires.IsZero() && !l.time.Now().Before(key.expires) {
			allowed = append(allowed, "")
		}
		if !assert.Contains(l.t, allowed, describeRecord(rec), "key %d", k) {
			return false
		}
		if key.known != describeRecord(rec) && !rec.State.Settled() {
			key.token = Token{} // perhaps of an attempt that was never acknowledged
		}
		key.known, key.pending, key.expires = describeRecord(rec), nil, rec.ExpiresAt
	}
	return true
}

// work runs writers and compactions for some steps, or until the store fails.
func (l *ledger) work(e *Engine, random *rand.Rand, steps int) {
	const writers = 4
	var group sync.WaitGroup
	for w := range writers {
		random := rand.New(rand.NewPCG(random.Uint64(), 0))
		group.Go(func() {
			var err error
			for i := 0; i < steps && err == nil; i++ {
				err = l.advance(e, w+writers*random.IntN(len(l.keys)/writers), random)
			}
			if err != nil {
				l.failure(err)
			}
		})
	}
	thorough := random.IntN(3) == 0
	group.Go(func() {
		if err := errors.Join(e.compact(ctx, false), e.compact(ctx, thorough)); err != nil {
			l.failure(err)
		}
	})
	group.Go(func() { _ = e.tendIndex(ctx) }) // a failure costs only memory
	group.Wait()
}

// advance takes a key one step on.
func (l *ledger) advance(e *Engine, k int, random *rand.Rand) error {
	key := &l.keys[k]
	switch {
	case strings.HasPrefix(key.known, "done"):
		claim, err := e.Claim(ctx, l.request(k))
		if err == nil || errors.Is(err, ErrCompleted) {
			assert.Equal(l.t, key.known, describeRecord(claim.Record), "key %d would run twice", k)
			return nil
		}
		return err
	case key.token.IsZero() || key.known == "":
		return l.claim(e, k)
	}

	attempt, id := strings.Fields(key.known)[1], fmt.Sprint(l.ids.Add(1))
	body := id + strings.Repeat(".", random.IntN(200))
	if random.IntN(32) == 0 { // fills a frame, so that some batches have several
		body += strings.Repeat(".", 8000)
	}
	u, next := Update{Kind: Complete, Result: Result{Body: []byte(body)}}, "done "+body
	switch random.IntN(5) {
	case 0:
		u, next = Update{Kind: Void}, ""
	case 1:
		u, next = Update{Kind: Renew, Checkpoint: []byte(id)}, describeOpen(attempt, []byte(id))
	default:
		key.expires = l.time.Now().Add(l.request(k).Retention)
	}
	key.pending = []string{next}

	// Whatever a reader is shown meanwhile counts as acknowledged too.
	shown := make(chan bool)
	go func() {
		rec, err := e.Get(ctx, "merchant", key.token.Key())
		shown <- (err == nil || errors.Is(err, ErrNotFound)) && describeRecord(rec) == next
	}()
	_, err := e.Update(ctx, key.token, u)
	if <-shown || err == nil {
		key.known, key.pending = next, nil
		l.acks.Add(1)
	}
	return err
}

// claim has two callers race for a key that is free, or whose owner is unknown.
func (l *ledger) claim(e *Engine, k int) error {
	key := &l.keys[k]
	var checkpoint []byte
	if fields := strings.Fields(key.known); len(fields) == 3 {
		checkpoint = []byte(fields[2])
	}
	var answers [2]ClaimAnswer
	var racers sync.WaitGroup
	for i := range answers {
		req := l.request(k)
		req.TakeOver = key.known != ""
		key.pending = append(key.pending, describeOpen(req.RequestID, checkpoint))
		racers.Go(func() { answers[i].Claim, answers[i].Err = e.Claim(ctx, req) })
	}
	racers.Wait()
	assert.False(l.t, answers[0].Err == nil && answers[1].Err == nil, "key %d has two owners", k)
	var err error
	for _, a := range answers {
		if a.Err == nil {
			key.known, key.pending, key.token, key.expires = describeRecord(a.Record), nil, a.Token, time.Time{}
			l.acks.Add(1)
		} else if !errors.Is(a.Err, ErrInFlight) {
			err = a.Err
		}
	}
	return err
}

// auditOnceHealed requires the same engine to work again once its faults are mended.
func (l *ledger) auditOnceHealed(e *Engine) bool {
	if l.mend == nil {
		return l.audit(e)
	}
	for deadline := time.Now().Add(time.Minute); l.mend() && !l.t.Failed(); time.Sleep(50 * time.Microsecond) {
		err := e.Ready()
		if err == nil && l.audit(e) {
			return true
		}
		assert.True(l.t, time.Now().Before(deadline), "the store does not heal: %v", err)
	}
	return false
}

// life opens the store, audits it, works on it for three seconds of its clock, and closes it.
func (l *ledger) life(dir string, opts Options, random *rand.Rand, steps int) {
	e, err := Open(dir, l.options(opts))
	if err != nil {
		l.failure(err)
		return
	}
	if hasHole(e) {
		l.withHoles++
	}
	for second := 0; l.auditOnceHealed(e) && second < 3; second++ {
		l.work(e, random, steps)
		l.time.Advance(time.Second)
	}
	l.recoveries += e.recoveries.Load()
	if err := e.Close(); err != nil {
		l.failure(err)
	}
}
