package idem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"
)

// An Investigator finds out what really became of an indeterminate record, which
// it is given after the take-over, with the last checkpoint. It answers with an
// Update of the kind Complete, Fail or Void. Its context ends if ownership is lost.
// For a record with steps it answers about one of rec.Steps.Unknown(), which it names in Update.Step.
// If rec.Restored or rec.Quarantined is set, a missing checkpoint does not prove that a step was not taken.
//
// The zero Update, Abandon or an error decides nothing, and puts the record back as
// it was: with the same attempt, the same expiry, and its quiet period over. So an
// investigator that does more than look, and sends something that may take effect,
// says so by returning a Checkpoint with Abandon. That counts as a new attempt.
type Investigator func(ctx context.Context, rec Record) (Update, error)

// DefaultQuietPeriod is how long an outcome must have been unknown before "the
// provider has never heard of it" is believed.
const DefaultQuietPeriod = 30 * time.Second

// A ReconcileOption changes how Reconcile or Resolve works.
type ReconcileOption func(*reconciler)

// QuietPeriod replaces DefaultQuietPeriod. A take-over fences the last owner out of
// the store, not out of the world: a request that timed out can still be on its way,
// and freeing its key then charges twice. Set the period above the time for which
// your provider can act on a request. The store measures it, on its own clock, from
// when the record became indeterminate. Zero or less is no quiet period.
func QuietPeriod(d time.Duration) ReconcileOption {
	return func(r *reconciler) { r.quiet = max(d, 0) }
}

// OnlyWhenQuiet has Resolve return ErrTooSoon without investigating until the quiet
// period is over. Reconcile always waits for that.
func OnlyWhenQuiet() ReconcileOption {
	return func(r *reconciler) { r.onlyWhenQuiet = true }
}

// Concurrency has Reconcile investigate up to n records at once. The default is one.
func Concurrency(n int) ReconcileOption {
	return func(r *reconciler) { r.concurrency = max(n, 1) }
}

type reconciler struct {
	store         Store
	investigate   Investigator
	quiet         time.Duration
	onlyWhenQuiet bool
	concurrency   int
	wait          time.Duration // for someone else's investigation of the same record
}

func newReconciler(s Store, investigate Investigator, opts []ReconcileOption) *reconciler {
	r := &reconciler{store: s, investigate: investigate, quiet: DefaultQuietPeriod, concurrency: 1}
	for _, set := range opts {
		set(r)
	}
	return r
}

// resolveWait is how long Resolve waits for another investigation of the same record to end, so
// that an operator is not refused just because a job is looking at it.
const resolveWait = 5 * time.Second

// Resolve takes over the attempt that rec shows, asks investigate, and stores the
// answer. It returns the record's new state. If something may have acted since rec
// was read, Resolve changes nothing and returns ErrStale. It also takes a quarantined
// record, which Reconcile never does.
//
// Complete and Fail are taken at any time. Void is taken only if the quiet period
// was over when the investigation began, and is otherwise ErrTooSoon.
func Resolve(ctx context.Context, s Store, rec Record, investigate Investigator, opts ...ReconcileOption) (State, error) {
	r := newReconciler(s, investigate, opts)
	if !r.onlyWhenQuiet {
		r.wait = resolveWait
	}
	state, _, err := r.resolve(ctx, takeOverOf(&rec))
	return state, err
}

func takeOverOf(rec *Record) Request {
	return Request{
		Scope: rec.Scope, Key: rec.Key, Operation: rec.Operation, Fingerprint: cmp.Or(rec.Fingerprint, KeyOnly),
		TakeOver: true, IfAttempt: rec.AttemptID(), investigates: true,
	}
}

// resolve also reports whether it got as far as asking the investigator.
func (r *reconciler) resolve(ctx context.Context, req Request) (state State, asked bool, err error) {
	req.Quiet, req.Wait = r.quiet, r.wait
	claim, err := claimFrom(ctx, r.store, &req)
	var tooSoon error
	if errors.Is(err, ErrTooSoon) && !r.onlyWhenQuiet {
		tooSoon, req.Quiet = err, 0
		claim, err = claimFrom(ctx, r.store, &req)
	}
	if errors.Is(err, ErrInFlight) { // someone else still has it, after the wait
		err = fmt.Errorf("%w: a later attempt is in flight", ErrStale)
	}
	if err != nil {
		return claim.Record.State, false, err
	}
	unresolved := StateIndeterminate
	if claim.Record.Quarantined {
		unresolved = StateQuarantined
	}
	claim.investigates = true
	running, a, err := startAttempt(ctx, r.store, &claim)
	if err != nil {
		return unresolved, false, err
	}

	// After a panic, or a finding that cannot be stored, the take-over stands as a new attempt.
	settled := false
	defer func() {
		if !settled {
			_, _ = a.settle(Update{Kind: Abandon}) // failing that, the lease runs out
		}
	}()
	u, err := r.investigate(running, claim.Record)
	err = a.judge.Report(err, StateIndeterminate)
	switch {
	case err != nil:
	case u.Kind == Void:
		err = tooSoon
	case u.Kind == Renew, u.Kind == Release:
		err = fmt.Errorf("%w: an investigation cannot end with %s", ErrInvalid, u.Kind)
	}
	actor, signature := u.sign()
	if err == nil {
		err = translateForSteps(&claim.Record, &u)
	}
	if err != nil || u.Kind == 0 || u.Kind == Abandon {
		u = Update{Kind: Abandon, Checkpoint: u.Checkpoint, Reference: u.Reference, Reason: u.Reason, steps: u.steps}
		if u.steps == "" && len(u.Checkpoint) == 0 && !a.checkpointed.Load() {
			u.restores = claim.tookOver
		}
	}
	if u.Kind != Abandon || u.steps != "" { // something was decided
		// Stores keep the resolution as JSON, which can hold only valid UTF-8.
		u.resolution = &Resolution{strings.ToValidUTF8(actor, "\uFFFD"), strings.ToValidUTF8(strings.TrimPrefix(u.Reason, signature), "\uFFFD")}
	}
	rec, storeErr := a.settle(u)
	if storeErr != nil {
		return unresolved, true, errors.Join(err, fmt.Errorf("%w: %w", ErrNotStored, storeErr))
	}
	if settled = true; rec.State == StateIndeterminate {
		return unresolved, true, err
	}
	return rec.State, true, err
}

