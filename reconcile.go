package idemkv

import (
	"context"
	"errors"
	"fmt"
)

// An Investigator finds out what really became of an indeterminate record, which
// it is given after the take-over, with the last checkpoint. It answers with an
// Update of the kind Complete, Fail or Void. The zero Update, Abandon or an error
// leaves the record indeterminate. Its context ends if ownership is lost.
//
// The take-over fences the last owner out of the store, not out of the world.
// Void only if a request that it has already sent can no longer take effect. If
// rec.Restored is set, a missing checkpoint does not prove that a step was not taken.
type Investigator func(ctx context.Context, rec Record) (Update, error)

// Resolve takes over the attempt that rec shows, asks investigate, and stores the
// answer. It returns the record's new state. If the record has moved on since rec
// was read, Resolve changes nothing and returns ErrStale.
func Resolve(ctx context.Context, s Store, rec Record, investigate Investigator) (State, error) {
	claim, err := s.Claim(ctx, Request{
		Scope: rec.Scope, Key: rec.Key, Operation: rec.Operation, Fingerprint: rec.Fingerprint,
		TakeOver: true, IfAttempt: rec.AttemptID(),
	})
	if err != nil {
		return claim.Record.State, err
	}
	a, err := startAttempt(ctx, s, &claim)
	if err != nil {
		return StateIndeterminate, err
	}
	resolved := false
	defer func() {
		if !resolved {
			_ = a.settle(Update{Kind: Abandon}) // failing that, the lease runs out
		}
	}()

	u, err := investigate(&a.running, claim.Record)
	if err != nil || u.Kind == 0 {
		return StateIndeterminate, err
	}
	state, ok := map[UpdateKind]State{
		Complete: StateCompleted, Fail: StateFailed, Void: StateFree, Abandon: StateIndeterminate,
	}[u.Kind]
	if !ok {
		return StateIndeterminate, fmt.Errorf("%w: an investigation cannot end with %s", ErrInvalid, u.Kind)
	}
	if err := a.settle(u); err != nil {
		return StateIndeterminate, fmt.Errorf("%w: %w", ErrNotStored, err)
	}
	resolved = true
	return state, nil
}

// A Reconciliation counts what Reconcile did.
type Reconciliation struct {
	Completed, Failed, Voided int
	// Left were investigated and are still indeterminate.
	Left int
	// Skipped were not wanted, or moved on before their turn.
	Skipped int
}

// maxReportedErrors bounds Reconcile's error when a provider is down for every record.
const maxReportedErrors = 10

// Reconcile calls Resolve for each indeterminate record that want accepts, one at
// a time. A nil want accepts all. Several reconcilers can run at once.
//
// An investigation that fails does not stop the others; Reconcile returns the
// first few such errors, joined. It stops if the store fails or ctx ends.
func Reconcile(ctx context.Context, s Finder, want func(Record) bool, investigate Investigator) (Reconciliation, error) {
	var report Reconciliation
	var errs []error
	for rec, err := range s.Indeterminate(ctx) {
		if err != nil {
			return report, errors.Join(append(errs, err)...)
		}
		if want != nil && !want(rec) {
			report.Skipped++
			continue
		}
		asked := false
		state, err := Resolve(ctx, s, rec, func(ctx context.Context, rec Record) (Update, error) {
			asked = true
			return investigate(ctx, rec)
		})
		switch {
		case !asked && errors.Is(err, ErrStale):
			report.Skipped++
			continue
		case !asked:
			return report, errors.Join(append(errs, err)...)
		case state == StateCompleted:
			report.Completed++
		case state == StateFailed:
			report.Failed++
		case state == StateFree:
			report.Voided++
		default:
			report.Left++
		}
		if err != nil && len(errs) < maxReportedErrors {
			errs = append(errs, err)
		}
	}
	return report, errors.Join(errs...)
}
