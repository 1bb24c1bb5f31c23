package idem_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	. "github.com/idemkv/idemkv/idem" //nolint:revive // nearly every name in these tests is the package's

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// storetest has the histories that depend on a store. These are the rules of Step itself.

// An operation is the attempts on one key. It lists the effects that ran.
type operation struct {
	*testing.T
	store   Store
	req     Request
	attempt *Attempt
	mu      sync.Mutex
	effects []string
}

func newOperation(t *testing.T) *operation {
	o := &operation{T: t, store: newStore(t), req: request("k")}
	o.req.Resume = true
	return o
}

func (o *operation) try(fn func() error) error {
	_, _, err := Do(ctx, o.store, o.req, func(_ context.Context, a *Attempt) (Result, error) {
		o.attempt = a
		return Result{}, fn()
	})
	return err
}

// step takes a step that returns its own name and err.
func (o *operation) step(name string, err error, opts ...StepOption) error {
	value, err := Step(ctx, o.attempt, name, func(context.Context) (string, error) {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.effects = append(o.effects, name)
		return name, err
	}, opts...)
	if err == nil || errors.Is(err, ErrFailed) {
		assert.Equal(o, name, value)
	}
	return err
}

func (o *operation) want(state State, effects ...string) {
	o.Helper()
	rec, _ := o.store.Get(ctx, o.req.Scope, o.req.Key)
	assert.Equal(o, state.String(), rec.State.String())
	assert.Equal(o, effects, o.effects)
}

func (o *operation) find(u Update, opts ...ReconcileOption) error {
	rec, err := o.store.Get(ctx, o.req.Scope, o.req.Key)
	require.NoError(o, err)
	_, err = Resolve(ctx, o.store, rec, func(context.Context, Record) (Update, error) { return u, nil }, opts...)
	return err
}

func TestAnUnknownStepOverrulesTheFunction(t *testing.T) {
	for name, after := range map[string]func(*operation) error{
		"success":  func(*operation) error { return nil },
		"failure":  func(o *operation) error { return o.attempt.Fail(nil) },
		"release":  func(o *operation) error { return o.attempt.Release(nil) },
		"again":    func(o *operation) error { return o.step("charge", nil, SafeToRepeat()) },
		"fallback": func(o *operation) error { return o.step("charge elsewhere", nil) },
	} {
		t.Run(name, func(t *testing.T) {
			o := newOperation(t)
			for range 2 {
				err := o.try(func() error {
					assert.ErrorIs(t, o.step("charge", errProvider), ErrIndeterminate)
					return after(o)
				})
				assert.ErrorIs(t, err, ErrIndeterminate)
				assert.NotErrorIs(t, err, ErrFailed)
				o.want(StateIndeterminate, "charge")
				o.req.TakeOver = true
			}
		})
	}
}

func TestARecoveredPanicLeavesItsStepUnknown(t *testing.T) {
	o := newOperation(t)
	assert.ErrorIs(t, o.try(func() error {
		assert.Panics(t, func() { _, _ = Step(ctx, o.attempt, "charge", func(context.Context) (int, error) { panic("boom") }) })
		return o.step("post", nil)
	}), ErrIndeterminate)
	o.want(StateIndeterminate)
}

func TestSafeToRepeat(t *testing.T) {
	o := newOperation(t)
	assert.ErrorIs(t, o.try(func() error { return o.step("reserve", errProvider, SafeToRepeat()) }), ErrIndeterminate)
	assert.ErrorIs(t, o.try(func() error { return o.step("reserve", nil) }), ErrIndeterminate, "both runs must have the option")
	assert.ErrorIs(t, o.try(func() error {
		_ = o.step("reserve", o.attempt.Release(nil), SafeToRepeat())
		return nil
	}), ErrIndeterminate, "a release says nothing of the first run")
	require.NoError(t, o.try(func() error { return o.step("reserve", nil, SafeToRepeat()) }))
	o.want(StateCompleted, "reserve", "reserve", "reserve")
}

