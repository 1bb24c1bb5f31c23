package admin

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"mime"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/idemhttp"
)

// A Resolution is an operator's finding about an indeterminate or quarantined record.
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
	// Step limits the finding to that step, whose value is Result. A retry then resumes the record.
	Step Name `json:"step,omitzero"`
	// AllSteps is needed to complete or fail a whole record that has steps.
	AllSteps bool `json:"allSteps,omitzero"`
	// AllowRerun is needed to void a quarantined record. See checkQuarantined.
	AllowRerun bool `json:"allowRerun,omitzero"`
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

// Check returns an error if r is wrong whatever its record holds.
func (r *Resolution) Check() error {
	_, err := r.update()
	if err == nil {
		_, err = cleanReason(r.Reason, idem.MaxReasonBytes)
	}
	return cmp.Or(err, idem.CheckIdentity(string(r.Scope), string(r.Key)))
}

// Agrees reports whether r and other, which have passed Check, would store the same. Their reasons may differ.
func (r *Resolution) Agrees(other *Resolution) bool {
	a, _ := r.update()
	b, _ := other.update()
	return a.Kind == b.Kind && r.Step == other.Step && a.AllSteps == b.AllSteps && r.AllowRerun == other.AllowRerun &&
		a.NoResult == b.NoResult && sameResult(a.Result, b.Result)
}

func sameResult(a, b idem.Result) bool { return a.Type == b.Type && bytes.Equal(a.Body, b.Body) }

// FailureResult returns the result that DoValue stores for a failure with a Reason. The value is JSON, or empty.
func FailureResult(reason, value string) (*Result, error) {
	body, err := json.Marshal(struct {
		Reason string         `json:"reason"`
		Value  jsontext.Value `json:"value"`
	}{reason, jsontext.Value(cmp.Or(value, "null"))})
	if err != nil { // its text can quote the value
		return nil, invalid("a failure's reason must be UTF-8, and its result one JSON value")
	}
	return &Result{Type: FailureType, Body: Opaque(body)}, nil
}

// ParseHeaders takes NAME=VALUE, and NAME: VALUE as curl does. A name can hold neither separator.
func ParseHeaders(lines []string) (map[string]HeaderValues, error) {
	if len(lines) == 0 {
		return nil, nil
	}
	headers := make(map[string]HeaderValues)
	for _, line := range lines {
		i := strings.IndexAny(line, "=:")
		if i < 0 {
			return nil, invalid("a header must be NAME=VALUE")
		}
		name := http.CanonicalHeaderKey(strings.TrimSpace(line[:i]))
		headers[name] = append(headers[name], strings.TrimSpace(line[i+1:]))
	}
	return headers, nil
}

