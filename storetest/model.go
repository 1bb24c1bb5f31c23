package storetest

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/idemkv/idemkv/idem"
)

// A model is the rules over a map. The other tests check the rules; this one checks
// that a store loads and saves all that they return, in whatever order calls come.
type model struct {
	*fixture
	random  *rand.Rand
	rules   idem.Rules
	records map[string]*idem.Stored
	// tokens pairs the model's token with the store's, for the latest attempts on each key.
	tokens map[string][][2]idem.Token
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (m *model) agree(step int, want idem.Record, wantErr error, got idem.Record, err error) {
	m.t.Helper()
	m.Equal(wantErr == nil, err == nil, "step %d: want %v, got %v", step, wantErr, err)
	m.ErrorIs(err, wantErr, "step %d", step)
	m.same(want, got, "step %d", step)
}

func (m *model) claim(step int, key string) {
	unchanged := func(*idem.Request) {}
	req := request(key,
		pick[option](m.random, unchanged, unchanged, unchanged, otherPayload, keyOnly), pick[option](m.random, unchanged, takeOver),
		withID(pick(m.random, "", fmt.Sprint("req-", step))), withReference(pick(m.random, "", "a", "b")),
		withLease(pick(m.random, 0, time.Second)), retainedFor(pick(m.random, 0, time.Second)))
	next, wantErr := m.rules.Claim(m.records[key], &req, idem.NewFence(), m.now())
	claim, err := m.store.Claim(m.ctx, req)
	m.agree(step, next.Record, wantErr, claim.Record, err)
	if err == nil {
		latest := m.tokens[key][max(len(m.tokens[key])-1, 0):]
		m.records[key], m.tokens[key] = &next, append(latest, [2]idem.Token{next.Token(), claim.Token})
	}
}

func (m *model) update(step int, key string) {
	if len(m.tokens[key]) == 0 {
		return
	}
	tokens, u := pick(m.random, m.tokens[key]...), updateOf(pick(m.random, allKinds...), fmt.Sprint("step ", step))
	u.Checkpoint, u.Reference = pick(m.random, nil, nil, fmt.Append(nil, step)), pick(m.random, "", "", "c")
	next, changed, wantErr := m.rules.Update(m.records[key], tokens[0], &u, m.now())
	rec, err := m.store.Update(m.ctx, tokens[1], u)
	m.agree(step, next.Record, wantErr, rec, err)
	if changed {
		m.records[key] = &next
	}
}

func (m *model) get(step int, key string) {
	want, wantErr := idem.Record{}, idem.ErrNotFound
	if cur := m.records[key]; cur.Live(m.now()) {
		want, wantErr = cur.View(m.now()), nil
	}
	rec, err := m.store.Get(m.ctx, scope, key)
	m.agree(step, want, wantErr, rec, err)
}

var modelTests = []test{
	{"random calls get the answers of the rules", func(f *fixture) {
		f.reopenWith(Config{Retention: 5 * time.Second, Lease: 3 * time.Second, IndeterminateRetention: 10 * time.Second})
		m := model{
			fixture: f, random: rand.New(rand.NewPCG(3, 3)), records: map[string]*idem.Stored{}, tokens: map[string][][2]idem.Token{},
			rules: idem.Rules{Retention: f.config.Retention, Lease: f.config.Lease, IndeterminateRetention: f.config.IndeterminateRetention},
		}
		f.NoError(m.rules.Resolve())
		keys := numbered("k", 4)
		for step := range 2000 {
			pick(m.random, m.claim, m.update, m.update, m.get)(step, pick(m.random, keys...))
			f.advance(pick(m.random, 0, 0, 0, 0, time.Second))
			switch step % 400 {
			case 199:
				f.compactIfPossible()
			case 399:
				f.reopen()
			}
		}
	}},
}
