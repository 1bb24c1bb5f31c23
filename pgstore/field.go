package pgstore

import (
	"encoding/hex"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// A field is a value that a statement takes from each write, as w.name.
type field struct {
	name, sqlType string
	one           func(*write) any
	each          func([]*write) any
	// isSet is nil if every write has the field. A statement for writes that all
	// lack it has the constant unset in its place.
	isSet func(*write) bool
	unset string
}

func fieldOf[T any](name, sqlType string, get func(*write) T) field {
	return field{name: name, sqlType: sqlType, one: func(w *write) any { return get(w) }, each: func(writes []*write) any {
		values := make([]T, len(writes))
		for i, w := range writes {
			values[i] = get(w)
		}
		return values
	}}
}

func (f field) optional(unset string, isSet func(*write) bool) field {
	f.unset, f.isSet = unset, isSet
	return f
}

func flagField(name string, get func(*write) bool) field {
	return fieldOf(name, "boolean", get).optional("false", get)
}

func timeField(name string, get func(*write) pgtype.Timestamptz) field {
	return fieldOf(name, "timestamptz", get).optional("NULL", func(w *write) bool { return get(w).Valid })
}

// deadlineField is the interval from UpdatedAt to a deadline.
func deadlineField(name string, get func(*write) time.Time) field {
	return fieldOf(name, "interval", func(w *write) pgtype.Interval { return w.after(get(w)) }).
		optional("NULL", func(w *write) bool { return !get(w).IsZero() })
}

// bytesField is NULL where get is empty.
func bytesField[T string | []byte](name string, get func(*write) T) field {
	return fieldOf(name, "bytea", func(w *write) []byte {
		if value := get(w); len(value) > 0 {
			return []byte(value)
		}
		return nil
	}).optional("NULL", func(w *write) bool { return len(get(w)) > 0 })
}

// fields has at most 32 elements, each with a bit in a shape.
var fields = []field{
	fieldOf("revision", "bigint", func(w *write) int64 { return w.next.revision }),
	fieldOf("lock", "bigint", func(w *write) int64 { return w.lock }),
	fieldOf("replaced", "bigint", func(w *write) int64 { return w.from }),
	flagField("while_live", func(w *write) bool { return w.whileLive }),
	timeField("clock", func(w *write) pgtype.Timestamptz { return w.clock }),
	timeField("created_at", func(w *write) pgtype.Timestamptz {
		return pgtype.Timestamptz{Time: w.next.CreatedAt, Valid: !w.fresh}
	}),
	timeField("updated_at", func(w *write) pgtype.Timestamptz {
		return pgtype.Timestamptz{Time: w.next.UpdatedAt, Valid: !w.restamps()}
	}),
	deadlineField("lease_for", func(w *write) time.Time { return w.next.LeaseUntil }),
	deadlineField("expires_after", func(w *write) time.Time { return w.next.ExpiresAt }),
	fieldOf("lease_ns", "bigint", func(w *write) int64 { return int64(w.next.Lease) }),
	fieldOf("retention_ns", "bigint", func(w *write) int64 { return int64(w.next.Retention) }),
	fieldOf("attempt", "integer", func(w *write) int32 { return int32(w.next.Attempt) }),
	fieldOf("state", "smallint", func(w *write) int16 { return int16(w.next.State) }),
	flagField("no_result", func(w *write) bool { return w.next.NoResult }),
	bytesField("scope", func(w *write) string { return w.next.Scope }),
	bytesField("key", func(w *write) string { return w.next.Key }),
	bytesField("operation", func(w *write) string { return w.next.Operation }),
	bytesField("fingerprint", func(w *write) []byte { return w.next.Fingerprint[:] }),
	bytesField("fence", func(w *write) []byte { return w.next.Fence[:] }),
	bytesField("request_id", firstRequestID),
	fieldOf("later_request_ids", "text", laterRequestIDs),
	bytesField("reference", func(w *write) string { return w.next.Reference }),
	bytesField("checkpoint", func(w *write) []byte { return w.next.Checkpoint }),
	bytesField("result_type", func(w *write) string { return w.next.Result.Type }),
	bytesField("result", func(w *write) []byte { return w.next.Result.Body }),
}

func firstRequestID(w *write) string {
	if len(w.next.RequestIDs) == 0 {
		return ""
	}
	return w.next.RequestIDs[0]
}

// laterRequestIDs returns an array's text, because unnest would flatten an array of arrays.
func laterRequestIDs(w *write) pgtype.Text {
	if len(w.next.RequestIDs) < 2 {
		return pgtype.Text{}
	}
	var elements []string
	for _, id := range w.next.RequestIDs[1:] {
		elements = append(elements, `\\x`+hex.EncodeToString([]byte(id)))
	}
	return pgtype.Text{String: "{" + strings.Join(elements, ",") + "}", Valid: true}
}
