package storetest

import (
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idemkv/idemkv/idem"
)

const (
	scope     = "merchant-1"
	lease     = idem.DefaultLease
	retention = idem.DefaultRetention
	// tick is the finest step that a store must tell apart.
	tick = time.Microsecond
	// patience only ends a test that would otherwise hang.
	patience = time.Minute
	forever  = 24 * time.Hour
)

var epoch = time.Date(2031, time.March, 4, 5, 6, 7, 0, time.UTC)

// A fixture is one test's store, clock and events. Its assertions end the test,
// so only the test's own goroutine may make them.
type fixture struct {
	*require.Assertions
	t      *testing.T
	ctx    context.Context
	store  Store
	open   Opener
	config Config

	elapsed *atomic.Int64
	mu      sync.Mutex
	events  []idem.Event
}

func newFixture(t *testing.T, open Opener) *fixture { return newFixtureOn(t, new(atomic.Int64), open) }

// newFixtureOn returns a fixture whose clock can be another's too.
func newFixtureOn(t *testing.T, elapsed *atomic.Int64, open Opener) *fixture {
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	t.Cleanup(cancel)
	f := &fixture{Assertions: require.New(t), t: t, ctx: ctx, open: open, elapsed: elapsed}
	f.reopenWith(Config{})
	t.Cleanup(func() { f.NoError(f.store.Close()) })
	return f
}

func (f *fixture) reopen() { f.reopenWith(f.config) }

func (f *fixture) reopenWith(config Config) {
	if f.store != nil {
		f.NoError(f.store.Close())
	}
	config.Now, config.Observer = f.now, f.observe
	store, err := f.open(config)
	f.NoError(err)
	f.store, f.config = store, config
}

// beforeAndAfterReopen runs a check that changes nothing twice.
func (f *fixture) beforeAndAfterReopen(check func()) {
	check()
	f.reopen()
	check()
}

// as returns the store as one of the optional interfaces, or skips the test.
func as[T any](f *fixture) T {
	store, ok := f.store.(T)
	if !ok {
		f.t.Skipf("%T does not implement this optional interface", f.store)
	}
	return store
}

func (f *fixture) now() time.Time          { return epoch.Add(time.Duration(f.elapsed.Load())) }
func (f *fixture) advance(d time.Duration) { f.elapsed.Add(int64(d)) }

func (f *fixture) observe(ev idem.Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.events = append(f.events, ev)
}

func (f *fixture) takeEvents() []idem.Event {
	f.mu.Lock()
	defer f.mu.Unlock()
	events := f.events
	f.events = nil
	return events
}

func (f *fixture) acquire(key string, options ...option) idem.Claim {
	f.t.Helper()
	claim, err := f.store.Claim(f.ctx, request(key, options...))
	f.NoError(err, "claim of %q", key)
	f.False(claim.Token.IsZero())
	return claim
}

func (f *fixture) refused(want error, key string, options ...option) idem.Record {
	f.t.Helper()
	claim, err := f.store.Claim(f.ctx, request(key, options...))
	f.ErrorIs(err, want, "claim of %q", key)
	f.True(claim.Token.IsZero(), "a refusal has a token")
	return claim.Record
}

func (f *fixture) update(claim idem.Claim, u idem.Update) idem.Record {
	f.t.Helper()
	rec, err := f.store.Update(f.ctx, claim.Token, u)
	f.NoError(err, "%s of %q", u.Kind, claim.Record.Key)
	return rec
}

func (f *fixture) report(claim idem.Claim, kind idem.UpdateKind) idem.Record {
	f.t.Helper()
	return f.update(claim, updateOf(kind, claim.Record.Key))
}

// put claims a key and reports on it.
func (f *fixture) put(key string, kind idem.UpdateKind, options ...option) idem.Claim {
	f.t.Helper()
	claim := f.acquire(key, options...)
	f.report(claim, kind)
	return claim
}

