package storetest

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/memstore"
)

// Each test of Copy runs twice, with the store under test as the source and as the destination.
var copyTests = slices.Concat(
	bothWays("keeps every field and token", copyKeepsRecords),
	bothWays("a live pass leaves open records to the final one", copyInTwoPasses),
	bothWays("keeps what is newer in the destination", copyKeepsNewer),
	bothWays("follows take-overs in the source", copyFollowsTakeOvers),
	bothWays("reports conflicts until they are gone", copyReportsConflicts),
	bothWays("goes on after an interruption", copyResumes),
	bothWays("refuses a source that is in use", copyNoticesWrites),
	bothWays("notices a record that is settled at the last moment", copyNoticesALateCompletion),
	bothWays("passes on what a third store has added", copyPassesOnImports),
	bothWays("takes diverging take-overs for a conflict", copyReportsDivergence),
	[]test{{"does not open for a service before the final pass", copyKeepsAServiceOut}},
	[]test{{"refuses to copy a store to itself", func(f *fixture) {
		store := f.portable()
		_, err := idem.Copy(f.ctx, store, store, idem.CopyOptions{})
		f.ErrorIs(err, idem.ErrInvalid)
	}}},
)

// A move is two stores on one clock.
type move struct{ from, to *fixture }

func bothWays(name string, run func(move)) []test {
	return []test{
		{name + ", from it", func(f *fixture) { run(move{f, f.another()}) }},
		{name + ", to it", func(f *fixture) { run(move{f.another(), f}) }},
	}
}

// portable skips the test unless the store can be copied. One on package driver has the methods whatever its backend.
func (f *fixture) portable() idem.Portable {
	store := as[idem.Portable](f)
	if _, err := store.Mark(f.ctx, false); errors.Is(err, errors.ErrUnsupported) {
		f.t.Skip(err)
	}
	return store
}

// another returns a memstore on f's clock.
func (f *fixture) another() *fixture {
	f.portable()
	var first *memstore.Store
	return newFixtureOn(f.t, f.elapsed, func(c Config) (_ Store, err error) {
		if first == nil {
			first, err = memstore.New(c)
			return first, err
		}
		return first.Reopen(c)
	})
}

// unshared spares each final pass the second in which it watches for other processes.
type unshared struct{ idem.Exporter }

func (u unshared) Mark(ctx context.Context, track bool) (idem.Mark, error) {
	mark, err := u.Exporter.Mark(ctx, track)
	mark.Shared = false
	return mark, err
}

func (m move) try(ctx context.Context, opts idem.CopyOptions) (idem.CopyReport, error) {
	m.from.advance(tick)
	return idem.Copy(ctx, as[idem.Portable](m.to), unshared{as[idem.Portable](m.from)}, opts)
}

func (m move) pass(opts idem.CopyOptions) idem.CopyReport {
	m.from.t.Helper()
	report, err := m.try(m.from.ctx, opts)
	m.from.NoError(err)
	return report
}

func (m move) agreeOn(keys ...string) {
	m.from.t.Helper()
	for _, key := range keys {
		m.from.same(m.from.get(key), m.to.get(key), key)
	}
}

// age takes the records so far past any margin that a store keeps around a mark.
func (m move) age() { m.from.advance(10 * time.Minute) }

