package admin

import (
	"cmp"
	"errors"
	"mime"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/idemkv/idemkv/idem"
)

// A Resolution is an operator's finding about an indeterminate record.
type Resolution struct {
	Identity
	// Attempt is Record.Attempt as it was when the investigation began.
	Attempt string `json:"attempt"`
	// Outcome is complete, fail or void.
	Outcome string `json:"outcome"`
	Reason  string `json:"reason"`
	// Complete and fail need one of Result and NoResult, since neither can be changed later.
	Result   *Result `json:"result,omitzero"`
	NoResult bool    `json:"noResult,omitzero"`
}

// A Result is what retries are to get.
type Result struct {
	// Type is the body's media type. The default is application/json.
	Type Name   `json:"type,omitzero"`
	Body Opaque `json:"body"`
	// Status makes the result an HTTP response that idemhttp replays.
	Status  int                     `json:"status,omitzero"`
	Headers map[string]HeaderValues `json:"headers,omitzero"`
	// AsGiven stores a result that does not seem to fit its record. See checkFit and checkFinal.
	AsGiven bool `json:"asGiven,omitzero"`
}

// FailureType is the type under which DoValue stores a failure with its Reason. See docs/format.md.
const FailureType = "application/vnd.idemkv.failure+json"

var attemptForm = regexp.MustCompile(`^[0-9]+-[0-9a-z]+$`)

func (r *Resolution) attempt() string { return strings.ToLower(strings.TrimSpace(r.Attempt)) }

var outcomes = map[string]idem.UpdateKind{
	"complete": idem.Complete, "completed": idem.Complete,
	"fail": idem.Fail, "failed": idem.Fail,
	"void": idem.Void, "voided": idem.Void,
}

// update returns the resolution's update, without the reason.
func (r *Resolution) update() (u idem.Update, err error) {
	u.Kind, u.NoResult = outcomes[strings.ToLower(strings.TrimSpace(r.Outcome))], r.NoResult
	switch {
	case !attemptForm.MatchString(r.attempt()):
		return u, invalid("attempt must be the whole attempt that get shows and nothing else, such as 1-hd3k9x2m0a")
	case u.Kind == 0:
		return u, invalid("outcome must be complete, fail or void")
	case u.Kind == idem.Void && (r.Result != nil || r.NoResult):
		return u, invalid("void frees the key, and has no result")
	case u.Kind != idem.Void && (r.Result != nil) == r.NoResult:
		return u, invalid("%s needs either a result for retries or noResult (the command's --result-file or --no-result)", u.Kind)
	case r.Result != nil:
		u.Result, err = r.Result.encode(u.Kind)
	}
	return u, err
}

func (r *Result) encode(kind idem.UpdateKind) (idem.Result, error) {
	res := idem.Result{Type: cmp.Or(string(r.Type), idem.JSONType), Body: []byte(r.Body)}
	if err := checkType(res); err != nil {
		return res, err
	}
	if res.Type == FailureType && kind != idem.Fail {
		return res, invalid("the result has a failure's reason, so the outcome must be fail")
	}
	emptyResponse := r.Status != 0 && r.Body == ""
	// No retry could decode it, and the record would be settled for good.
	if IsJSON(res.Type) && !emptyResponse {
		if syntax, bad := errors.AsType[*jsontext.SyntacticError](json.Unmarshal(res.Body, new(jsontext.Value))); bad {
			return res, invalid("the result is not one JSON value in UTF-8: see byte %d; if it is not meant to be JSON, give its type", syntax.ByteOffset)
		}
	}
	if r.Status != 0 {
		return r.response(kind, res)
	}
	if len(r.Headers) > 0 {
		return res, invalid("headers need an HTTP status")
	}
	return res, nil
}

// IsJSON reports whether a Result.Type is that of JSON.
func IsJSON(mediaType string) bool {
	bare, _, _ := mime.ParseMediaType(cmp.Or(mediaType, idem.JSONType))
	return bare == idem.JSONType || strings.HasSuffix(bare, "+json")
}