func TestAFailedStepIsReplayedToItsCompensation(t *testing.T) {
	const declined = Reason("declined")
	o := newOperation(t)
	saga := func(undoErr error) error {
		return o.try(func() error {
			require.NoError(t, o.step("reserve", nil))
			err := o.step("charge", o.attempt.Fail(declined))
			require.ErrorIs(t, err, declined)
			if undoErr := o.step("unreserve", undoErr, SafeToRepeat()); undoErr != nil {
				return undoErr
			}
			return err
		})
	}
	assert.ErrorIs(t, saga(errProvider), ErrIndeterminate)
	assert.ErrorIs(t, saga(nil), ErrFailed)
	o.want(StateFailed, "reserve", "charge", "unreserve", "unreserve")
}

func TestNoVerdictFreesACompletedStep(t *testing.T) {
	for _, verdict := range []func(*Attempt, error) error{(*Attempt).Release, (*Attempt).Void} {
		o := newOperation(t)
		assert.ErrorIs(t, o.try(func() error { return errors.Join(o.step("reserve", nil), errProvider) }), errProvider)
		for _, end := range []func() error{
			func() error { return verdict(o.attempt, errProvider) },
			func() error { return o.step("charge", verdict(o.attempt, errProvider)) },
		} {
			assert.ErrorIs(t, o.try(func() error { require.NoError(t, o.step("reserve", nil)); return end() }), errProvider)
		}
		require.NoError(t, o.try(func() error { return errors.Join(o.step("reserve", nil), o.step("charge", nil)) }))
		o.want(StateCompleted, "reserve", "charge", "charge")
	}
}

func TestANestedVerdictDoesNotSettleTheStepAroundIt(t *testing.T) {
	for _, verdict := range []func(*Attempt, error) error{(*Attempt).Release, (*Attempt).Fail} {
		o := newOperation(t)
		assert.ErrorIs(t, o.try(func() error {
			_, err := Step(ctx, o.attempt, "charge", func(context.Context) (int, error) { return 0, o.step("receipt", verdict(o.attempt, nil)) })
			return err
		}), ErrIndeterminate)
		o.want(StateIndeterminate, "receipt")
	}
}

func TestNoStepFollowsAReleasedOne(t *testing.T) {
	o := newOperation(t)
	payouts := func(first func(*Attempt, error) error) error {
		return o.try(func() error {
			return errors.Join(o.step("debit", nil), o.step("payout/1", first(o.attempt, nil)), o.step("payout/2", nil))
		})
	}
	assert.ErrorContains(t, payouts((*Attempt).Release), `"payout/2" waits for step "payout/1"`)
	require.NoError(t, payouts(func(*Attempt, error) error { return nil }))
	o.want(StateCompleted, "debit", "payout/1", "payout/1", "payout/2")
}

// afterDebit returns an operation that was interrupted between two steps.
func afterDebit(t *testing.T) *operation {
	o := newOperation(t)
	require.Error(t, o.try(func() error { return errors.Join(o.step("debit", nil), errProvider) }))
	return o
}

func TestAnAttemptThatLeavesOutAStepSettlesNothing(t *testing.T) {
	o := afterDebit(t)
	assert.ErrorIs(t, o.try(func() error { return o.attempt.Fail(Reason("no funds")) }), ErrIndeterminate)
	assert.ErrorIs(t, o.try(func() error { return nil }), ErrIndeterminate)
	before, _ := o.store.Get(ctx, o.req.Scope, o.req.Key)
	require.NoError(t, o.find(Update{Kind: Void}, QuietPeriod(0)))
	after, _ := o.store.Get(ctx, o.req.Scope, o.req.Key)
	assert.Equal(t, before.AttemptID(), after.AttemptID(), "there was nothing to void")
	require.NoError(t, o.find(Update{Kind: Complete, AllSteps: true}))
	o.want(StateCompleted, "debit")
}

