package admin

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idemkv/idemkv/idem"
)

// A Batch is resolutions of different records. It is no transaction: each stands or falls alone.
type Batch struct {
	Resolutions []BatchItem `json:"resolutions"`
	// DryRun asks what would happen, and changes nothing.
	DryRun bool `json:"dryRun,omitzero"`
}

// A BatchItem is one resolution of a Batch.
type BatchItem struct {
	Resolution
	// ListedAt is a time at which the record was still unresolved. It tells a record that
	// was voided from one that was completed and has expired. The default is the attempt's time.
	ListedAt time.Time `json:"listedAt,omitzero"`
}

const (
	// MaxBatchItems keeps a request short enough for a proxy's timeout.
	MaxBatchItems = 1000
	// BatchBytes is how much JSON every handler takes in a batch. A larger resolution goes in a batch of its own.
	BatchBytes = 1 << 20
	// batchConcurrency lets resolutions share their syncs. It is also the most records
	// that a killed process can leave taken over, but not settled.
	batchConcurrency = 128
)

// A BatchAnswer has a result for each resolution, in order.
type BatchAnswer struct {
	Results []ItemResult `json:"results"`
}

// An ItemResult tells what became of one resolution.
type ItemResult struct {
	Status Status `json:"status"`
	// State is the record's state afterwards, if that is known.
	State *idem.State `json:"state,omitzero"`
	// Code is the Problem.Code of a refusal or a failure.
	Code   string `json:"code,omitzero"`
	Detail string `json:"detail,omitzero"`
}

// A Status sums up an ItemResult.
type Status string

// The statuses.
const (
	StatusResolved     Status = "resolved"
	StatusWouldResolve Status = "would resolve" // in a dry run
	StatusAlready      Status = "already so"
	StatusRefused      Status = "refused"
	StatusUnknown      Status = "unknown"   // the store failed, and may have taken the change
	StatusNotTried     Status = "not tried" // the batch was stopped first
)

// ResolveMany implements Service. When ctx ends or the store fails, it starts no more resolutions.
func (l Local) ResolveMany(ctx context.Context, b Batch) (BatchAnswer, error) {
	if err := b.check(); err != nil {
		return BatchAnswer{}, err
	}
	results := make([]ItemResult, len(b.Resolutions))
	var failed atomic.Bool
	var workers errgroup.Group
	workers.SetLimit(batchConcurrency)
	for i := range b.Resolutions {
		workers.Go(func() error {
			if ctx.Err() != nil || failed.Load() {
				results[i].Status = StatusNotTried
				return nil
			}
			// A resolution that stopped after its take-over would rename the attempt, and could not be sent again.
			results[i] = l.resolveItem(context.WithoutCancel(ctx), &b.Resolutions[i], b.DryRun)
			if results[i].Status == StatusUnknown {
				failed.Store(true)
			}
			return nil
		})
	}
	return BatchAnswer{results}, workers.Wait()
}

func (b *Batch) check() error {
	if len(b.Resolutions) > MaxBatchItems {
		return fmt.Errorf("%w: the batch has %d resolutions, and the limit is %d", idem.ErrTooLarge, len(b.Resolutions), MaxBatchItems)
	}
	seen := make(map[Identity]int, len(b.Resolutions))
	for i, item := range b.Resolutions {
		if first, ok := seen[item.Identity]; ok {
			return invalid("resolutions %d and %d, counted from 0, are about the same record", first, i)
		}
		seen[item.Identity] = i
	}
	return nil
}

func (l Local) resolveItem(ctx context.Context, item *BatchItem, dryRun bool) ItemResult {
	u, err := l.updateFor(&item.Resolution)
	if err != nil {
		return ResultOfError(err)
	}
	rec, err := l.get(ctx, item.Identity)
	if problem, ok := errors.AsType[*Problem](err); ok && problem.Horizon != nil {
		return item.judgeMissing(&u, problem.Horizon)
	} else if err != nil {
		return ResultOfError(err)
	}
	if result, done := item.judgeDone(&u, &rec); done {
		return result
	}

	store, status := idem.Store(l.Store), StatusResolved
	if dryRun {
		store, status = newRehearsal(l.Rules, rec), StatusWouldResolve
	}
	resolved, err := l.settle(ctx, store, &item.Resolution, u, rec)
	if err != nil {
		return ResultOfError(err)
	}
	result := ItemResult{Status: status, State: &resolved.State}
	if resolved.State != idem.StateFree && !resolved.State.Settled() {
		result.Detail = "the record keeps its steps, and waits for a retry to resume it"
	} else if dryRun && resolved.State.Settled() {
		result.Detail = item.describeReplay()
	}
	return result
}

// describeReplay shows a result that is empty by mistake, before that is final.
func (r *Resolution) describeReplay() string {
	switch {
	case r.Result == nil:
		return "retries get no result"
	case r.Result.Status != 0:
		return fmt.Sprintf("retries get status %d with a body of %d bytes", r.Result.Status, len(r.Result.Body))
	}
	return fmt.Sprintf("retries get a result of %d bytes", len(r.Result.Body))
}

// ResultOfError tells a refusal, which has changed nothing, from a failure.
func ResultOfError(err error) ItemResult {
	problem := ProblemOf(err)
	result := ItemResult{Status: StatusRefused, Code: problem.Code, Detail: problem.Detail}
	if problem.Status >= 500 || errors.Is(err, idem.ErrNotStored) {
		result.Status = StatusUnknown
	}
	return result
}
