// Package admin holds the operator's verbs and their JSON. [Local] carries them
// out on a store. Package idemadmin serves a Local over HTTP, and [Client] calls
// that, so the command sees one [Service] wherever the store is.
package admin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
)

// The verbs, which are also the last segments of their URLs.
const (
	VerbGet         = "get"
	VerbFind        = "find"
	VerbUnresolved  = "unresolved"
	VerbResolve     = "resolve"
	VerbResolveMany = "resolve-many"
	VerbErase       = "erase"
	VerbStats       = "stats"
	VerbBackup      = "backup"
	VerbCompact     = "compact"
)

// The media types of the handler's answers.
const (
	JSONType    = "application/json"
	ProblemType = "application/problem+json"
	BackupType  = "application/vnd.idemkv.backup"
)

// Each answer has VersionHeader, which tells it from a proxy's or another server's.
const (
	VersionHeader = "Idemkv-Admin"
	Version       = "1"
)

// A Service answers an operator. Only Backup and Exporter reveal a result or a checkpoint.
type Service interface {
	Get(ctx context.Context, id Identity) (Record, error)
	Find(ctx context.Context, q Query, each func(Record) error) (Summary, error)
	Unresolved(ctx context.Context, q Backlog, each func(Record) error) (Summary, error)
	Resolve(ctx context.Context, r Resolution) (Resolved, error)
	ResolveMany(ctx context.Context, b Batch) (BatchAnswer, error)
	Erase(ctx context.Context, e Erasure) (Record, error)
	Stats(ctx context.Context) (Stats, error)
	// Backup has written a whole backup if and only if it returns nil.
	Backup(ctx context.Context, w io.Writer) error
	Compact(ctx context.Context) error
	Exporter() (idem.Exporter, error)
}

// A Search is Find or Unresolved with its query filled in. It calls each for every record.
type Search func(each func(Record) error) (Summary, error)

// An Identity names a record.
type Identity struct {
	Scope Name `json:"scope"`
	Key   Name `json:"key"`
}