func TestWhatMayHaveActedOutsideAStepEndsResuming(t *testing.T) {
	for _, act := range []func(*operation){
		func(o *operation) {
			require.NoError(t, o.find(Update{Kind: Abandon, Checkpoint: []byte("sent the credit")}))
		},
		func(o *operation) {
			rec, _ := o.store.Get(ctx, o.req.Scope, o.req.Key)
			assert.Panics(t, func() {
				_, _ = Resolve(ctx, o.store, rec, func(ctx context.Context, _ Record) (Update, error) {
					panic(fmt.Sprint(AttemptFrom(ctx).Checkpoint(ctx, []byte("sending the credit"))))
				})
			})
		},
		func(o *operation) {
			rec, _ := o.store.Get(ctx, o.req.Scope, o.req.Key)
			o.req.Resume, o.req.TakeOver, o.req.IfAttempt = false, true, rec.AttemptID()
			require.ErrorIs(t, o.try(func() error { return errProvider }), errProvider)
			o.req.Resume, o.req.TakeOver, o.req.IfAttempt = true, false, ""
		},
	} {
		o := afterDebit(t)
		act(o)
		assert.ErrorIs(t, o.try(func() error { return errors.Join(o.step("debit", nil), o.step("credit", nil)) }), ErrIndeterminate)
		o.want(StateIndeterminate, "debit")
	}
}

func TestATokenSettlesPastAnUnknownStepOnlyWithAllSteps(t *testing.T) {
	o := newOperation(t)
	require.NoError(t, o.try(func() error {
		_, err := Step(ctx, o.attempt, "post", func(ctx context.Context) (Record, error) {
			_, err := o.store.Update(ctx, o.attempt.Token(), Update{Kind: Complete})
			require.ErrorIs(t, err, ErrInvalid)
			return o.store.Update(ctx, o.attempt.Token(), Update{Kind: Complete, AllSteps: true})
		})
		return err
	}))
	o.want(StateCompleted)
	o.req.Fingerprint = KeyOnly
	assert.ErrorIs(t, o.try(nil), ErrInvalid)
}

func TestAReleasedStepDoesNotSpeakForACallOutsideIt(t *testing.T) {
	o := newOperation(t)
	o.req.Resume = false
	assert.ErrorIs(t, o.try(func() error {
		defer o.attempt.CountCall(1)
		return o.step("notify", o.attempt.Release(errProvider))
	}), errProvider)
	o.want(StateIndeterminate, "notify")
}

func TestStepNames(t *testing.T) {
	o := newOperation(t)
	_ = o.try(func() error {
		assert.ErrorIs(t, o.step("", nil), ErrInvalid)
		assert.ErrorIs(t, o.step("\xff", nil), ErrInvalid)
		assert.ErrorIs(t, o.step(strings.Repeat("n", MaxStepNameBytes+1), nil), ErrTooLarge)
		assert.NoError(t, o.step("charge", nil))
		assert.ErrorIs(t, o.step("charge", nil), ErrInvalid, "a loop's second item would be skipped")
		return errProvider
	})
	assert.ErrorIs(t, o.step("late", nil), ErrStale)
	assert.ErrorContains(t, o.try(func() error { return o.step("charge card", nil) }), "renamed")
	o.want(StateIndeterminate, "charge")
}

func TestConcurrentStepsResumeInAnyOrder(t *testing.T) {
	const n = 8
	o := newOperation(t)
	_ = o.try(func() error {
		var started, all sync.WaitGroup
		started.Add(n)
		for i := range n {
			all.Go(func() {
				_, err := Step(ctx, o.attempt, fmt.Sprint(i), func(context.Context) (string, error) {
					started.Done()
					started.Wait()
					return fmt.Sprint(i), nil
				})
				assert.NoError(t, err)
			})
		}
		all.Wait()
		return errProvider
	})
	require.NoError(t, o.try(func() (err error) {
		for i := n; i >= 0; i-- {
			err = errors.Join(err, o.step(fmt.Sprint(i), nil))
		}
		return err
	}))
	o.want(StateCompleted, fmt.Sprint(n))
}