func copyKeepsRecords(m move) {
	f := m.from
	f.put("expired", idem.Complete, retainedFor(time.Second))
	f.put("\x00\xff", idem.Complete, withID("\xfe"), keyOnly, retainedFor(2*forever))
	f.put("resolved", idem.Abandon, withID("first"))
	f.put("resolved", idem.Abandon, withID("second"), takeOver)
	m.resolve(f, "resolved", idem.Fail)
	_, _, err := idem.Do(f.ctx, f.store, request("steps", func(req *idem.Request) { req.Resume = true }), func(ctx context.Context, a *idem.Attempt) (idem.Result, error) {
		_, err := idem.Step(ctx, a, "reserve", func(context.Context) (int, error) { return 7, nil })
		return idem.Result{}, errors.Join(err, errors.New("interrupted"))
	})
	f.Error(err)
	claims := f.arrange()
	keys := []string{"\x00\xff", "resolved", "steps"}
	for key := range claims {
		keys = append(keys, key)
	}

	report := m.pass(idem.CopyOptions{})
	f.Equal(idem.CopyReport{Copied: 8, Same: 8, Open: 4, LastRound: report.LastRound}, report)
	m.to.beforeAndAfterReopen(func() {
		m.agreeOn(keys...)
		m.to.inState(idem.StateFree, "expired")
		horizon, err := as[idem.Operable](m.to).Horizon(f.ctx)
		f.NoError(err)
		f.sameTime(f.now(), horizon.Since)
	})
	m.to.yields(as[idem.Finder](m.to).Find(f.ctx, idem.Query{RequestID: "second"}), "resolved")
	f.Zero(m.pass(idem.CopyOptions{Full: true}).Copied)

	m.to.report(claims["in-flight"], idem.Complete)
	m.to.report(claims["lapsed"], idem.Fail)
	m.to.refused(idem.ErrConflict, "completed", otherPayload)
	f.advance(retention)
	m.to.inState(idem.StateFree, "completed")
	m.to.refused(idem.ErrCompleted, "\x00\xff", keyOnly)
}

func (move) resolve(f *fixture, key string, kind idem.UpdateKind) {
	f.t.Helper()
	f.advance(time.Millisecond)
	_, err := idem.Resolve(f.ctx, f.store, f.get(key), func(context.Context, idem.Record) (idem.Update, error) {
		u := updateOf(kind, key)
		u.Actor, u.Reason = "on-call", "asked the bank"
		return u, nil
	}, idem.QuietPeriod(0))
	f.NoError(err)
}

func copyInTwoPasses(m move) {
	f := m.from
	f.putAll(numbered("old-", 50))
	f.put("reused", idem.Complete, retainedFor(time.Hour))
	released, completed := f.acquire("released"), f.acquire("completed")
	m.age()
	f.EqualValues(51, m.pass(idem.CopyOptions{Live: true}).Copied)
	m.to.inState(idem.StateFree, "released")

	f.advance(time.Hour)
	f.report(released, idem.Release)
	f.report(completed, idem.Complete)
	f.put("reused", idem.Fail, otherPayload)
	f.put("short", idem.Complete, retainedFor(time.Minute))
	f.acquire("in-flight")
	_, err := as[idem.Operable](f).Erase(f.ctx, scope, "old-7", "asked to")
	f.NoError(err)
	f.reopen()
	m.to.reopenWith(Config{Tool: true})

	report := m.pass(idem.CopyOptions{})
	f.EqualValues(5, report.Copied)
	f.Less(report.Same, int64(10), "the second pass reads only the changes")
	m.agreeOn("completed", "reused", "short", "in-flight", "old-7", "old-8")
	m.to.inState(idem.StateFree, "released")
}

func copyKeepsNewer(m move) {
	f := m.from
	settled, renewed := f.acquire("settled"), f.acquire("renewed")
	f.put("resolved", idem.Abandon)
	f.put("voided", idem.Abandon)
	f.put("erased", idem.Complete)
	m.pass(idem.CopyOptions{})

	f.advance(time.Second)
	m.to.report(settled, idem.Complete)
	m.to.update(renewed, idem.Update{Kind: idem.Renew, Checkpoint: []byte("later")})
	m.resolve(m.to, "resolved", idem.Complete)
	m.resolve(m.to, "voided", idem.Void)
	_, err := as[idem.Operable](m.to).Erase(f.ctx, scope, "erased", "asked to")
	f.NoError(err)
	before := m.to.collect(as[idem.Finder](m.to).Find(f.ctx, idem.Query{WithResults: true}))

	report := m.pass(idem.CopyOptions{Full: true})
	f.Equal(idem.CopyReport{Newer: 5, Open: 4, LastRound: report.LastRound}, report)
	m.to.inState(idem.StateFree, "voided")

	f.acquire("new") // now the open records are offered again
	m.pass(idem.CopyOptions{})
	for _, rec := range before {
		f.same(rec, m.to.get(rec.Key))
	}
}

