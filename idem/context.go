package idem

import "context"

// This file has what a function, and the frontends and clients that it uses, learn through its context.

type attemptKey struct{}

// AttemptFrom returns the attempt whose function was given ctx or one of its ancestors,
// or nil. In a handler behind idemhttp or idemgrpc, that is the request's.
func AttemptFrom(ctx context.Context) *Attempt {
	a, ok := ctx.Value(attemptKey{}).(*Attempt)
	if !ok {
		a, _ = RequestContext(ctx).Value(attemptKey{}).(*Attempt)
	}
	return a
}

// ContextKey is for a framework whose own context type is a context.Context that knows nothing of the
// request's. While a handler runs, its Value for this key should be the context that has the attempt.
// AttemptFrom then works on either. Gin looks up only string keys.
const ContextKey = "idemkv.context"

// RequestContext returns the context that ctx keeps under ContextKey, or else an empty one.
func RequestContext(ctx context.Context) context.Context {
	if kept, ok := ctx.Value(ContextKey).(context.Context); ok {
		return kept
	}
	return context.Background()
}

// RunningAttempt returns the attempt on that scope and key whose function was given
// ctx or one of its ancestors, or nil. Claiming that key again would wait for oneself.
func RunningAttempt(ctx context.Context, scope, key string) *Attempt {
	a := AttemptFrom(ctx)
	for a != nil && (a.claim.Token.scope != scope || a.claim.Token.key != key) {
		a = a.outer
	}
	return a
}

// WithoutKey returns ctx with an attempt that stores nothing and deduplicates nothing,
// unless it has an attempt already. With it, a function that takes steps can serve a
// request that has no key, or run in a unit test.
func WithoutKey(ctx context.Context) context.Context {
	if AttemptFrom(ctx) != nil {
		return ctx
	}
	return context.WithValue(ctx, attemptKey{}, &Attempt{store: nowhere{}, parent: ctx})
}

// nowhere is a store that takes every update. An attempt makes no other call.
type nowhere struct{ Store }

func (nowhere) Update(_ context.Context, _ Token, u Update) (Record, error) {
	return Record{Steps: u.steps.orNone()}, nil
}

// CountCall is for clients, such as idemhttp.Transport. They call it with 1 before a call that
// may take effect upstream, and with -1 after one that provably did not. The
// count goes to the enclosing attempts too. On a nil Attempt it does nothing.
func (a *Attempt) CountCall(delta int64) {
	for ; a != nil; a = a.outer {
		a.calls.Add(delta)
	}
}

// MayHaveCalled reports whether a server upstream may have acted on this operation, in
// this attempt or an earlier one.
func (a *Attempt) MayHaveCalled() bool { return a.claim.Record.Attempt > 1 || a.calls.Load() > 0 }

// MayHaveActed reports whether there is a sign of an effect: a call, a checkpoint or a
// step. A frontend then no longer takes a status such as 429 to mean that nothing happened.
func (a *Attempt) MayHaveActed() bool {
	if a.MayHaveCalled() || a.checkpointed.Load() {
		return true
	}
	a.writing.Lock()
	defer a.writing.Unlock()
	return a.progress != nil && len(a.progress.Steps) > 0
}
