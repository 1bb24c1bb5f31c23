package idemhttp

import (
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

// isDocument reports whether the type is JSON, XML or a form.
func (m media) isDocument() bool {
	return m.isJSON() || m.isMultipart() || m.name == "application/x-www-form-urlencoded" ||
		strings.HasSuffix(m.name, "/xml") || strings.HasSuffix(m.name, "+xml")
}

// normalise returns the digest of what body means, or formBytes if only its bytes
// can tell. It drops a boundary that no longer counts from m.
func (m media) normalise(body []byte) (form byte, sum digest) {
	switch {
	case m.isJSON() && m.params["charset"] == "":
		if sum, ok := digestJSON(body); ok {
			return formJSON, sum
		}
	case m.isMultipart():
		if sum, ok := digestMultipart(body, m.params["boundary"]); ok {
			delete(m.params, "boundary")
			return formMultipart, sum
		}
	}
	return formBytes, sum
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