func copyFollowsTakeOvers(m move) {
	f := m.from
	renewed := f.acquire("renewed")
	f.put("resolved", idem.Abandon)
	fenced := f.put("taken", idem.Abandon)
	m.pass(idem.CopyOptions{})

	f.advance(time.Second)
	f.update(renewed, idem.Update{Kind: idem.Renew, Checkpoint: []byte("later")})
	m.resolve(f, "resolved", idem.Complete)
	owner := f.acquire("taken", takeOver)
	f.EqualValues(3, m.pass(idem.CopyOptions{}).Copied)
	m.agreeOn("renewed", "resolved", "taken")
	m.to.stale(fenced)
	m.to.report(owner, idem.Complete)
}

func copyReportsConflicts(m move) {
	f := m.from
	f.put("resolved twice", idem.Abandon)
	split := f.acquire("settled both ways")
	m.pass(idem.CopyOptions{})
	m.resolve(f, "resolved twice", idem.Complete)
	m.resolve(m.to, "resolved twice", idem.Fail)
	f.report(split, idem.Complete)
	m.to.report(split, idem.Fail)
	m.to.put("run twice", idem.Complete)
	m.to.put("unknown there", idem.Abandon)
	f.advance(time.Second)
	f.put("run twice", idem.Complete)
	f.put("unknown there", idem.Complete)
	f.put("other", idem.Complete)
	before := m.to.collect(as[idem.Finder](m.to).Find(f.ctx, idem.Query{WithResults: true}))
	m.age()

	report, err := m.try(f.ctx, idem.CopyOptions{Live: true})
	f.ErrorIs(err, idem.ErrConflict)
	var want []idem.Identity
	for _, rec := range before {
		want = append(want, idem.Identity{Scope: scope, Key: rec.Key})
		f.same(rec, m.to.get(rec.Key))
		f.NotContains(err.Error(), rec.Key)
	}
	f.ElementsMatch(want, report.Conflicting)
	f.EqualValues(4, report.Conflicts)
	m.agreeOn("other")

	_, err = m.try(f.ctx, idem.CopyOptions{})
	f.ErrorIs(err, idem.ErrConflict, "a pass that does not reach them")
	f.advance(retention)
	m.pass(idem.CopyOptions{Full: true})
	m.pass(idem.CopyOptions{})
}

func copyResumes(m move) {
	f, keys := m.from, numbered("key-", 1500)
	f.putAll(keys)
	m.age()
	for _, whileComparing := range []bool{false, true} {
		ctx, interrupt := context.WithCancel(f.ctx)
		_, err := m.try(ctx, idem.CopyOptions{Live: true, Progress: func(p idem.CopyProgress) {
			if p.Comparing == whileComparing {
				interrupt()
			}
		}})
		interrupt()
		f.ErrorIs(err, context.Canceled)
		keys = append(keys, "after "+keys[len(keys)-1])
		f.put(keys[len(keys)-1], idem.Complete)
	}
	m.pass(idem.CopyOptions{})
	m.to.yields(as[idem.Finder](m.to).Find(f.ctx, idem.Query{}), keys...)
}

func copyNoticesWrites(m move) {
	f := m.from
	f.put("old", idem.Complete)
	m.age()
	var late idem.Claim
	_, err := m.try(f.ctx, idem.CopyOptions{Progress: func(idem.CopyProgress) {
		if late.Token.IsZero() {
			f.advance(time.Second)
			late = f.acquire("late")
		}
	}})
	f.ErrorIs(err, idem.ErrInUse)
	m.to.inState(idem.StateFree, "late")

	f.report(late, idem.Complete)
	m.pass(idem.CopyOptions{})
	m.agreeOn("old", "late")
}

// beforeOpen calls a function before each export of the open records.
type beforeOpen struct {
	idem.Exporter
	call func()
}

