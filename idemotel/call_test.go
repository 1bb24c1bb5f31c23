package idemotel_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemotel"
)

const waited, synced = "idemkv.call.wait.duration", "idemkv.call.sync.duration"

// requireSpan checks the latest span. It has no phases but those given.
func (r *recorder) requireSpan(call, answer string, status codes.Code, phases ...string) map[string]any {
	r.t.Helper()
	span := r.lastSpan()
	attrs := attributesOf(span)
	require.Equal(r.t, []any{"idemkv " + call, answer, status}, []any{span.Name(), attrs["idemkv.answer"], span.Status().Code})
	var found []string
	for _, phase := range []string{waited, synced} {
		if attrs[phase] != nil {
			found = append(found, phase)
		}
	}
	require.Equal(r.t, phases, found)
	return attrs
}

func TestEachCallShowsItsAnswerAndOnlyWritesSync(t *testing.T) {
	eachStore(t, func(t *testing.T, r *recorder, s idemotel.Store) {
		ctx, req := t.Context(), request("k")
		claims := func(req idem.Request, answer string, phases ...string) idem.Token {
			t.Helper()
			claim, _ := s.Claim(ctx, req)
			r.requireSpan("claim", answer, codes.Unset, phases...)
			return claim.Token
		}
		first := claims(req, "acquired", synced)
		claims(request("other"), "acquired", synced)
		claims(req, "in_flight") // the driver guesses that this key is new too, and its write misses
		changed := req
		changed.Fingerprint = idem.FingerprintOf(nil)
		claims(changed, "conflict")
		claims(idem.Request{Key: "secret"}, "invalid")
		require.NoError(t, s.Abandon(ctx, first))
		r.requireSpan("abandon", "ok", codes.Unset, synced)
		claims(req, "indeterminate")
		req.TakeOver = true
		second := claims(req, "acquired", synced)
		require.Error(t, s.Complete(ctx, first, paid))
		r.requireSpan("complete", "stale", codes.Unset)
		require.NoError(t, s.Complete(ctx, second, paid))
		attrs := r.requireSpan("complete", "ok", codes.Unset, synced)
		require.Subset(t, attrs, map[string]any{"idemkv.record.state": "completed", "idemkv.record.attempt": int64(2)})
		claims(req, "replayed")
		_, _ = s.Update(ctx, second, idem.Update{Kind: 200})
		r.requireSpan("update", "invalid", codes.Unset)

		_, _ = s.Get(ctx, req.Scope, "secret unknown")
		r.requireSpan("get", "not_found", codes.Unset)
		for _, err := range s.Find(ctx, idem.Query{Reference: req.Reference}) {
			require.NoError(t, err)
			break
		}
		require.EqualValues(t, 1, r.requireSpan("find", "ok", codes.Unset)["idemkv.found.count"])
		_, _ = s.Erase(ctx, req.Scope, req.Key, "secret reason")
		r.requireSpan("erase", "ok", codes.Unset, synced)

		require.Subset(t, r.metrics(), map[string]float64{
			"idemkv.call.answers{idemkv.answer=acquired,idemkv.call.name=claim}":       3,
			"idemkv.call.sync.duration{idemkv.answer=acquired,idemkv.call.name=claim}": 3,
			"idemkv.call.duration{idemkv.answer=stale,idemkv.call.name=complete}":      1,
			"idemkv.store.claims{idemkv.answer=replayed}":                              1,
			"idemkv.store.updates{idemkv.call.name=abandon}":                           1,
			"idemkv.store.open_record.count{idemkv.record.state=in-flight}":            1,
			"idemkv.store.record.count{}":                                              2,
			"idemkv.store.stale_completions{}":                                         1,
			"idemkv.store.ready{}":                                                     1,
		})
		r.requireNoSecret()

		require.NoError(t, s.Close())
		require.NotContains(t, r.metrics(), "idemkv.store.up{}")
		_, _ = s.Claim(ctx, req)
		r.requireSpan("claim", "closed", codes.Error)
	})
}

func TestADuplicateShowsItsWait(t *testing.T) {
	eachStore(t, func(t *testing.T, r *recorder, s idemotel.Store) {
		req := request("k")
		req.Wait = 100 * time.Millisecond
		_, err := s.Claim(t.Context(), req)
		require.NoError(t, err)
		var outer []idem.Phase
		ctx := idem.WithTrace(t.Context(), func(phase idem.Phase, _, _ time.Time) { outer = append(outer, phase) })
		_, _ = s.Claim(ctx, req)
		r.requireSpan("claim", "in_flight", codes.Unset, waited)
		require.Contains(t, outer, idem.PhaseWait, "the caller's own trace is told too")
	})
}

