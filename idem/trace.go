package idem

import (
	"context"
	"time"
)

// A Phase is a part of a call to a store in which the call is blocked.
type Phase uint8

// The phases that stores report.
const (
	// PhaseWait is a duplicate's wait for the attempt in flight.
	PhaseWait Phase = iota + 1
	// PhaseSync runs from when a write is queued until it is durable, or has failed.
	PhaseSync
)

// String returns the phase's name in lower case.
func (p Phase) String() string { return nameOf(int(p), "", "wait", "sync") }

// A Trace is told of each phase as it ends, before the store's call returns. A call can
// have a phase several times, and a batch can have several at once, on several goroutines.
type Trace func(phase Phase, start, end time.Time)

type traceKey struct{}

// WithTrace returns a context with which calls to a store report to trace, and then to any
// trace that ctx has already. Package idemotel makes spans and metrics of that.
func WithTrace(ctx context.Context, trace Trace) context.Context {
	if trace == nil {
		return ctx
	}
	outer, ok := ctx.Value(traceKey{}).(Trace)
	if !ok {
		return context.WithValue(ctx, traceKey{}, trace)
	}
	return context.WithValue(ctx, traceKey{}, Trace(func(phase Phase, start, end time.Time) {
		trace(phase, start, end)
		outer(phase, start, end)
	}))
}

// A Stopwatch times one phase. It is for implementers of Store.
type Stopwatch struct {
	trace Trace
	phase Phase
	start time.Time
}

// StartPhase starts a Stopwatch. If ctx has no trace, that costs one look into ctx,
// and neither a reading of the clock nor an allocation.
func StartPhase(ctx context.Context, phase Phase) Stopwatch {
	if trace, ok := ctx.Value(traceKey{}).(Trace); ok {
		return Stopwatch{trace, phase, time.Now()}
	}
	return Stopwatch{}
}

// Stop reports the phase. The store must hold no lock, since this runs its caller's code.
func (w Stopwatch) Stop() {
	if w.trace != nil {
		w.trace(w.phase, w.start, time.Now())
	}
}
