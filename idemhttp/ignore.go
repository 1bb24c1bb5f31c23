package idemhttp

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// ignoredFields are the names in Options.IgnoreFields. Its methods cut those fields out
// and copy everything else as it was sent, so that no number is ever parsed.
//
// Where a field's end is in doubt, it stays. That costs a retry a 422, whereas cutting
// too much would give a different request the first one's response.
type ignoredFields []string

// fromTarget returns a path and query without the fields.
func (names ignoredFields) fromTarget(target string) string {
	path, query, hasQuery := strings.Cut(target, "?")
	if !hasQuery || len(names) == 0 {
		return target
	}
	if rest := names.fromForm([]byte(query)); len(rest) > 0 {
		return path + "?" + string(rest)
	}
	return path
}

// fromBody returns body without the fields. It is body itself if there are none.
func (names ignoredFields) fromBody(header http.Header, body []byte) []byte {
	if len(names) == 0 || len(header["Content-Encoding"]) > 0 {
		return body
	}
	switch m := parseMedia(header["Content-Type"]); {
	case m.isJSON() && m.params["charset"] == "":
		return names.fromJSON(body)
	case !m.hasFields():
		return body
	case m.isMultipart():
		return names.fromMultipart(body, m.params["boundary"])
	}
	return names.fromForm(body)
}

func (names ignoredFields) fromForm(form []byte) []byte {
	return withoutPieces(form, []byte("&"), func(entry []byte) bool {
		escaped, _, _ := bytes.Cut(entry, []byte("="))
		name, err := url.QueryUnescape(string(escaped))
		// For some servers, ; and # end a field. The others show JSON or XML that is labelled as a form.
		return err == nil && slices.Contains(names, name) && !bytes.ContainsAny(entry, `;#"<`)
	})
}

func (names ignoredFields) fromMultipart(body []byte, boundary string) []byte {
	if _, plain := digestMultipart(body, boundary, false); !plain {
		return body
	}
	return withoutPieces(body, []byte("--"+boundary), func(text []byte) bool {
		part := []field{{text: text}}
		return nameParts(part) && slices.Contains(names, part[0].name)
	})
}

// withoutPieces splits text at separator, and joins the pieces that are not ignored.
func withoutPieces(text, separator []byte, ignored func(piece []byte) bool) []byte {
	kept, cut := make([]byte, 0, len(text)+len(separator)), false
	for piece := range bytes.SplitSeq(text, separator) {
		if ignored(piece) {
			cut = true
		} else {
			kept = append(append(kept, piece...), separator...)
		}
	}
	if !cut {
		return text
	}
	return bytes.TrimSuffix(kept, separator)
}

func (names ignoredFields) fromJSON(body []byte) []byte {
	f := jsonFilter{
		names: names,
		in:    jsontext.NewDecoder(bytes.NewBuffer(body), allowRepeatedNames), // which it reads in place
		out:   make([]byte, 0, len(body)),
	}
	if f.copyValue("") != nil || !f.cut {
		return body
	}
	if _, err := f.in.ReadToken(); !errors.Is(err, io.EOF) {
		return body
	}
	return f.out
}

// A jsonFilter copies JSON without the ignored members.
type jsonFilter struct {
	names ignoredFields
	in    *jsontext.Decoder
	out   []byte
	name  []byte // of the current member, with its parents
	cut   bool   // a member was left out
}

var errTooDeep = errors.New("idemhttp: the JSON is nested too deeply")

// copyValue copies the next value. parent is its own name and a dot, or "" at the top.
func (f *jsonFilter) copyValue(parent string) error {
	opening, closing, copyItem := byte('{'), byte('}'), f.copyMember
	switch kind := f.in.PeekKind(); {
	case f.in.StackDepth() >= maxJSONDepth:
		return errTooDeep
	case kind == '[':
		opening, closing, copyItem = '[', ']', f.copyValue
	case kind != '{':
		return f.copyWhole()
	}
	_, err := f.in.ReadToken()
	f.out = append(f.out, opening)
	for err == nil && byte(f.in.PeekKind()) != closing {
		before := len(f.out)
		if err = copyItem(parent); len(f.out) > before {
			f.out = append(f.out, ',')
		}
	}
	if err != nil {
		return err
	}
	f.out = append(bytes.TrimSuffix(f.out, []byte(",")), closing)
	_, err = f.in.ReadToken()
	return err
}

// copyMember copies an object's next name and value, unless they are ignored.
func (f *jsonFilter) copyMember(parent string) error {
	quoted, err := f.in.ReadValue()
	if err != nil {
		return err
	}
	f.name, _ = jsontext.AppendUnquote(append(f.name[:0], parent...), quoted) // the decoder has checked it
	asParent, n := "", len(f.name)
	for _, ignored := range f.names {
		switch {
		case ignored == string(f.name):
			f.cut = true
			return f.in.SkipValue()
		case len(ignored) > n && ignored[n] == '.' && ignored[:n] == string(f.name):
			asParent = ignored[:n+1]
		}
	}
	f.out = append(append(f.out, quoted...), ':')
	if asParent == "" {
		return f.copyWhole()
	}
	return f.copyValue(asParent)
}

func (f *jsonFilter) copyWhole() error {
	value, err := f.in.ReadValue()
	f.out = append(f.out, value...)
	return err
}