func (b beforeOpen) Export(ctx context.Context, span idem.Span) iter.Seq2[idem.Page, error] {
	if span.Open {
		b.call()
	}
	return b.Exporter.Export(ctx, span)
}

func copyNoticesALateCompletion(m move) {
	f := m.from
	owner, exports := f.acquire("slow"), 0
	m.age()
	_, err := idem.Copy(f.ctx, as[idem.Portable](m.to), beforeOpen{unshared{as[idem.Portable](f)}, func() {
		if exports++; exports == 2 {
			_, _ = f.store.Update(f.ctx, owner.Token, updateOf(idem.Complete, "slow")) // the pass below shows whether it worked
		}
	}}, idem.CopyOptions{})
	f.ErrorIs(err, idem.ErrInUse)
	m.pass(idem.CopyOptions{})
	m.to.inState(idem.StateCompleted, "slow")
}

func copyPassesOnImports(m move) {
	f, third := m.from, m.from.another()
	f.putAll(numbered("own-", 1100)) // more than the sample that a pass compares first
	f.advance(time.Second)
	third.put("zzz", idem.Complete)
	m.age()
	m.pass(idem.CopyOptions{Live: true})
	move{third, f}.pass(idem.CopyOptions{})
	m.pass(idem.CopyOptions{})
	m.agreeOn("zzz")
}

func copyReportsDivergence(m move) {
	f := m.from
	f.put("key", idem.Abandon)
	owner := f.acquire("went on")
	m.pass(idem.CopyOptions{})
	for _, side := range []*fixture{m.to, f, f} {
		f.advance(time.Second)
		side.put("key", idem.Abandon, takeOver)
	}
	m.to.update(owner, idem.Update{Kind: idem.Abandon, Checkpoint: []byte("charged")})
	f.advance(lease)
	f.put("went on", idem.Fail, takeOver)
	held := m.to.get("key")
	report, err := m.try(f.ctx, idem.CopyOptions{})
	f.ErrorIs(err, idem.ErrConflict)
	f.EqualValues(2, report.Conflicts)
	_, err = m.try(f.ctx, idem.CopyOptions{Full: true})
	f.ErrorIs(err, idem.ErrConflict)
	f.same(held, m.to.get("key"))
}

// refusesAService leaves the store open as a tool.
func (f *fixture) refusesAService() {
	f.t.Helper()
	f.NoError(f.store.Close())
	_, err := f.open(Config{Now: f.now})
	f.ErrorIs(err, idem.ErrPartialCopy)
	f.reopenWith(Config{Tool: true})
}

// untrackable fails a live pass at its start.
type untrackable struct{ idem.Exporter }

func (u untrackable) Mark(ctx context.Context, track bool) (idem.Mark, error) {
	if track {
		return idem.Mark{}, idem.ErrUnavailable
	}
	return u.Exporter.Mark(ctx, false)
}

func copyKeepsAServiceOut(f *fixture) {
	first, second, lost := move{f.another(), f}, move{f.another(), f}, move{f.another(), f}
	first.from.put("first", idem.Complete)
	_, err := idem.Copy(f.ctx, f.portable(), untrackable{first.from.portable()}, idem.CopyOptions{Live: true})
	f.ErrorIs(err, idem.ErrUnavailable)
	f.refusesAService()
	first.pass(idem.CopyOptions{Live: true})
	f.refusesAService()
	_, err = idem.Copy(f.ctx, f.another().portable(), f.portable(), idem.CopyOptions{})
	f.ErrorIs(err, idem.ErrPartialCopy, "a copy of it would seem whole")

	second.pass(idem.CopyOptions{Live: true})
	first.pass(idem.CopyOptions{})
	f.refusesAService()

	lost.pass(idem.CopyOptions{Live: true})
	second.pass(idem.CopyOptions{})
	f.refusesAService()
	f.NoError(idem.AcceptPartialCopy(f.ctx, f.portable()))
	f.reopenWith(Config{})

	first.pass(idem.CopyOptions{Live: true}) // to a store that is in use
	f.reopen()
	f.refused(idem.ErrCompleted, "first")
}