// DefaultActor is the Resolution.Actor of an Investigator that names none.
const DefaultActor = "reconciler"

// sign moves the update's Actor to the front of its Reason, where the observer sees it.
func (u *Update) sign() (actor, signature string) {
	if u.Actor == "" {
		return DefaultActor, ""
	}
	actor, signature = u.Actor, u.Actor+": "
	u.Actor, u.Reason = "", signature+u.Reason
	return actor, signature
}

// translateForSteps adapts a finding to a record with steps. One that leaves the record open, such as
// a finding about one step, becomes an Abandon. One that needs Update.AllSteps and lacks it is an error.
func translateForSteps(rec *Record, u *Update) (err error) {
	switch {
	case u.Kind == 0 || u.Kind == Abandon:
	case u.Step != "":
		u.steps, err = withFinding(rec, u)
		if err == nil { // the observer sees only the Abandon
			finding := fmt.Sprintf(" [step %q: %s]", u.Step, u.Kind)
			if room := MaxReasonBytes - len(finding); len(u.Reason) > room {
				u.Reason = strings.ToValidUTF8(u.Reason[:room], "")
			}
			u.Reason += finding
		}
		u.Kind = Abandon
	case u.needsAllSteps() && rec.Steps.hasSteps():
		err = errWholeOperation
	case u.Kind == Void && rec.Steps != "":
		if _, complete := rec.journal(); !complete && !u.AllSteps {
			err = errLostSteps
		} else if len(rec.Steps.Unknown()) == 0 && rec.Steps.HasCompleted() { // there is nothing to void
			u.Kind = Abandon
		}
	}
	return err
}

// A Reconciliation counts what Reconcile did.
type Reconciliation struct {
	Completed, Failed, Voided int
	// Left were investigated and are still indeterminate. That includes those with a finding
	// about one step, which wait for a retry to resume them.
	Left int
	// Skipped were not wanted, were within their quiet period, or moved on before their turn.
	Skipped int
}

// maxReportedErrors bounds Reconcile's error when a provider is down for every record.
const maxReportedErrors = 10

// Reconcile resolves each indeterminate record that want accepts and whose quiet
// period is over. A nil want accepts all. Several reconcilers can run at once.
//
// It goes in random order, so that passes which run out of time do not all stall
// on the same records. An investigation that fails does not stop the others;
// Reconcile returns the first few such errors, joined. It stops if the store fails
// or ctx ends.
func Reconcile(ctx context.Context, s Finder, want func(Record) bool, investigate Investigator, opts ...ReconcileOption) (Reconciliation, error) {
	p := pass{reconciler: newReconciler(s, investigate, opts)}
	p.onlyWhenQuiet = true
	if err := p.list(ctx, s, want); err != nil {
		return p.report, err
	}
	rand.Shuffle(len(p.backlog), func(i, j int) { p.backlog[i], p.backlog[j] = p.backlog[j], p.backlog[i] })

	var others sync.WaitGroup
	for range min(p.concurrency, len(p.backlog)) - 1 {
		others.Go(func() { p.work(ctx) })
	}
	p.work(ctx) // on this goroutine, so that by default a panic reaches the caller
	others.Wait()
	return p.report, errors.Join(append(p.errs, p.stoppedBy)...)
}

// A pass is one call of Reconcile.
type pass struct {
	*reconciler

	mu        sync.Mutex
	backlog   []Request
	report    Reconciliation
	errs      []error
	stoppedBy error
}

// list fills the backlog. It leaves half of ctx's time for investigating, or a
// backlog that takes longer to list than a pass has would never shrink.
func (p *pass) list(ctx context.Context, s Finder, want func(Record) bool) error {
	start := time.Now()
	deadline, hasDeadline := ctx.Deadline()
	for rec, err := range s.Indeterminate(ctx) {
		if err != nil {
			return err
		}
		if want != nil && !want(rec) {
			p.report.Skipped++
			continue
		}
		p.backlog = append(p.backlog, takeOverOf(&rec))
		if hasDeadline && time.Since(start) > time.Until(deadline) {
			p.errs = append(p.errs, fmt.Errorf("idemkv: the pass has no time to list all indeterminate records: %w", context.DeadlineExceeded))
			break
		}
	}
	return nil
}

func (p *pass) work(ctx context.Context) {
	for req, ok := p.next(); ok; req, ok = p.next() {
		p.count(p.resolve(ctx, req))
	}
}

func (p *pass) next() (req Request, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if ok = len(p.backlog) > 0 && p.stoppedBy == nil; ok {
		req, p.backlog = p.backlog[0], p.backlog[1:]
	}
	return req, ok
}

func (p *pass) count(state State, asked bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case !asked && (errors.Is(err, ErrStale) || errors.Is(err, ErrTooSoon)):
		p.report.Skipped++
		return
	case !asked:
		p.stoppedBy = err
		return
	case state == StateCompleted:
		p.report.Completed++
	case state == StateFailed:
		p.report.Failed++
	case state == StateFree:
		p.report.Voided++
	default:
		p.report.Left++
	}
	if err != nil && len(p.errs) < maxReportedErrors {
		p.errs = append(p.errs, err)
	}
}
