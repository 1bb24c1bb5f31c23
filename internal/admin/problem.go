package admin

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/idemkv/idemkv/idem"
)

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