// update returns the resolution's update, without the reason.
func (r *Resolution) update() (u idem.Update, err error) {
	u.Kind, u.NoResult, u.AllSteps = outcomes[strings.ToLower(strings.TrimSpace(r.Outcome))], r.NoResult, r.AllSteps
	switch {
	case !attemptForm.MatchString(r.attempt()):
		return u, invalid("attempt must be the whole attempt that get shows and nothing else, such as 1-hd3k9x2m0a")
	case u.Kind == 0:
		return u, invalid("outcome must be complete, fail or void")
	case u.Kind == idem.Void && (r.Result != nil || r.NoResult):
		return u, invalid("void frees the key, and has no result")
	case u.Kind != idem.Void && (r.Result != nil) == r.NoResult:
		return u, invalid("%s needs either a result for retries or noResult (the command's --result-file or --no-result)", u.Kind)
	case u.Kind != idem.Void && r.AllowRerun:
		return u, invalid("allowRerun (the command's --allow-rerun) is only for void")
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
	// Invalid JSON would settle the record for good with a result that no retry can decode.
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

// response wraps content in the envelope that idemhttp replays.
func (r *Result) response(kind idem.UpdateKind, content idem.Result) (idem.Result, error) {
	// A client that is told of an error after a charge may well charge again under a new key.
	switch {
	case kind == idem.Complete && (r.Status < 200 || r.Status > 399):
		return content, invalid("complete tells retries of a success, so its HTTP status must be 200 to 399, not %d", r.Status)
	case kind == idem.Fail && (r.Status < 400 || r.Status > 499):
		return content, invalid("fail tells retries of a final refusal, so its HTTP status must be 400 to 499, not %d", r.Status)
	case r.Body != "" && (r.Status == http.StatusNoContent || r.Status == http.StatusNotModified):
		return content, invalid("HTTP status %d cannot have a body", r.Status)
	}
	header := make(http.Header)
	if r.Body != "" || r.Type != "" {
		if bare, _, err := mime.ParseMediaType(content.Type); err != nil || !strings.Contains(bare, "/") {
			return content, invalid("the result's type must be a media type, such as application/json")
		}
		header.Set("Content-Type", content.Type)
	}
	for name, values := range r.Headers {
		canonical := http.CanonicalHeaderKey(name)
		switch {
		case name == "" || strings.ContainsFunc(name, notInHeaderName) || slices.ContainsFunc(values, hasInvisible):
			return content, invalid("a header has an invisible character, or one that HTTP does not allow")
		case canonical == "Content-Type" || canonical == "Content-Length" || canonical == "Content-Encoding":
			return content, invalid("%s follows from the result's type and body, and is not given as a header", canonical)
		case header[canonical] != nil:
			return content, invalid("header %s is given twice; give it once, with a list of values", canonical)
		}
		header[canonical] = values
	}
	if err := checkFinal(kind, r.Status, header); err != nil && !r.AsGiven {
		return content, err
	}
	res, err := idemhttp.Response{Status: r.Status, Header: header, Body: content.Body}.Result()
	if err != nil {
		return res, err
	}
	// The middleware decides which headers it keeps, so ask it what retries would get.
	replayed, err := idemhttp.ParseResult(res)
	for name := range header {
		if err == nil && replayed.Header[name] == nil {
			err = invalid("header %s is never replayed; leave it out", name)
		}
	}
	return res, err
}

// HeaderValues are the values of one header. Their JSON is a string, or a list of several.
type HeaderValues []string

// MarshalJSONTo implements json.MarshalerTo.
func (h HeaderValues) MarshalJSONTo(enc *jsontext.Encoder) error {
	if len(h) == 1 {
		return json.MarshalEncode(enc, h[0])
	}
	return json.MarshalEncode(enc, []string(h))
}

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (h *HeaderValues) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	if dec.PeekKind() == '[' {
		return json.UnmarshalDecode(dec, (*[]string)(h))
	}
	*h = make(HeaderValues, 1)
	return json.UnmarshalDecode(dec, &(*h)[0])
}

func notInHeaderName(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}

// A resolution is final, so the checks below refuse a result that retries would misread.

// checkType refuses a type that was pasted with something extra, or that contradicts its body.
func checkType(res idem.Result) error {
	bare, params, _ := mime.ParseMediaType(res.Type)
	isUTF16 := bytes.HasPrefix(res.Body, []byte("\xff\xfe")) || bytes.HasPrefix(res.Body, []byte("\xfe\xff"))
	switch {
	case hasInvisible(res.Type) || res.Type != strings.TrimSpace(res.Type) || strings.IndexAny(res.Type, `"'“‘`) == 0:
		return invalid("the result's type has quotes, outer spaces or invisible characters")
	case bare == idemhttp.ResultType:
		if _, err := idemhttp.ParseResult(res); err != nil {
			return invalid("%s is the form in which a whole response is stored; give the body's own type, and an HTTP status", bare)
		}
	case strings.HasPrefix(bare, "text/") && isUTF16 && params["charset"] == "":
		return invalid("the result is UTF-16, as PowerShell writes it; save it as UTF-8, or add charset=utf-16 to its type")
	}
	return nil
}

// asGivenHint ends each refusal that Result.AsGiven overrides.
const asGivenHint = "; if you are sure, add asGiven (the command's --as-given)"

// checkFinal refuses a response that the middleware would not store, because it
// tells a client to try again. Every retry would be told that, until the record expires.
func checkFinal(kind idem.UpdateKind, status int, header http.Header) error {
	const why = "is temporary to clients, but retries would get it for good; give a final one, or void the record if nothing happened"
	switch {
	case idemhttp.DefaultOutcome(status) != kind:
		return invalid("HTTP status %d "+why+asGivenHint, status)
	case (status == http.StatusBadRequest || status == http.StatusConflict) && header.Get("Retry-After") != "":
		return invalid("HTTP status %d with Retry-After "+why+asGivenHint, status)
	}
	return nil
}

// httpOperation matches the method and path by which idemhttp names an operation.
var httpOperation = regexp.MustCompile(`^[A-Z-]+ (/|\*?$)`)

// checkFit refuses a result that the key's frontend (idemhttp, Do or DoValue) would
// misread. It guesses the frontend from the operation's name. A caller of Do can
// choose any name, so Result.AsGiven overrides this check.
func checkFit(resultType string, rec *idem.Record) error {
	isResponse, wantsResponse := resultType == idemhttp.ResultType, httpOperation.MatchString(rec.Operation)
	bare, _, _ := mime.ParseMediaType(resultType)
	switch {
	case lostItsOperation(rec) && isResponse: // nobody gives a status by accident, but it is easy to forget one
		return nil
	case lostItsOperation(rec):
		return invalid("the record is damaged and shows no operation, so check what guards the key: " +
			"idemhttp needs the status that retries get (the command's --http-status), and Do and DoValue take none" + asGivenHint)
	case wantsResponse && !isResponse:
		return invalid("the record's operation is an HTTP request, so the result needs the status that retries get (the command's --http-status)" + asGivenHint)
	case isResponse && !wantsResponse:
		return invalid("the record's operation is not an HTTP request, so its retries could not read a result with an HTTP status" + asGivenHint)
	case resultType != idem.JSONType && (bare == idem.JSONType || bare == "json" || bare == "text/json"):
		return invalid("DoValue reads JSON only if its type is exactly " + idem.JSONType + ", which is the default" + asGivenHint)
	}
	return nil
}

func hasInvisible(s string) bool {
	return strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) })
}
