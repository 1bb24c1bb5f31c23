package idemhttp

import (
	"crypto/sha256"
	"maps"
	"mime"
	"slices"
	"strings"

	"github.com/idemkv/idemkv/internal/wire"
)

// A media is a Content-Type: a name with parameters, or else the lines as they came.
type media struct {
	name     string
	params   map[string]string
	unparsed []string
}

func parseMedia(lines []string) media {
	if len(lines) != 1 {
		return media{unparsed: lines}
	}
	if lines[0] == "application/json" { // the usual one, without the parser's allocations
		return media{name: lines[0]}
	}
	name, params, err := mime.ParseMediaType(lines[0])
	if err != nil {
		return media{unparsed: lines}
	}
	m := media{name: name, params: params}
	if charset, ok := params["charset"]; ok {
		params["charset"] = strings.ToLower(charset)
		if m.isJSON() && params["charset"] == "utf-8" {
			delete(params, "charset")
		}
	}
	return m
}

func (m media) isJSON() bool {
	return m.name == "application/json" || strings.HasSuffix(m.name, "+json")
}

func (m media) isMultipart() bool { return strings.HasPrefix(m.name, "multipart/") }

func (m media) isURLEncoded() bool { return m.name == "application/x-www-form-urlencoded" }

// hasFields reports whether the type is a form, in a charset whose ASCII bytes are ASCII.
func (m media) hasFields() bool {
	return (m.isURLEncoded() || m.name == "multipart/form-data") &&
		slices.Contains([]string{"", "utf-8", "us-ascii", "iso-8859-1"}, m.params["charset"])
}

// isDocument reports whether the type is JSON, XML or a form.
func (m media) isDocument() bool {
	return m.isJSON() || m.isMultipart() || m.isURLEncoded() ||
		strings.HasSuffix(m.name, "/xml") || strings.HasSuffix(m.name, "+xml")
}

// digest returns the digest of what body means, and the form in which it was hashed.
// It drops a boundary or a charset that does not count from m.
func (m media) digest(body []byte, s spelling) (form byte, sum digest) {
	respell := s == canonical && m.hasFields()
	// Beyond ASCII the charset does count: without it, a Java servlet reads Latin-1.
	if respell && m.params["charset"] == "utf-8" && spellsASCII(body) {
		delete(m.params, "charset")
	}
	switch {
	case m.isJSON() && m.params["charset"] == "":
		if sum, ok := digestJSON(body); ok {
			return formJSON, sum
		}
	case m.isMultipart():
		if sum, ok := digestMultipart(body, m.params["boundary"], respell); ok {
			delete(m.params, "boundary")
			return formMultipart, sum
		}
	case respell:
		if sum, ok := digestForm(body); ok {
			return formBytes, sum
		}
	}
	return formBytes, sha256.Sum256(body)
}

func (m media) appendTo(b []byte) []byte {
	b = wire.AppendField(b, m.name)
	var params []string
	if len(m.params) > 0 {
		for _, name := range slices.Sorted(maps.Keys(m.params)) {
			params = append(params, name, m.params[name])
		}
	}
	return appendList(appendList(b, params), m.unparsed)
}
