package idemkv

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"
)

// The model restates the rules for one key, without package idem, in ticks of a second.
const (
	modelLease     = 2
	modelRetention = 3
)

type verb uint8

const (
	verbClaim verb = iota
	verbUpdate
	verbGet
	verbErase
	verbTick
)

// A call's id is also what it stores: its request ID, checkpoint or result.
type call struct {
	verb       verb
	id, key    int
	payload    int // 0 is KeyOnly
	takeOver   bool
	longLived  bool
	kind       UpdateKind
	owner      int // the id of the claim whose token it uses
	checkpoint bool
}

type answer struct {
	err                         error // one of the package's, or context.Canceled
	state                       State
	attempt, result, checkpoint int
}

type modelKey struct {
	now                                         int
	state                                       State
	payload, owner, attempt, result, checkpoint int
	retention, deadline                         int // of the lease, or of a settled record
}

func (m modelKey) step(c call) (modelKey, answer) {
	if c.verb == verbTick {
		if m.now++; m.now >= m.deadline && m.state == StateInFlight {
			m.state = StateIndeterminate
		} else if m.now >= m.deadline && m.state.Settled() {
			m = modelKey{now: m.now}
		}
		return m, answer{}
	}
	if m.state == StateFree && c.verb != verbClaim {
		return m, answer{err: map[verb]error{verbUpdate: ErrStale, verbGet: ErrNotFound, verbErase: ErrNotFound}[c.verb]}
	}
	switch c.verb {
	case verbClaim:
		return m.claim(c)
	case verbUpdate:
		return m.update(c)
	case verbErase:
		if !m.state.Settled() {
			return m, answer{err: m.refusal(), state: m.state, attempt: m.attempt}
		}
		m.result, m.checkpoint = 0, 0
	}
	return m, m.show(nil)
}

func (m modelKey) show(err error) answer {
	return answer{err, m.state, m.attempt, m.result, m.checkpoint}
}

func (m modelKey) refusal() error {
	return map[State]error{StateInFlight: ErrInFlight, StateCompleted: ErrCompleted, StateFailed: ErrFailed, StateIndeterminate: ErrIndeterminate}[m.state]
}

func (m modelKey) claim(c call) (modelKey, answer) {
	switch {
	case m.state == StateFree:
		m.payload, m.retention = c.payload, modelRetention
	case c.payload != 0 && c.payload != m.payload:
		return m, answer{err: ErrConflict, state: m.state, attempt: m.attempt}
	case m.state != StateIndeterminate || !c.takeOver:
		return m, m.show(m.refusal())
	}
	if c.longLived {
		m.retention = 10 * modelRetention
	}
	m.state, m.owner, m.attempt, m.deadline = StateInFlight, c.id, m.attempt+1, m.now+modelLease
	return m, m.show(nil)
}

func (m modelKey) update(c call) (modelKey, answer) {
	settled := map[UpdateKind]State{Complete: StateCompleted, Fail: StateFailed}[c.kind]
	switch {
	case c.owner != m.owner, m.state.Settled() && m.state != settled:
		return m, answer{err: ErrStale}
	case m.state.Settled():
		return m, m.show(nil)
	}
	if c.checkpoint {
		m.checkpoint = c.id
	}
	switch {
	case settled != StateFree:
		m.state, m.result, m.deadline = settled, c.id, m.now+m.retention
	case c.kind == Renew:
		m.state, m.deadline = StateInFlight, m.now+modelLease
	case c.kind == Void, c.kind == Release && m.attempt == 1 && m.checkpoint == 0:
		return modelKey{now: m.now}, answer{}
	default:
		m.state = StateIndeterminate
	}
	return m, m.show(nil)
}

func modelOptions(opts Options) Options {
	opts.Lease, opts.Retention = modelLease*time.Second, modelRetention*time.Second
	return small(opts)
}

// perform makes a call on a real store. It returns a token for an acquired claim.
func perform(ctx context.Context, e *Engine, c call, tok Token) (answer, Token) {
	var rec Record
	var err error
	key, id := fmt.Sprint("key-", c.key), []byte(strconv.Itoa(c.id))
	switch c.verb {
	case verbClaim:
		req := Request{Scope: "merchant", Key: key, Fingerprint: KeyOnly, TakeOver: c.takeOver, RequestID: string(id)}
		if c.payload != 0 {
			req.Fingerprint = Fingerprint{byte(c.payload)}
		}
		if c.longLived {
			req.Retention = 10 * modelRetention * time.Second
		}
		var claim Claim
		claim, err = e.Claim(ctx, req)
		rec, tok = claim.Record, claim.Token
	case verbUpdate:
		u := Update{Kind: c.kind}
		if c.checkpoint {
			u.Checkpoint = id
		}
		if c.kind == Complete || c.kind == Fail {
			u.Result.Body = id
		}
		if rec, err = e.Update(ctx, tok, u); err != nil || rec.State == StateFree {
			rec = Record{}
		}
	case verbGet:
		rec, err = e.Get(ctx, "merchant", key)
	case verbErase:
		rec, err = e.Erase(ctx, "merchant", key, "")
	}
	for _, kind := range []error{ErrInFlight, ErrCompleted, ErrFailed, ErrIndeterminate, ErrConflict, ErrStale, ErrNotFound, context.Canceled} {
		if errors.Is(err, kind) {
			err = kind
		}
	}
	result, _ := strconv.Atoi(string(rec.Result.Body))
	checkpoint, _ := strconv.Atoi(string(rec.Checkpoint))
	return answer{err, rec.State, rec.Attempt, result, checkpoint}, tok
}

// A grant is an acquired claim, kept for later updates.
type grant struct {
	id, key int
	token   Token
}

// pickCall makes a call from three random bytes. Updates use one of the latest grants.
func pickCall(id int, choice [3]byte, keys int, grants []grant) (call, Token) {
	c := call{id: id, key: int(choice[1]) % keys}
	switch n := choice[0] % 16; {
	case n < 6 || n < 13 && len(grants) == 0:
		c.verb, c.takeOver, c.longLived = verbClaim, choice[2]&1 != 0, choice[2]&6 == 6
		c.payload = []int{1, 1, 1, 1, 1, 1, 2, 0}[choice[2]>>5]
	case n < 13:
		g := grants[len(grants)-1-int(choice[1])%min(len(grants), 3)]
		c.verb, c.key, c.owner, c.checkpoint = verbUpdate, g.key, g.id, choice[2]>>5 == 7
		c.kind = []UpdateKind{Renew, Complete, Complete, Fail, Release, Release, Abandon, Void}[choice[2]%8]
		return c, g.token
	case n < 15:
		c.verb = verbGet
	default:
		c.verb = verbErase
	}
	return c, Token{}
}
