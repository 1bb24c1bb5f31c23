package idemkv

import "log/slog"

// EventKind says what an Event reports.
type EventKind uint8

// The kinds of event.
const (
	// EventClaimed is a claim that acquired a key; with Attempt above 1, a take-over.
	EventClaimed EventKind = iota + 1
	// EventReplayed is a claim that got ErrCompleted or ErrFailed.
	EventReplayed
	// EventUpdated is an update that changed a record.
	EventUpdated
	// EventErased is a successful Erase.
	EventErased
	// EventRefused is a claim or an update that got any other error.
	EventRefused
)

// String returns the kind's name in lower case.
func (k EventKind) String() string {
	return nameOf(int(k), "", "claimed", "replayed", "updated", "erased", "refused")
}

// An Event is one transition, replay or refusal, as an observer sees it.
type Event struct {
	Kind EventKind
	// Update is the kind of the update, or zero if the call was not one.
	Update     UpdateKind
	Scope, Key string
	Operation  string
	// RequestID is the call's, or else that of the attempt that an update changed.
	RequestID string
	// OriginalRequestID is the record's first request ID, if the call was a claim that
	// was replayed or refused. No record holds such a claim's own RequestID, so this
	// event is what leads from it to the record.
	OriginalRequestID string
	Reference         string
	// State and Attempt are the record's after the call, if it returned one.
	State   State
	Attempt int
	Reason  string
	// Err is the call's error.
	Err error
}

// LogValue implements slog.LogValuer. It leaves out the key.
func (ev Event) LogValue() slog.Value {
	attrs := []slog.Attr{slog.String("kind", ev.Kind.String()), slog.String("scope", ev.Scope)}
	add := func(name, value string) {
		if value != "" {
			attrs = append(attrs, slog.String(name, value))
		}
	}
	if ev.Update != 0 {
		add("update", ev.Update.String())
	}
	add("operation", ev.Operation)
	add("request_id", ev.RequestID)
	add("original_request_id", ev.OriginalRequestID)
	add("reference", ev.Reference)
	add("reason", ev.Reason)
	if ev.Attempt > 0 {
		attrs = append(attrs, slog.String("state", ev.State.String()), slog.Int("attempt", ev.Attempt))
	}
	if ev.Err != nil {
		add("error", ev.Err.Error())
	}
	return slog.GroupValue(attrs...)
}