func TestABatchIsOneSpanAndCountsEachItem(t *testing.T) {
	eachStore(t, func(t *testing.T, r *recorder, s idemotel.Store) {
		claims := s.ClaimBatch(t.Context(), []idem.Request{request("a"), request("b"), request("a")})
		require.Subset(t, r.requireSpan("claim_batch", "ok", codes.Unset, synced), map[string]any{
			"idemkv.batch.size": int64(3), "idemkv.batch.answers.acquired": int64(2), "idemkv.batch.answers.in_flight": int64(1),
		})
		s.UpdateBatch(t.Context(), []idem.TokenUpdate{
			{Token: claims[0].Token, Update: idem.Update{Kind: idem.Complete, Result: paid}},
			{Token: claims[1].Token, Update: idem.Update{Kind: idem.Release}},
		})
		r.requireSpan("update_batch", "ok", codes.Unset, synced)
		require.Len(t, r.spans.Ended(), 2)
		require.Subset(t, r.metrics(), map[string]float64{
			"idemkv.call.answers{idemkv.answer=acquired,idemkv.call.name=claim}": 2,
			"idemkv.call.answers{idemkv.answer=ok,idemkv.call.name=release}":     1,
		})
		r.requireNoSecret()
	})
}

// A slowBackend takes a second to write, finds nothing, and fails with err.
type slowBackend struct {
	driver.Backend
	err error
}

func (b slowBackend) Swap(_ context.Context, swaps []*driver.Swap) error {
	if b.err != nil {
		return &driver.Failure{Err: b.err, NotWritten: true}
	}
	time.Sleep(time.Second)
	swaps[0].Stamp(time.Now())
	return nil
}

func (b slowBackend) Gauges(context.Context, *idem.Stats) error { return b.err }

// The clock of a bubble moves only while all wait, so these times are exact.
func TestPhasesHaveTheirRealLength(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, req := newRecorder(t), request("k")
		s := r.wrap(openMemstore(t))
		owner, err := s.Claim(t.Context(), req)
		require.NoError(t, err)
		time.AfterFunc(3*time.Second, func() { assert.NoError(t, s.Complete(t.Context(), owner.Token, paid)) })
		req.Wait = time.Minute
		_, _ = s.Claim(t.Context(), req)
		synctest.Wait()
		for _, span := range r.spans.Ended() {
			if attrs := attributesOf(span); attrs["idemkv.answer"] == "replayed" {
				require.Equal(t, 3.0, attrs[waited])
			}
		}
		require.Contains(t, r.metrics(), waited+"{idemkv.answer=replayed,idemkv.call.name=claim}")

		slow, err := driver.New(slowBackend{}, driver.Options{})
		require.NoError(t, err)
		s = r.wrap(slow)
		_, _ = s.Claim(t.Context(), req)
		require.Equal(t, 1.0, attributesOf(r.lastSpan())[synced])
		s.ClaimBatch(t.Context(), []idem.Request{request("a"), request("b"), request("c"), request("d")})
		require.Equal(t, 2.0, attributesOf(r.lastSpan())[synced], "two writes at a time")
	})
}

func TestAnUnavailableStoreIsAnErrorWithoutItsText(t *testing.T) {
	broken, err := driver.New(slowBackend{err: fmt.Errorf("%w: secret", idem.ErrUnavailable)}, driver.Options{})
	require.NoError(t, err)
	r := newRecorder(t)
	s := r.wrap(broken)
	_, _ = s.Claim(t.Context(), request("k"))
	require.Equal(t, "unavailable", r.requireSpan("claim", "unavailable", codes.Error, synced)["error.type"])
	s.ClaimBatch(t.Context(), []idem.Request{request("k"), {}})
	r.requireSpan("claim_batch", "unavailable", codes.Error, synced)

	metrics := r.metrics()
	require.Subset(t, metrics, map[string]float64{"idemkv.store.up{}": 0})
	require.NotContains(t, metrics, "idemkv.store.open_record.count{idemkv.record.state=indeterminate}", "a zero would end an alert")
	r.requireNoSecret()
}

func TestMetricsNeedNoSpansAndTellStoresApart(t *testing.T) {
	r := newRecorder(t)
	r.options.TracerProvider = noop.NewTracerProvider()
	for _, name := range []string{"a", "b"} {
		r.options.Attributes = []attribute.KeyValue{attribute.String("store", name)}
		_, err := r.wrap(openMemstore(t)).Claim(t.Context(), request("k"))
		require.NoError(t, err)
	}
	require.Subset(t, r.metrics(), map[string]float64{
		"idemkv.store.record.count{store=a}": 1, "idemkv.store.record.count{store=b}": 1,
		synced + "{idemkv.answer=acquired,idemkv.call.name=claim,store=b}": 1,
	})
}

func TestTheSpansOfDoAreChildrenOfTheCallers(t *testing.T) {
	r := newRecorder(t)
	ctx, parent := r.options.TracerProvider.Tracer("test").Start(t.Context(), "request")
	defer parent.End()
	_, _, err := idem.Do(ctx, r.wrap(openMemstore(t)), request("k"), func(context.Context, *idem.Attempt) (idem.Result, error) { return paid, nil })
	require.NoError(t, err)
	require.Len(t, r.spans.Ended(), 2)
	for _, span := range r.spans.Ended() {
		require.Equal(t, parent.SpanContext().SpanID(), span.Parent().SpanID())
	}
}
