package admin

import (
	"bufio"
	"bytes"
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"reflect"
	"strconv"
	"strings"
	"time"
	"unicode/utf16"
	"unicode/utf8"
)

// encoding/json would turn a key that is not UTF-8 into another key, and would
// take the last of two outcomes. This package refuses both.
var jsonOptions = json.JoinOptions(jsonv1.FormatDurationAsNano(true), jsontext.PreserveRawStrings(true))

var requestOptions = json.JoinOptions(json.RejectUnknownMembers(true), json.WithUnmarshalers(json.UnmarshalFunc(decodeTime)))

func decodeTime(value []byte, t *time.Time) error {
	text, _ := jsontext.AppendUnquote(nil, value) // what is not a string is not a time either
	var ok bool
	if *t, ok = ParseTime(string(text)); !ok {
		return badValue(`must be an RFC 3339 time with its zone, such as "2026-03-01T12:00:00Z"`)
	}
	return nil
}

// Encode writes a message and a newline.
func Encode[Message any](w io.Writer, message Message) error {
	return json.MarshalEncode(jsontext.NewEncoder(w, jsonOptions), &message)
}

// DecodeRequest reads a request strictly, because a misspelt filter that was
// ignored would give a wrong answer. An empty body stands for {}, except where
// that would list the whole store.
func DecodeRequest[Request any](body []byte, req *Request) error {
	body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff")))
	if len(body) == 0 {
		if reflect.TypeFor[Request]() == reflect.TypeFor[Query]() {
			return invalid("the body is empty; to list every record, send {}")
		}
		return nil
	}
	if body[0] != '{' {
		return invalid("the body is not a JSON object in UTF-8")
	}
	if err := json.Unmarshal(body, req, requestOptions); err != nil {
		return invalid("%s", explainJSON(err))
	}
	return nil
}

// A badValue says what is wrong with a member, without quoting it.
type badValue string

func (b badValue) Error() string { return string(b) }

// explainJSON writes its own message, because the library's text can quote a key or a result.
func explainJSON(err error) string {
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		if errors.Is(err, jsontext.ErrDuplicateName) {
			return fmt.Sprintf("member %.60q is given twice", syntax.JSONPointer)
		}
		return fmt.Sprintf("the body is not one JSON object in UTF-8: see byte %d", syntax.ByteOffset)
	}
	semantic, ok := errors.AsType[*json.SemanticError](err)
	if !ok {
		return "the body is cut short"
	}
	problem, ok := errors.AsType[badValue](err)
	switch {
	case ok:
	case errors.Is(err, json.ErrUnknownName):
		problem = "is not one that this verb takes (case counts)"
	case semantic.GoType == reflect.TypeFor[State]():
		problem = errState
	case semantic.GoType == reflect.TypeFor[[]byte]():
		problem = "must be standard base64 with padding"
	case semantic.GoType == reflect.TypeFor[int]():
		problem = "must be a whole number, without quotes or a point"
	default:
		problem = "has the wrong type"
	}
	return fmt.Sprintf("member %.60q %s", semantic.JSONPointer, problem)
}

// ParseTime reads RFC 3339, and the looser forms that logs and databases print,
// as long as they have the year first and a zone.
func ParseTime(text string) (time.Time, bool) {
	text = strings.Replace(strings.ToUpper(strings.TrimSpace(text)), "UTC", "Z", 1)
	text = strings.ReplaceAll(strings.Replace(text, " ", "T", 1), " ", "")
	for _, layout := range []string{"2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		for _, zone := range []string{"Z07:00", "Z0700", "Z07"} {
			if t, err := time.Parse(layout+zone, text); err == nil {
				return t, true
			}
		}
	}
	return time.Time{}, false
}

// A listing is {"records": [...], "summary": {...}}, written and read a record at
// a time. It is one JSON value, so that one that was cut short does not parse.

// WriteListing runs a search and writes its listing. After an error it has
// written nothing, or something that is not JSON.
func WriteListing(w io.Writer, search Search) (Summary, error) {
	out := bufio.NewWriterSize(w, 64<<10) // keeps its first error for later calls
	enc := jsontext.NewEncoder(out, jsonOptions)
	_, _ = out.WriteString(`{"records":[` + "\n")
	separator := ""
	summary, err := search(func(rec Record) error {
		_, _ = out.WriteString(separator)
		separator = ","
		return json.MarshalEncode(enc, &rec)
	})
	if err != nil {
		return summary, err
	}
	_, _ = out.WriteString(`],"summary":`)
	if err := json.MarshalEncode(enc, &summary); err != nil {
		return summary, err
	}
	_, _ = out.WriteString("}\n")
	return summary, out.Flush()
}

func readListing(r io.Reader, each func(Record) error, summary *Summary) error {
	dec := jsontext.NewDecoder(bufio.NewReaderSize(r, 64<<10), jsonOptions)
	if err := expect(dec, "{", "records", "["); err != nil {
		return err
	}
	for dec.PeekKind() != ']' {
		var rec Record
		if err := json.UnmarshalDecode(dec, &rec); err != nil {
			return unreadable(err)
		}
		if err := each(rec); err != nil {
			return err
		}
	}
	if err := expect(dec, "]", "summary"); err != nil {
		return err
	}
	return unreadable(json.UnmarshalDecode(dec, summary))
}

func expect(dec *jsontext.Decoder, tokens ...string) error {
	for _, want := range tokens {
		got, err := dec.ReadToken()
		if err == nil && got.String() != want {
			err = errors.New("it is not a listing")
		}
		if err != nil {
			return unreadable(err)
		}
	}
	return nil
}

// Opaque is any bytes. Its JSON is a string if they are UTF-8, and otherwise
// {"base64": "..."}, because a JSON string cannot hold them.
type Opaque string

type base64Form struct {
	Base64 []byte `json:"base64"`
}

// MarshalJSONTo escapes all that is not printable. JSON itself would let C1
// controls and direction overrides through to a terminal.
func (o Opaque) MarshalJSONTo(enc *jsontext.Encoder) error {
	if !utf8.ValidString(string(o)) {
		return json.MarshalEncode(enc, base64Form{[]byte(o)})
	}
	text := append(enc.AvailableBuffer(), '"')
	for _, r := range o {
		switch {
		case r == '"' || r == '\\':
			text = append(text, '\\', byte(r))
		case strconv.IsPrint(r):
			text = utf8.AppendRune(text, r)
		default:
			for _, unit := range utf16.AppendRune(nil, r) {
				text = fmt.Appendf(text, `\u%04x`, unit)
			}
		}
	}
	return enc.WriteValue(append(text, '"'))
}

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (o *Opaque) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	switch dec.PeekKind() {
	case '"', 0: // reading reports why there is no kind
		token, err := dec.ReadToken()
		if err == nil {
			*o = Opaque(token.String())
		}
		return err
	case '{':
		var form base64Form
		err := json.UnmarshalDecode(dec, &form)
		*o = Opaque(form.Base64)
		return err
	}
	return badValue(`must be a string or {"base64": "..."}`)
}

// A Name is an Opaque that can be left out, but cannot be given as empty. Otherwise
// a variable that a script forgot to set would widen a search to every record.
type Name string

// MarshalJSONTo implements json.MarshalerTo.
func (n Name) MarshalJSONTo(enc *jsontext.Encoder) error { return Opaque(n).MarshalJSONTo(enc) }

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (n *Name) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	if err := (*Opaque)(n).UnmarshalJSONFrom(dec); err != nil || *n != "" {
		return err
	}
	return badValue("is empty")
}