// A Backlog selects indeterminate and quarantined records.
type Backlog struct {
	Scope     Name `json:"scope,omitzero"`
	Operation Name `json:"operation,omitzero"`
	// Since and Until select Since <= Record.CreatedAt < Until.
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`
	// Limit ends the search after that many records. Zero is no limit.
	Limit int `json:"limit,omitzero"`
}

// A Query is an idem.Query that cannot ask for results.
type Query struct {
	Backlog
	Key       Name  `json:"key,omitzero"`
	Reference Name  `json:"reference,omitzero"`
	RequestID Name  `json:"requestId,omitzero"`
	State     State `json:"state,omitzero"`
}

// A State is a query's filter on state. It refuses idem.StateFree, which would match every record.
type State idem.State

const errState = badValue("must be in-flight, completed, failed, indeterminate or quarantined")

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

	// Only Unresolved sets the rest, so that nobody reads an empty list as "all is well".

	// InFlight counts the scope's attempts that still have a lease. Those whose
	// process has died become indeterminate when it runs out.
	InFlight int `json:"inFlight,omitzero"`
	// LeasesUntil is when the last of those leases runs out, if none is renewed.
	LeasesUntil time.Time `json:"leasesUntil,omitzero"`
	// OtherScopes counts the unresolved records that the scope left out, before any limit was reached.
	OtherScopes int `json:"otherScopes,omitzero"`
	// FilteredOut counts those of the scope that the operation or the times left out.
	FilteredOut int `json:"filteredOut,omitzero"`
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

// A Record is what an operator may see of an idem.Record. It has no result or
// checkpoint, and no fingerprint, from which a short payload could be guessed.
type Record struct {
	Identity
	State      idem.State `json:"state"`
	Attempt    string     `json:"attempt"`
	Operation  Name       `json:"operation,omitzero"`
	Reference  Name       `json:"reference,omitzero"`
	RequestIDs []Name     `json:"requestIds"`
	HasResult  bool       `json:"hasResult"`
	ResultType Name       `json:"resultType,omitzero"`
	// HTTPStatus is that of the response that idemhttp replays. A search has it and Steps only if
	// it names a key, a reference or a request ID, because others read no results.
	HTTPStatus int       `json:"httpStatus,omitzero"`
	Steps      []Step    `json:"steps,omitzero"`
	Restored   bool      `json:"restored,omitzero"`
	CreatedAt  time.Time `json:"createdAt"`
	UpdatedAt  time.Time `json:"updatedAt"`
	LeaseUntil time.Time `json:"leaseUntil,omitzero"`
	ExpiresAt  time.Time `json:"expiresAt,omitzero"`
	// Resolution tells of the latest finding about the record or one of its steps.
	Resolution Attribution `json:"resolution,omitzero"`
}

// An Attribution is an idem.Resolution whose JSON is safe on a terminal. A reconciler can store any text.
type Attribution struct {
	Actor  Opaque `json:"actor"`
	Reason Opaque `json:"reason,omitzero"`
}

// Printable returns s as it is if a reader can see exactly what it holds, and
// otherwise as a quoted Go string.
func Printable[S ~string](text S) string {
	s := string(text)
	hidden := func(r rune) bool { return r == '"' || r == utf8.RuneError || !strconv.IsPrint(r) }
	if strings.ContainsFunc(s, hidden) || s != strings.TrimSpace(s) || s == "-" {
		return strconv.Quote(s)
	}
	return s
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
		HTTPStatus: response.Status, Steps: stepsOf(rec), Restored: rec.Restored,
		CreatedAt: rec.CreatedAt.UTC(), UpdatedAt: rec.UpdatedAt.UTC(),
		LeaseUntil: rec.LeaseUntil.UTC(), ExpiresAt: rec.ExpiresAt.UTC(),
		Resolution: Attribution{Opaque(rec.Resolution.Actor), Opaque(rec.Resolution.Reason)},
	}
}

// ErrDenied means that the authoriser or the cross-site check refused a request.
var ErrDenied = errors.New("idemkv: not authorised")

// A Problem is an error in the form of RFC 9457. It matches the error that its Code stands for.
type Problem struct {
	Status int    `json:"status"`
	Code   string `json:"code"`
	Detail string `json:"detail"`
	// Horizon comes with "not-found".
	Horizon *idem.Horizon `json:"horizon,omitzero"`
}

// kinds gives each error its code and status. The first match wins, so a cause
// comes before any error that wraps it.
var kinds = []struct {
	err    error
	code   string
	status int
}{
	{ErrDenied, "denied", http.StatusForbidden},
	{idem.ErrNotFound, "not-found", http.StatusNotFound},
	{idem.ErrStale, "stale", http.StatusConflict},
	{idem.ErrInFlight, "in-flight", http.StatusConflict},
	{idem.ErrTooSoon, "too-soon", http.StatusConflict},
	{idem.ErrIndeterminate, "indeterminate", http.StatusConflict},
	{idem.ErrTooLarge, "too-large", http.StatusRequestEntityTooLarge},
	{idem.ErrInvalid, "invalid", http.StatusBadRequest},
	{errors.ErrUnsupported, "unsupported", http.StatusNotImplemented},
	{idem.ErrQuarantined, "quarantined", http.StatusConflict},
	{idem.ErrDamaged, "damaged", http.StatusServiceUnavailable},
	{idem.ErrUnavailable, "unavailable", http.StatusServiceUnavailable},
	{idem.ErrClosed, "closed", http.StatusServiceUnavailable},
}

// ProblemOf describes any error.
func ProblemOf(err error) *Problem {
	if p, ok := errors.AsType[*Problem](err); ok {
		return p
	}
	for _, kind := range kinds {
		if errors.Is(err, kind.err) {
			return &Problem{Status: kind.status, Code: kind.code, Detail: err.Error()}
		}
	}
	return &Problem{Status: http.StatusInternalServerError, Code: "internal", Detail: err.Error()}
}

func (p *Problem) Error() string { return p.Detail }

func (p *Problem) Unwrap() error {
	for _, kind := range kinds {
		if kind.code == p.Code {
			return kind.err
		}
	}
	return nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", idem.ErrInvalid, fmt.Sprintf(format, args...))
}

func unreadable(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: its answer is cut short or unreadable (the service's log may say why): %w", idem.ErrUnavailable, err)
}