// putAll completes many keys.
func (f *fixture) putAll(keys []string, options ...option) {
	f.t.Helper()
	const callers = 32
	errs := make([]error, callers)
	together(callers, func(caller int) {
		for i := caller; i < len(keys) && errs[caller] == nil; i += callers {
			_, _, errs[caller] = idem.Do(f.ctx, f.store, request(keys[i], options...), returning(resultOf(keys[i])))
		}
	})
	f.Equal(make([]error, callers), errs)
}

func returning(res idem.Result) func(context.Context, *idem.Attempt) (idem.Result, error) {
	return func(context.Context, *idem.Attempt) (idem.Result, error) { return res, nil }
}

func (f *fixture) get(key string) idem.Record {
	f.t.Helper()
	rec, err := f.store.Get(f.ctx, scope, key)
	f.NoError(err, "Get of %q", key)
	return rec
}

func (f *fixture) cancelled() context.Context {
	ctx, cancel := context.WithCancel(f.ctx)
	cancel()
	return ctx
}

// eventually polls on the test's own goroutine, so that condition can assert.
func (f *fixture) eventually(what string, condition func() bool) {
	f.t.Helper()
	for start := time.Now(); !condition(); time.Sleep(time.Millisecond) {
		f.Less(time.Since(start), patience, "waiting until %s", what)
	}
}

// together runs work on n goroutines that start at once.
func together(n int, work func(i int)) {
	var all sync.WaitGroup
	start := make(chan struct{})
	for i := range n {
		all.Go(func() {
			<-start
			work(i)
		})
	}
	close(start)
	all.Wait()
}

func (f *fixture) inState(want idem.State, key string) {
	f.t.Helper()
	rec, err := f.store.Get(f.ctx, scope, key)
	if want == idem.StateFree {
		f.ErrorIs(err, idem.ErrNotFound, "Get of %q", key)
		return
	}
	f.NoError(err, "Get of %q", key)
	f.Equal(want.String(), rec.State.String(), "state of %q", key)
}

// stale checks that a token can change nothing.
func (f *fixture) stale(claim idem.Claim) {
	f.t.Helper()
	before, beforeErr := f.store.Get(f.ctx, claim.Record.Scope, claim.Record.Key)
	for _, kind := range allKinds {
		rec, err := f.store.Update(f.ctx, claim.Token, updateOf(kind, "a late owner"))
		f.ErrorIs(err, idem.ErrStale, kind)
		f.NotErrorIs(err, idem.ErrSettled, kind)
		f.Empty(rec.Result.Body, "a stale token sees a result")
	}
	after, afterErr := f.store.Get(f.ctx, claim.Record.Scope, claim.Record.Key)
	f.Equal(beforeErr == nil, afterErr == nil)
	f.same(before, after)
}

// same compares records without regard to time zones, or to nil against empty.
func (f *fixture) same(want, got idem.Record, msgAndArgs ...any) {
	f.t.Helper()
	f.Equal(canonical(want), canonical(got), msgAndArgs...)
}

func (f *fixture) sameResult(want, got idem.Result) {
	f.t.Helper()
	f.same(idem.Record{Result: want}, idem.Record{Result: got})
}

func (f *fixture) sameTime(want, got time.Time) {
	f.t.Helper()
	f.Equal(want.UTC(), got.UTC())
}

func canonical(rec idem.Record) idem.Record {
	for _, t := range []*time.Time{&rec.CreatedAt, &rec.UpdatedAt, &rec.LeaseUntil, &rec.ExpiresAt} {
		*t = t.UTC()
	}
	rec.Result.Body, rec.Checkpoint = append([]byte(nil), rec.Result.Body...), append([]byte(nil), rec.Checkpoint...)
	rec.RequestIDs = append([]string(nil), rec.RequestIDs...)
	return rec
}

func (f *fixture) collect(records iter.Seq2[idem.Record, error]) (all []idem.Record) {
	f.t.Helper()
	for rec, err := range records {
		f.NoError(err)
		all = append(all, rec)
	}
	return all
}

func (f *fixture) yields(records iter.Seq2[idem.Record, error], keys ...string) {
	f.t.Helper()
	var got []string
	for _, rec := range f.collect(records) {
		got = append(got, rec.Key)
	}
	f.Equal(slices.Sorted(slices.Values(keys)), slices.Sorted(slices.Values(got)))
}
