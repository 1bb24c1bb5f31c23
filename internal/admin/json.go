package admin

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"reflect"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	jsonv1 "github.com/go-json-experiment/json/v1"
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

// explainJSON words an error anew, because the library's text can quote a key or a result.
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
