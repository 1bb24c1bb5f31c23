package admin

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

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
