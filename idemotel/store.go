package idemotel

import (
	"context"
	"iter"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// A wrapper has the methods of every wrapped store. The types below it have the optional ones.
type wrapper struct {
	driver.Shorthands
	store idem.Store
	instruments
}

func (w *wrapper) Claim(ctx context.Context, req idem.Request) (idem.Claim, error) {
	c := w.start(ctx, claimCall)
	claim, err := w.store.Claim(c.timingPhases(), req)
	c.describe(&claim.Record)
	c.answer(idem.AnswerOfClaim(err))
	return claim, err
}

func (w *wrapper) Update(ctx context.Context, tok idem.Token, u idem.Update) (idem.Record, error) {
	c := w.start(ctx, updateCall(u.Kind))
	rec, err := w.store.Update(c.timingPhases(), tok, u)
	c.describe(&rec)
	c.answer(idem.AnswerOf(err))
	return rec, err
}

func (w *wrapper) Get(ctx context.Context, scope, key string) (idem.Record, error) {
	c := w.start(ctx, getCall)
	rec, err := w.store.Get(c.ctx, scope, key)
	c.describe(&rec)
	c.answer(idem.AnswerOf(err))
	return rec, err
}

type tracedBatcher struct {
	w     *wrapper
	store batcher
}

func (b tracedBatcher) ClaimBatch(ctx context.Context, reqs []idem.Request) []idem.ClaimAnswer {
	c := b.w.start(ctx, claimBatchCall)
	answers := b.store.ClaimBatch(c.timingPhases(), reqs)
	c.answerBatch(len(answers), func(i int) (callKind, idem.Answer) { return claimCall, idem.AnswerOfClaim(answers[i].Err) })
	return answers
}

func (b tracedBatcher) UpdateBatch(ctx context.Context, updates []idem.TokenUpdate) []idem.UpdateAnswer {
	c := b.w.start(ctx, updateBatchCall)
	answers := b.store.UpdateBatch(c.timingPhases(), updates)
	c.answerBatch(len(answers), func(i int) (callKind, idem.Answer) {
		return updateCall(updates[i].Update.Kind), idem.AnswerOf(answers[i].Err)
	})
	return answers
}

type records = iter.Seq2[idem.Record, error]

type tracedFinder struct {
	w     *wrapper
	store finder
}

func (f tracedFinder) Find(ctx context.Context, q idem.Query) records {
	return f.search(ctx, findCall, func(ctx context.Context) records { return f.store.Find(ctx, q) })
}

func (f tracedFinder) Indeterminate(ctx context.Context) records {
	return f.search(ctx, indeterminateCall, f.store.Indeterminate)
}

// search makes a call of each loop over the records. Its time includes the loop's body.
func (f tracedFinder) search(ctx context.Context, kind callKind, find func(context.Context) records) records {
	return func(yield func(idem.Record, error) bool) {
		c, found, answer := f.w.start(ctx, kind), 0, idem.AnswerOK
		defer func() { // the body may panic
			c.span.SetAttributes(foundKey.Int(found))
			c.answer(answer)
		}()
		for rec, err := range find(c.ctx) {
			if answer = idem.AnswerOf(err); err == nil {
				found++
			}
			if !yield(rec, err) {
				return
			}
		}
	}
}

type tracedOperable struct {
	tracedFinder
	operable operable
}

func (o tracedOperable) Erase(ctx context.Context, scope, key, reason string) (idem.Record, error) {
	c := o.w.start(ctx, eraseCall)
	rec, err := o.operable.Erase(c.timingPhases(), scope, key, reason)
	c.describe(&rec)
	c.answer(idem.AnswerOf(err))
	return rec, err
}

func (o tracedOperable) Horizon(ctx context.Context) (idem.Horizon, error) {
	return o.operable.Horizon(ctx)
}

func (o tracedOperable) Stats(ctx context.Context) (idem.Stats, error) { return o.operable.Stats(ctx) }

type gaugedDrainer struct {
	drainer
	w *wrapper
}

func (d gaugedDrainer) Shutdown(ctx context.Context) error {
	defer d.w.endGauges()
	return d.drainer.Shutdown(ctx)
}

type gaugedCloser struct {
	store closer
	w     *wrapper
}

func (c gaugedCloser) Close() error {
	defer c.w.endGauges()
	return c.store.Close()
}