func TestConcurrentStepsNeedNotOverlap(t *testing.T) {
	o := newOperation(t)
	_ = o.try(func() error { return errors.Join(o.step("b", nil, Concurrent()), errProvider) })
	require.NoError(t, o.try(func() error { return errors.Join(o.step("a", nil, Concurrent()), o.step("b", nil, Concurrent())) }))
	o.want(StateCompleted, "b", "a")
}

func TestOnlyTheLastThingDoneRefusesByStep(t *testing.T) {
	for _, next := range []func(*operation){
		func(o *operation) { require.NoError(t, o.step("other card", nil)) },
		func(o *operation) { o.attempt.CountCall(1) },
		func(o *operation) { require.NoError(t, o.attempt.Checkpoint(ctx, []byte("fallback"))) },
	} {
		o := newOperation(t)
		require.NoError(t, o.try(func() error {
			require.ErrorIs(t, o.step("card", o.attempt.Fail(nil)), ErrFailed)
			assert.True(t, o.attempt.RefusedByStep())
			next(o)
			assert.False(t, o.attempt.RefusedByStep())
			return nil
		}))
	}
}

// hookedStore passes each update through hook.
type hookedStore struct {
	Store
	hook func(send func() (Record, error)) (Record, error)
}

func (s hookedStore) Update(ctx context.Context, tok Token, u Update) (Record, error) {
	return s.hook(func() (Record, error) { return s.Store.Update(ctx, tok, u) })
}

func TestAnUpdateInDoubtRunsNoStepTwice(t *testing.T) {
	for _, arrives := range []bool{false, true} {
		for lost := range 5 {
			o, updates := newOperation(t), 0
			o.store = hookedStore{o.store, func(send func() (Record, error)) (Record, error) {
				if updates++; updates != lost+1 {
					return send()
				}
				if arrives {
					_, _ = send()
				}
				return Record{}, ErrUnavailable
			}}
			both := func() error {
				if err := o.step("charge", nil); err != nil {
					return err
				}
				return o.step("post", nil)
			}
			require.Error(t, o.try(both))
			if err := o.try(both); lost == 4 && !arrives {
				assert.ErrorIs(t, err, ErrInFlight, "until the lease runs out")
				o.want(StateInFlight, "charge", "post")
			} else {
				assert.NoError(t, err)
				o.want(StateCompleted, "charge", "post")
			}
		}
	}
}

func TestAStoreThatDropsStepsRunsNone(t *testing.T) {
	o := newOperation(t)
	o.store = hookedStore{o.store, func(send func() (Record, error)) (Record, error) {
		rec, err := send()
		rec.Steps = ""
		return rec, err
	}}
	assert.ErrorContains(t, o.try(func() error { return o.step("charge", nil) }), "does not keep steps")
	o.want(StateIndeterminate)
}

func TestAValueThatCannotBeStored(t *testing.T) {
	for _, value := range []any{strings.Repeat("x", MaxStepLogBytes), func() {}} {
		o := newOperation(t)
		assert.ErrorContains(t, o.try(func() error {
			_, err := Step(ctx, o.attempt, "charge", func(context.Context) (any, error) { return value, nil })
			assert.ErrorIs(t, err, ErrNotStored)
			return err
		}), `step "charge"`)
		assert.ErrorContains(t, o.try(func() error { return o.step("charge", nil) }), "it has no value")
		assert.ErrorIs(t, o.find(Update{Kind: Void, Step: "charge"}, QuietPeriod(0)), ErrInvalid)
		for _, corrected := range []string{`{"id":1}`, `"charge"`} {
			require.NoError(t, o.find(Update{Kind: Complete, Step: "charge", Result: Result{Body: []byte(corrected)}}))
		}
		require.NoError(t, o.try(func() error { return o.step("charge", nil) }))
		o.want(StateCompleted)
	}
}

