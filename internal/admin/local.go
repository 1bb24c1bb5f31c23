package admin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/idemkv/idemkv"
)

// Local is the Service of a store in this process.
type Local struct {
	Store idemkv.Operable
	// Rules are the store's limits, after Rules.Resolve.
	Rules idemkv.Rules
	// Actor precedes each reason on its way to the observer.
	Actor string
}

// Get implements Service.
func (l Local) Get(ctx context.Context, id Identity) (Record, error) {
	rec, err := l.Store.Get(ctx, string(id.Scope), string(id.Key))
	return l.show(ctx, &rec, err)
}

func (l Local) show(ctx context.Context, rec *idemkv.Record, err error) (Record, error) {
	if err != nil {
		return Record{}, l.withHorizon(ctx, err)
	}
	return recordOf(rec), nil
}

// withHorizon keeps "not found" from being read as "never happened".
func (l Local) withHorizon(ctx context.Context, err error) error {
	if !errors.Is(err, idemkv.ErrNotFound) {
		return err
	}
	horizon, horizonErr := l.horizon(ctx)
	if horizonErr != nil {
		return horizonErr
	}
	problem := ProblemOf(err)
	problem.Horizon = &horizon
	return problem
}

func (l Local) horizon(ctx context.Context) (idemkv.Horizon, error) {
	horizon, err := l.Store.Horizon(ctx)
	horizon.Since = horizon.Since.UTC()
	return horizon, err
}

// Resolve implements Service. It checks all that it can before the take-over,
// which fences out the last owner and renames the attempt.
func (l Local) Resolve(ctx context.Context, r Resolution) (Resolved, error) {
	u, err := r.update()
	if err != nil {
		return Resolved{}, err
	}
	if u.Reason, err = l.signed(r.Reason); err != nil {
		return Resolved{}, err
	}
	rec, err := l.Store.Get(ctx, string(r.Scope), string(r.Key))
	if err != nil {
		return Resolved{}, l.withHorizon(ctx, err)
	}
	if err := l.Rules.CheckUpdate((&idemkv.Stored{Record: rec}).Token(), &u); err != nil {
		return Resolved{}, err
	}
	if strings.TrimSpace(r.Attempt) != rec.AttemptID() {
		return Resolved{}, fmt.Errorf("%w: the record is %s, and its latest attempt is not the one named; investigate again", idemkv.ErrStale, rec.State)
	}
	// The take-over checks, atomically, that this attempt is still the latest and indeterminate.
	state, err := idemkv.Resolve(ctx, l.Store, rec, func(context.Context, idemkv.Record) (idemkv.Update, error) { return u, nil })
	return Resolved{state}, err
}

// Erase implements Service.
func (l Local) Erase(ctx context.Context, e Erasure) (Record, error) {
	reason, err := l.signed(e.Reason)
	if err != nil {
		return Record{}, err
	}
	rec, err := l.Store.Erase(ctx, string(e.Scope), string(e.Key), reason)
	if errors.Is(err, idemkv.ErrInFlight) || errors.Is(err, idemkv.ErrIndeterminate) {
		err = fmt.Errorf("%w; only a completed or failed record can be erased", err)
	}
	return l.show(ctx, &rec, err)
}

// signed makes a reason one line, so that it cannot forge another in an audit log.
func (l Local) signed(reason string) (string, error) {
	reason = strings.Join(strings.Fields(reason), " ")
	switch {
	case reason == "":
		return "", invalid("a reason is required")
	case !utf8.ValidString(reason) || hasControls(reason):
		return "", invalid("the reason has control characters, or is not UTF-8")
	}
	prefix := Printable(l.Actor) + ": "
	if limit := idemkv.MaxReasonBytes - len(prefix); len(reason) > limit {
		return "", fmt.Errorf("%w: the reason has %d bytes, and the limit is %d", idemkv.ErrTooLarge, len(reason), limit)
	}
	return prefix + reason, nil
}

// Stats implements Service.
func (l Local) Stats(ctx context.Context) (idemkv.Stats, error) { return l.Store.Stats(ctx) }

// Backup implements Service.
func (l Local) Backup(ctx context.Context, w io.Writer) error {
	store, ok := l.Store.(interface {
		Backup(context.Context, io.Writer) (time.Time, error)
	})
	if !ok {
		return fmt.Errorf("idemkv: %w: this store has no backup of its own; use its database's", errors.ErrUnsupported)
	}
	_, err := store.Backup(ctx, w)
	return err
}

// Compact implements Service.
func (l Local) Compact(ctx context.Context) error {
	store, ok := l.Store.(interface{ Compact(context.Context) error })
	if !ok {
		return fmt.Errorf("idemkv: %w: this store has no compaction of its own; use its database's", errors.ErrUnsupported)
	}
	return store.Compact(ctx)
}
