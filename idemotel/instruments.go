package idemotel

import (
	"cmp"
	"errors"
	"slices"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/idemkv/idemkv/idem"
)

const scopeName = "github.com/idemkv/idemkv/idemotel"

// These attributes have few values, and label metrics too.
const (
	callKey      = attribute.Key("idemkv.call.name")
	answerKey    = attribute.Key("idemkv.answer")
	stateKey     = attribute.Key("idemkv.record.state")
	errorTypeKey = attribute.Key("error.type")
)

// These are for spans alone.
const (
	attemptKey   = attribute.Key("idemkv.record.attempt")
	foundKey     = attribute.Key("idemkv.found.count")
	batchSizeKey = attribute.Key("idemkv.batch.size")
	// batchAnswers is followed by an answer's name, and counts the items that got it.
	batchAnswers = "idemkv.batch.answers."
)

// phaseNames name a phase's histogram, and its attribute on a span.
var phaseNames = [...]string{idem.PhaseWait: "idemkv.call.wait.duration", idem.PhaseSync: "idemkv.call.sync.duration"}

// A callKind is a method of the store. Each kind of update has its own, which is its number.
type callKind uint8

const (
	invalidUpdateCall callKind = 0
	claimCall         callKind = callKind(idem.Void) + iota
	getCall
	eraseCall
	findCall
	indeterminateCall
	claimBatchCall
	updateBatchCall
	callKinds
)

func updateCall(kind idem.UpdateKind) callKind {
	if kind > idem.Void {
		return invalidUpdateCall
	}
	return callKind(kind)
}

func (k callKind) String() string {
	return cmp.Or([callKinds]string{
		invalidUpdateCall: "update", claimCall: "claim", getCall: "get", eraseCall: "erase", findCall: "find",
		indeterminateCall: "indeterminate", claimBatchCall: "claim_batch", updateBatchCall: "update_batch",
	}[k], idem.UpdateKind(k).String())
}

// isError reports whether the store failed to give an answer. A caller who hangs up is no fault of the store.
func isError(a idem.Answer) bool {
	return a == idem.AnswerUnavailable || a == idem.AnswerClosed || a == idem.AnswerTimeout || a == idem.AnswerOther
}

// buckets run from a replay in memory to a long wait. OpenTelemetry's default ones are made for milliseconds.
var buckets = metric.WithExplicitBucketBoundaries(
	1e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

// instruments are what one wrapper records with.
type instruments struct {
	tracer   trace.Tracer
	duration metric.Float64Histogram
	phases   [len(phaseNames)]metric.Float64Histogram
	answers  metric.Int64Counter
	gauges   metric.Registration // nil if the store has no Stats

	// labels are made once, since sorting attributes into a set costs more than a replay.
	labels [callKinds]callLabels
}

type callLabels struct {
	spanName string
	span     []trace.SpanStartOption
	byAnswer [idem.AnswerOther + 1]answerLabels
}

type answerLabels struct {
	span   []attribute.KeyValue
	record []metric.RecordOption
	add    []metric.AddOption
}

func labelsOf(kind callKind, common []attribute.KeyValue) callLabels {
	common = append(slices.Clone(common), callKey.String(kind.String()))
	labels := callLabels{spanName: "idemkv " + kind.String(), span: []trace.SpanStartOption{trace.WithAttributes(common...)}}
	for answer := idem.AnswerOK; answer <= idem.AnswerOther; answer++ {
		own := []attribute.KeyValue{answerKey.String(answer.String())}
		if isError(answer) {
			own = append(own, errorTypeKey.String(answer.String()))
		}
		set := metric.WithAttributes(slices.Concat(common, own)...)
		labels.byAnswer[answer] = answerLabels{own, []metric.RecordOption{set}, []metric.AddOption{set}}
	}
	return labels
}

func (w *wrapper) instrument(opts Options) error {
	if opts.TracerProvider == nil {
		opts.TracerProvider = otel.GetTracerProvider()
	}
	if opts.MeterProvider == nil {
		opts.MeterProvider = otel.GetMeterProvider()
	}
	for kind := range callKinds {
		w.labels[kind] = labelsOf(kind, opts.Attributes)
	}
	w.tracer = opts.TracerProvider.Tracer(scopeName)
	meter := opts.MeterProvider.Meter(scopeName)

	var errs error
	histogram := func(name, description string) metric.Float64Histogram {
		h, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description), buckets)
		errs = errors.Join(errs, err)
		return h
	}
	w.duration = histogram("idemkv.call.duration", "Duration of calls to the store.")
	w.phases[idem.PhaseWait] = histogram(phaseNames[idem.PhaseWait], "Time that a call waited for an attempt in flight.")
	w.phases[idem.PhaseSync] = histogram(phaseNames[idem.PhaseSync], "Time that a call waited for its writes to become durable.")
	answers, err := meter.Int64Counter("idemkv.call.answers", metric.WithUnit("{answer}"),
		metric.WithDescription("Answers of the store. Each item of a batch counts as a call of its own."))
	if w.answers, err = answers, errors.Join(errs, err); err != nil {
		return err
	}
	if store, ok := w.store.(statser); ok {
		w.gauges, err = observeStats(meter, store, opts.Attributes)
	}
	return err
}

// endGauges stops the gauges. A second call does nothing.
func (in *instruments) endGauges() {
	if in.gauges == nil {
		return
	}
	if err := in.gauges.Unregister(); err != nil {
		otel.Handle(err)
	}
}