func TestFindingsAboutAStep(t *testing.T) {
	o := newOperation(t)
	both := func(chargeErr error) error {
		return o.try(func() error { return errors.Join(o.step("reserve", nil), o.step("charge", chargeErr)) })
	}
	require.ErrorIs(t, both(errProvider), ErrIndeterminate)
	assert.ErrorIs(t, o.find(Update{Kind: Void, Step: "charge"}), ErrTooSoon)
	assert.ErrorIs(t, o.find(Update{Kind: Void, Step: "reserve"}, QuietPeriod(0)), ErrInvalid)
	assert.ErrorContains(t, o.find(Update{Kind: Fail, Step: "Charge"}), `the unknown ones are ["charge"]`)
	assert.ErrorIs(t, o.find(Update{Kind: Complete, Step: "charge"}), ErrInvalid, "it has no value")
	assert.ErrorContains(t, o.find(Update{Kind: Complete}), "AllSteps")
	assert.ErrorIs(t, both(nil), ErrIndeterminate)

	require.NoError(t, o.find(Update{Kind: Fail, Step: "charge", Result: Result{Body: []byte(`"charge"`)}}))
	assert.ErrorIs(t, o.try(func() error { require.NoError(t, o.step("reserve", nil)); return o.step("charge", nil) }), ErrFailed)
	o.want(StateFailed, "reserve", "charge")
}

func TestStepWithoutAKey(t *testing.T) {
	o := newOperation(t)
	assert.ErrorIs(t, o.step("charge", nil), ErrInvalid, "a step that is not stored would run again on a resume")
	for range 2 {
		o.attempt = AttemptFrom(WithoutKey(ctx))
		assert.NoError(t, o.step("charge", nil))
	}
	o.want(StateFree, "charge", "charge")
}

// What stores hold must stay readable.
func TestStoredFormOfSteps(t *testing.T) {
	const packed = `{"idemkv.steps":1,"resumable":true,"began":true,"steps":[{"name":"reserve","state":"completed","safeToRepeat":true,"value":"reserve"},` +
		`{"name":"charge","state":"failed","reason":"declined","value":"charge"},{"name":"undo","state":"indeterminate"}]}` + "\nnote"
	o := newOperation(t)
	_ = o.try(func() error {
		return errors.Join(o.attempt.Checkpoint(ctx, []byte("note")),
			o.step("reserve", nil, SafeToRepeat()), o.step("charge", o.attempt.Fail(Reason("declined"))), o.step("undo", errProvider))
	})
	rec, err := o.store.Get(ctx, o.req.Scope, o.req.Key)
	require.NoError(t, err)
	assert.Equal(t, packed, string((&Stored{Record: rec}).PackCheckpoint()))

	_, err = StepLog(`{"idemkv.steps":2,"steps":{}}`).All()
	assert.ErrorIs(t, err, ErrNewerFormat)
}

func FuzzPackCheckpoint(f *testing.F) {
	f.Add([]byte(`{"idemkv.steps":1}`+"\n"), true)
	f.Add([]byte(`{"idemkv.steps":1,"resumable":true}`+"\nx"), false)
	f.Add([]byte(`{"idemkv.notes":1,"restored":true}`+"\n"), false)
	f.Add([]byte(`{"idemkv.notes":1,"restored":true}`+"\nx"), false)
	f.Fuzz(func(t *testing.T, checkpoint []byte, hasSteps bool) {
		var want, got Stored
		if len(checkpoint)%2 == 0 {
			want.Restored, want.Resolution = hasSteps, Resolution{Actor: "ops", Reason: "two\nlines"}
		}
		if want.Checkpoint = append([]byte(nil), checkpoint...); hasSteps {
			want.Steps = `{"idemkv.steps":1,"steps":[{"name":"a","state":"failed"}]}`
		}
		got.UnpackCheckpoint(want.PackCheckpoint())
		require.Equal(t, want, got)
		if _, err := StepLog(checkpoint).All(); err != nil {
			require.True(t, errors.Is(err, ErrDamaged) || errors.Is(err, ErrNewerFormat), err)
		}
	})
}
