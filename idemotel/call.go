package idemotel

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/idemkv/idemkv/idem"
)

// A call records one call to the store.
type call struct {
	*instruments
	kind    callKind
	ctx     context.Context // has the span
	span    trace.Span
	started time.Time // zero if nobody listens
	spent   *phaseTimes
}

func (in *instruments) start(ctx context.Context, kind callKind) call {
	c := call{instruments: in, kind: kind}
	c.ctx, c.span = in.tracer.Start(ctx, in.labels[kind].spanName, in.labels[kind].span...)
	if c.span.IsRecording() || in.duration.Enabled(ctx) || in.phases[idem.PhaseWait].Enabled(ctx) || in.phases[idem.PhaseSync].Enabled(ctx) {
		c.started = time.Now()
	}
	return c
}

// timingPhases returns the context for a call that can wait or write.
func (c *call) timingPhases() context.Context {
	if c.started.IsZero() {
		return c.ctx
	}
	c.spent = new(phaseTimes)
	return idem.WithTrace(c.ctx, c.spent.add)
}

// describe adds what may be shown of the record, if the call returned one.
func (c *call) describe(rec *idem.Record) {
	if rec.Attempt > 0 && c.span.IsRecording() {
		c.span.SetAttributes(stateKey.String(rec.State.String()), attemptKey.Int(rec.Attempt))
	}
}

// answer ends a call that is no batch.
func (c *call) answer(answer idem.Answer) {
	c.end(answer)
	c.answers.Add(c.ctx, 1, c.labels[c.kind].byAnswer[answer].add...)
}

// answerBatch ends a batch, whose own answer is ok unless that of an item is an error.
func (c *call) answerBatch(size int, item func(i int) (callKind, idem.Answer)) {
	var counts [idem.AnswerOther + 1][callKinds]int64
	whole := idem.AnswerOK
	for i := range size {
		kind, answer := item(i)
		if counts[answer][kind]++; isError(answer) {
			whole = answer
		}
	}
	c.span.SetAttributes(batchSizeKey.Int(size))
	for answer := range counts {
		var total int64
		for kind, n := range counts[answer] {
			if total += n; n > 0 {
				c.answers.Add(c.ctx, n, c.labels[kind].byAnswer[answer].add...)
			}
		}
		if total > 0 && c.span.IsRecording() {
			c.span.SetAttributes(attribute.Int64(batchAnswers+idem.Answer(answer).String(), total))
		}
	}
	c.end(whole)
}

func (c *call) end(answer idem.Answer) {
	labels, recording := &c.labels[c.kind].byAnswer[answer], c.span.IsRecording()
	if !c.started.IsZero() {
		c.duration.Record(c.ctx, time.Since(c.started).Seconds(), labels.record...)
	}
	for _, phase := range []idem.Phase{idem.PhaseWait, idem.PhaseSync} {
		if took, happened := c.spent.total(phase); happened {
			c.phases[phase].Record(c.ctx, took.Seconds(), labels.record...)
			c.span.SetAttributes(attribute.Float64(phaseNames[phase], took.Seconds()))
		}
	}
	if recording {
		c.span.SetAttributes(labels.span...)
		if isError(answer) {
			c.span.SetStatus(codes.Error, answer.String()) // a store of someone else's may quote a key in its error
		}
	}
	c.span.End()
}

// phaseTimes adds up the time in which a call was in each phase. The items of a batch
// overlap, and their common time counts once.
type phaseTimes struct {
	mu      sync.Mutex
	periods [len(phaseNames)][]period // in order, and apart from each other
}

type period struct{ start, end time.Time }

// add is an idem.Trace. Periods arrive as they end, so a new one can only overlap the latest.
func (t *phaseTimes) add(phase idem.Phase, start, end time.Time) {
	if int(phase) >= len(t.periods) { // of a later release
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	periods := t.periods[phase]
	for len(periods) > 0 && !periods[len(periods)-1].end.Before(start) {
		last := periods[len(periods)-1]
		if last.start.Before(start) {
			start = last.start
		}
		if last.end.After(end) {
			end = last.end
		}
		periods = periods[:len(periods)-1]
	}
	t.periods[phase] = append(periods, period{start, end})
}

// total is zero for a nil phaseTimes.
func (t *phaseTimes) total(phase idem.Phase) (sum time.Duration, happened bool) {
	if t == nil {
		return 0, false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range t.periods[phase] {
		sum += p.end.Sub(p.start)
	}
	return sum, len(t.periods[phase]) > 0
}
