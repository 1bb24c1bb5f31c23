// Package idemotel gives any idem.Store OpenTelemetry spans and metrics, by wrapping it.
//
// A span shows a call's answer, how long it waited for an attempt in flight, and how
// long its write took to become durable. A refusal is an answer, and not an error.
//
// Nothing that comes from a request is recorded: no key, scope, reference, request ID,
// payload or result, and no operation, whose path can hold IDs. Nor is an error's text.
// docs/integrations.md lists the spans and metrics.
//
// pgstore's transaction methods stay on the store itself. A token from the wrapper is
// good there. They have no span, but the metrics named idemkv.store.* count them.
package idemotel

import (
	"context"
	"fmt"
	"io"
	"reflect"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/idemkv/idemkv/driver"
	"github.com/idemkv/idemkv/idem"
)

// Options configures Wrap. The zero value uses the global providers.
type Options struct {
	// TracerProvider makes the spans. The default is otel.GetTracerProvider().
	TracerProvider trace.TracerProvider
	// MeterProvider makes the metrics. The default is otel.GetMeterProvider().
	MeterProvider metric.MeterProvider
	// Attributes go on every span and metric. With several stores in one process, give
	// each a name here, or their gauges overwrite each other.
	Attributes []attribute.KeyValue
}

// A Store has the methods that the engine, pgstore and every other store on package driver share.
type Store interface {
	idem.Batcher
	idem.Operable
	io.Closer
	Health() error
	Ready() error
	Shutdown(ctx context.Context) error

	Complete(ctx context.Context, tok idem.Token, res idem.Result) error
	Fail(ctx context.Context, tok idem.Token, res idem.Result) error
	Release(ctx context.Context, tok idem.Token) error
	Abandon(ctx context.Context, tok idem.Token) error
}

// Wrap returns store with spans and metrics. It also has Backup and Compact if store does,
// so that idemadmin finds them. Closing either closes both, and ends the gauges.
func Wrap(store Store, opts Options) (Store, error) { return WrapAs[Store](store, opts) }

// WrapAs is Wrap for a store that lacks some methods of [Store]. S is the interface that
// the caller needs, such as idem.Store or idem.Operable.
//
// Whatever S is, the result is an idem.Batcher, idem.Finder, idem.Operable, io.Closer,
// storetest.Compacter or storetest.Drainer, and has Backup or Ready, exactly if store does.
func WrapAs[S idem.Store](store S, opts Options) (S, error) {
	var none S
	if any(store) == nil {
		return none, fmt.Errorf("%w: the store is nil", idem.ErrInvalid)
	}
	w := &wrapper{store: store}
	w.Shorthands = driver.ShorthandsOf(w)
	wrapped, ok := combine(partsOf(w)).(S)
	if !ok {
		return none, fmt.Errorf("%w: a wrapped store is no %v; name an interface, as in WrapAs[idem.Store]", idem.ErrInvalid, reflect.TypeFor[S]())
	}
	if err := w.instrument(opts); err != nil {
		return none, fmt.Errorf("idemotel: %w", err)
	}
	return wrapped, nil
}

// The optional methods of a store, in the groups in which other packages ask for them.
type (
	batcher interface {
		ClaimBatch(context.Context, []idem.Request) []idem.ClaimAnswer
		UpdateBatch(context.Context, []idem.TokenUpdate) []idem.UpdateAnswer
	}
	finder interface {
		Find(context.Context, idem.Query) records
		Indeterminate(context.Context) records
	}
	operable interface {
		finder
		statser
		Erase(ctx context.Context, scope, key, reason string) (idem.Record, error)
		Horizon(context.Context) (idem.Horizon, error)
	}
	statser interface {
		Stats(context.Context) (idem.Stats, error)
	}
	compacter interface{ Compact(context.Context) error }
	backuper  interface {
		Backup(context.Context, io.Writer) (time.Time, error)
	}
	readier interface{ Ready() error }
	drainer interface {
		readier
		Health() error
		Shutdown(context.Context) error
	}
	closer interface{ Close() error }
)

//go:generate go run ./internal/gen combine.go

// parts are the groups of methods that a wrapped store gets. Those that it lacks are nil.
type parts struct {
	wrapper   *wrapper
	batcher   batcher
	finder    finder
	operable  operable
	compacter compacter
	backuper  backuper
	readier   readier
	drainer   drainer
	closer    closer
}

func partsOf(w *wrapper) parts {
	p := parts{wrapper: w}
	if store, ok := w.store.(batcher); ok {
		p.batcher = tracedBatcher{w, store}
	}
	if store, ok := w.store.(operable); ok {
		p.operable = tracedOperable{tracedFinder{w, store}, store}
	} else if store, ok := w.store.(finder); ok {
		p.finder = tracedFinder{w, store}
	}
	if store, ok := w.store.(drainer); ok {
		p.drainer = gaugedDrainer{store, w}
	} else {
		p.readier, _ = w.store.(readier)
	}
	if store, ok := w.store.(closer); ok {
		p.closer = gaugedCloser{store, w}
	}
	p.compacter, _ = w.store.(compacter)
	p.backuper, _ = w.store.(backuper)
	return p
}

// Unwrap lets idemadmin reach the store itself for a copy, which is not traced.
func (w *wrapper) Unwrap() idem.Store { return w.store }
