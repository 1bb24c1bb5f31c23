package admin

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/idemkv/idemkv"
)

// ErrDenied means that the authoriser or the cross-site check refused a request.
var ErrDenied = errors.New("idemkv: not authorised")

// A Problem is an error in the form of RFC 9457. It matches the error that its Code stands for.
type Problem struct {
	Status int    `json:"status"`
	Code   string `json:"code"`
	Detail string `json:"detail"`
	// Horizon comes with "not-found".
	Horizon *idemkv.Horizon `json:"horizon,omitzero"`
}

// kinds has a cause before the error that wraps it.
var kinds = []struct {
	err    error
	code   string
	status int
}{
	{ErrDenied, "denied", http.StatusForbidden},
	{idemkv.ErrNotFound, "not-found", http.StatusNotFound},
	{idemkv.ErrStale, "stale", http.StatusConflict},
	{idemkv.ErrInFlight, "in-flight", http.StatusConflict},
	{idemkv.ErrTooSoon, "too-soon", http.StatusConflict},
	{idemkv.ErrIndeterminate, "indeterminate", http.StatusConflict},
	{idemkv.ErrTooLarge, "too-large", http.StatusRequestEntityTooLarge},
	{idemkv.ErrInvalid, "invalid", http.StatusBadRequest},
	{errors.ErrUnsupported, "unsupported", http.StatusNotImplemented},
	{idemkv.ErrDamaged, "damaged", http.StatusServiceUnavailable},
	{idemkv.ErrUnavailable, "unavailable", http.StatusServiceUnavailable},
	{idemkv.ErrClosed, "closed", http.StatusServiceUnavailable},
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
	return fmt.Errorf("%w: %s", idemkv.ErrInvalid, fmt.Sprintf(format, args...))
}

func unreadable(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: its answer is cut short or unreadable (the service's log may say why): %w", idemkv.ErrUnavailable, err)
}
