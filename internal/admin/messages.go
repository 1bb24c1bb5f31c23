package admin

import (
	"time"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
)

// An Identity names a record.
type Identity struct {
	Scope Name `json:"scope"`
	Key   Name `json:"key"`
}

// A Backlog selects indeterminate records.
type Backlog struct {
	Scope Name `json:"scope,omitzero"`
	// Limit ends the search after that many records. Zero is no limit.
	Limit int `json:"limit,omitzero"`
}

// A Query is an idem.Query that cannot ask for results.
type Query struct {
	Backlog
	// Key without Scope makes an engine read every record.
	Key       Name      `json:"key,omitzero"`
	Reference Name      `json:"reference,omitzero"`
	RequestID Name      `json:"requestId,omitzero"`
	State     State     `json:"state,omitzero"`
	Since     time.Time `json:"since,omitzero"`
	Until     time.Time `json:"until,omitzero"`
}

// A State is one that a record can have. To a query, idem.StateFree would mean any.
type State idem.State

const errState = badValue("must be in-flight, completed, failed or indeterminate")

// MarshalText implements encoding.TextMarshaler.
func (s State) MarshalText() ([]byte, error) { return idem.State(s).MarshalText() }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *State) UnmarshalText(text []byte) error {
	if state := (*idem.State)(s); state.UnmarshalText(text) != nil || *state == idem.StateFree {
		return errState
	}
	return nil
}

// A Summary follows the records of a search.
type Summary struct {
	Count int `json:"count"`
	// More is set if the limit left records out.
	More    bool         `json:"more"`
	Horizon idem.Horizon `json:"horizon"`

	// The rest comes with Unresolved, and keeps an empty list from passing for "all is well".

	// InFlight counts the scope's attempts that still have a lease. Those whose
	// process has died become indeterminate when it runs out.
	InFlight int `json:"inFlight,omitzero"`
	// LeasesUntil is when the last of those leases runs out, if none is renewed.
	LeasesUntil time.Time `json:"leasesUntil,omitzero"`
	// OtherScopes counts the indeterminate records that the scope left out, before any limit was reached.
	OtherScopes int `json:"otherScopes,omitzero"`
}

// An Erasure asks for a record's result and checkpoint to be removed.
type Erasure struct {
	Identity
	Reason string `json:"reason"`
}

// Resolved is the answer to a Resolution.
type Resolved struct {
	State idem.State `json:"state"`
}

// A Record is what an operator may see of an idem.Record. It lacks the
// fingerprint too, against which a short payload could be guessed.
type Record struct {
	Identity
	State      idem.State `json:"state"`
	Attempt    string     `json:"attempt"`
	Operation  Name       `json:"operation,omitzero"`
	Reference  Name       `json:"reference,omitzero"`
	RequestIDs []Name     `json:"requestIds"`
	HasResult  bool       `json:"hasResult"`
	ResultType Name       `json:"resultType,omitzero"`
	// HTTPStatus is that of the response that idemhttp replays. A search has it only if
	// it names a key, a reference or a request ID, because others read no results.
	HTTPStatus int       `json:"httpStatus,omitzero"`
	Restored   bool      `json:"restored,omitzero"`
	CreatedAt  time.Time `json:"createdAt"`
	UpdatedAt  time.Time `json:"updatedAt"`
	LeaseUntil time.Time `json:"leaseUntil,omitzero"`
	ExpiresAt  time.Time `json:"expiresAt,omitzero"`
}

func recordOf(rec *idem.Record) Record {
	ids := make([]Name, len(rec.RequestIDs))
	for i, id := range rec.RequestIDs {
		ids[i] = Name(id)
	}
	response, _ := idemhttp.ParseResult(rec.Result) // any other result has no status
	return Record{
		Identity: Identity{Name(rec.Scope), Name(rec.Key)}, State: rec.State, Attempt: rec.AttemptID(),
		Operation: Name(rec.Operation), Reference: Name(rec.Reference), RequestIDs: ids,
		HasResult: rec.State.Settled() && !rec.NoResult, ResultType: Name(rec.Result.Type),
		HTTPStatus: response.Status, Restored: rec.Restored,
		CreatedAt: rec.CreatedAt.UTC(), UpdatedAt: rec.UpdatedAt.UTC(),
		LeaseUntil: rec.LeaseUntil.UTC(), ExpiresAt: rec.ExpiresAt.UTC(),
	}
}
