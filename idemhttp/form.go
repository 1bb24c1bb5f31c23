package idemhttp

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"io"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/idemkv/idemkv/internal/frontend"
)

// These are part of the stored fingerprint.
const (
	unreserved = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~"
	// optionallyEscaped have the same meaning with and without an escape. A comma or a
	// bar does not: OpenAPI and qs can split a list at the bare one only.
	optionallyEscaped = "!$'()*/:?@"
	// allowedInForms leaves out the semicolon, which separates fields for some servers. It
	// also keeps out JSON and XML, which curl labels as a form unless told otherwise.
	allowedInForms = unreserved + optionallyEscaped + "%&+,=[]|"

	// maxBoundary is RFC 2046's limit. Parsers disagree about longer boundaries.
	maxBoundary = 70
	// maxFiles is where PHP stops taking files. Beyond it, the order decides which it sees.
	maxFiles = 20
	// maxPartHeaderBytes bounds the work of finding a part's name.
	maxPartHeaderBytes = 2048
	// maxFields is where PHP and qs stop reading a form. In a longer one, the order
	// decides which fields they see.
	maxFields = 1000
	// maxNameBytes bounds the work of looking up each of a name's parents.
	maxNameBytes = 256
)

// canonicalTarget returns a path and query with the query in its canonical spelling.
func canonicalTarget(target string) string {
	path, query, hasQuery := strings.Cut(target, "?")
	if !hasQuery {
		return target
	}
	var b strings.Builder
	b.Grow(len(target))
	b.WriteString(target[:len(path)+1])
	switch {
	case !writeCanonicalForm(&b, []byte(query)):
		return target
	case b.Len() == len(path)+1:
		return path
	}
	return b.String()
}

// digestForm returns the digest of a URL-encoded body's canonical spelling, if it has one.
func digestForm(body []byte) (sum digest, ok bool) {
	h := sha256.New()
	w := bufio.NewWriterSize(h, 512)
	if !writeCanonicalForm(w, body) {
		return sum, false
	}
	_ = w.Flush() // a hash never fails
	return digest(h.Sum(nil)), true
}

// A formWriter is a buffer that cannot fail.
type formWriter interface {
	io.Writer
	io.ByteWriter
}

// writeCanonicalForm writes the form with its fields sorted, and escaped as
// url.QueryEscape does it. It writes nothing and reports false if servers could
// disagree about what the fields are.
func writeCanonicalForm(w formWriter, form []byte) bool {
	count := bytes.Count(form, []byte("&")) + 1
	if count > maxFields || len(bytes.TrimLeft(form, allowedInForms)) > 0 {
		return false
	}
	fields := make([]field, 0, count)
	for text := range bytes.SplitSeq(form, []byte("&")) {
		if len(text) == 0 {
			continue
		}
		escaped, _, _ := bytes.Cut(text, []byte("="))
		if len(escaped) > maxNameBytes*len("%00") || !isEscapedUTF8(escaped) {
			return false
		}
		name, _ := url.QueryUnescape(string(escaped)) // checked just above
		fields = append(fields, field{name, text})
	}
	sortFields(fields)

	for i, f := range fields {
		if i > 0 {
			_ = w.WriteByte('&')
		}
		name, value, hasValue := bytes.Cut(f.text, []byte("="))
		writeEscaped(w, name, optionallyEscaped+"[]")
		if hasValue {
			_ = w.WriteByte('=')
		}
		switch {
		case !isEscapedUTF8(value):
			_, _ = w.Write(value) // qs keeps such a value as it was sent, so its spelling counts
		case bytes.Contains(value, []byte("]")), bytes.Contains(value, []byte("%5D")), bytes.Contains(value, []byte("%5d")):
			writeEscaped(w, value, optionallyEscaped) // qs ends the name at "]=", even in the value
		default:
			writeEscaped(w, value, optionallyEscaped+"=")
		}
	}
	return true
}

// writeEscaped respells text, whose escapes are valid. It escapes the bytes in escape,
// and leaves other punctuation escaped or bare as it was.
func writeEscaped(w formWriter, text []byte, escape string) {
	const hexDigits = "0123456789ABCDEF"
	for len(text) > 0 {
		b, rest, _ := cutByte(text)
		switch {
		case text[0] != '%' && strings.IndexByte(escape, b) < 0, strings.IndexByte(unreserved, b) >= 0:
			_ = w.WriteByte(b)
		case b == ' ':
			_ = w.WriteByte('+')
		default:
			_, _, _ = w.WriteByte('%'), w.WriteByte(hexDigits[b>>4]), w.WriteByte(hexDigits[b&0xf])
		}
		text = rest
	}
}

// isEscapedUTF8 reports whether the escapes in ASCII text are valid and spell UTF-8.
// Unlike url.QueryUnescape, it does not copy a value of many megabytes to find out.
func isEscapedUTF8(text []byte) bool {
	if bytes.IndexByte(text, '%') < 0 {
		return true
	}
	pending := make([]byte, 0, utf8.UTFMax)
	for len(text) > 0 {
		b, rest, ok := cutByte(text)
		if !ok {
			return false
		}
		if text, pending = rest, append(pending, b); utf8.FullRune(pending) {
			if !utf8.Valid(pending) {
				return false
			}
			pending = pending[:0]
		}
	}
	return len(pending) == 0
}

// cutByte returns the first byte that text spells, bare or as an escape.
func cutByte(text []byte) (b byte, rest []byte, ok bool) {
	if text[0] != '%' {
		return text[0], text[1:], true
	}
	if len(text) < len("%00") {
		return 0, nil, false
	}
	var decoded [1]byte
	_, err := hex.Decode(decoded[:], text[1:3])
	return decoded[0], text[3:], err == nil
}

// spellsASCII reports whether text has only ASCII, bare or escaped.
func spellsASCII(text []byte) bool {
	for i := range text {
		if b, _, ok := cutByte(text[i:]); ok && b >= utf8.RuneSelf {
			return false
		}
	}
	return true
}

// digestMultipart hashes the exact bytes between the delimiters. A parser would
// drop preambles and mend line ends, where the handler's parser might not, so
// anything but the plain layout is refused. With reorder, the parts are sorted as
// the fields of a form.
func digestMultipart(body []byte, boundary string, reorder bool) (sum digest, ok bool) {
	if boundary == "" || len(boundary) > maxBoundary || !frontend.Printable(boundary) || strings.HasSuffix(boundary, " ") {
		return sum, false
	}
	delimiter, lineEnd := []byte("--"+boundary), []byte("\r\n")
	rest, ok := bytes.CutPrefix(body, delimiter)
	h, length := sha256.New(), make([]byte, 0, binary.MaxVarintLen64)
	var parts []field // not yet hashed
	flush := func() {
		for _, part := range parts {
			h.Write(binary.AppendUvarint(length, uint64(len(part.text))))
			h.Write(part.text)
		}
		parts = parts[:0]
	}
	for ok {
		if string(rest) == "--" || string(rest) == "--\r\n" {
			if reorder && nameParts(parts) {
				sortFields(parts)
			}
			flush()
			return digest(h.Sum(nil)), true
		}
		var part []byte
		part, rest, ok = bytes.Cut(rest, delimiter)
		// Without the empty line, a parser would read the next delimiter as a header.
		ok = ok && bytes.HasPrefix(part, lineEnd) && bytes.HasSuffix(part, lineEnd) && bytes.Contains(part, []byte("\r\n\r\n"))
		if parts = append(parts, field{text: part}); !reorder || len(parts) > maxFields {
			reorder = false
			flush()
		}
	}
	return sum, false
}

// plainPartHeader matches the headers that HTTP libraries write for a part, and captures
// the name and any file name. mime.ParseMediaType accepts more, such as backslashes,
// name*= and a second name inside the file name, in which parsers find different names.
var plainPartHeader = func() *regexp.Regexp {
	const (
		others   = `(?:\r\ncontent-(?:type|length|transfer-encoding):[^\r\n:]*)*`
		name     = `name=("[^"\\%;\r\n]*"|[\w.-]+)`
		filename = `(?:; ?filename\*?=(?:"[^"\\;\r\n]*"|[\w.%'-]+))`
	)
	return regexp.MustCompile(`(?i)^` + others + `\r\ncontent-disposition: ?form-data; ?` + name + `(` + filename + `*)` + others + `$`)
}()

// nameParts sets the name of each part, or reports false if their order must stay.
func nameParts(parts []field) bool {
	files := 0
	for i, part := range parts {
		header, _, _ := bytes.Cut(part.text, []byte("\r\n\r\n"))
		if len(header) > maxPartHeaderBytes {
			return false
		}
		match := plainPartHeader.FindSubmatch(header)
		if match == nil {
			return false
		}
		parts[i].name = string(bytes.Trim(match[1], `"`))
		if len(match[2]) > 0 {
			files++
		}
	}
	return files <= maxFiles
}

// A field is one entry of a query or a form.
type field struct {
	name string // without escapes
	text []byte // the whole entry, as it was sent
}

// sortFields puts fields in an order that does not depend on how a client happened
// to list them. Two fields that some server could store in the same place, or one
// inside the other, belong to one group. Groups are sorted by their least name, and
// within a group the order stays as it was sent. A form that may be rows stays as it is.
func sortFields(fields []field) {
	if len(fields) < 2 {
		return
	}
	g := groups{fields: slices.Clone(fields), owners: make(map[string]int, len(fields))}
	g.places, g.leaders = make([]place, len(fields)), make([]int, len(fields))
	order := make([]int, len(fields))
	for i, f := range fields {
		var ok bool
		if g.places[i], ok = placeOf(f.name); !ok {
			return
		}
		g.owners[g.places[i].path], g.leaders[i], order[i] = i, i, i
	}
	g.joinOwners()
	if g.claimLists() {
		g.joinOwners()
	}
	if g.mayBeRows() {
		return
	}
	slices.SortFunc(order, func(a, b int) int {
		return cmp.Or(strings.Compare(g.name(a), g.name(b)), cmp.Compare(a, b))
	})
	for to, from := range order {
		fields[to] = g.fields[from]
	}
}

// groups is a union-find over fields, which it knows by their index.
type groups struct {
	fields  []field
	places  []place
	owners  map[string]int // for a path, one of the fields that write to it
	leaders []int          // followed to its end, gives the field with the group's least name
}

func (g *groups) leader(i int) int {
	for ; g.leaders[i] != i; i = g.leaders[i] {
		g.leaders[i] = g.leaders[g.leaders[i]]
	}
	return i
}

func (g *groups) name(i int) string { return g.fields[g.leader(i)].name }

// joinOwners joins each field with the owners of its place and of its parents.
func (g *groups) joinOwners() {
	for i, p := range g.places {
		for _, end := range p.ends {
			if owner, ok := g.owners[p.path[:end]]; ok {
				a, b := g.leader(i), g.leader(owner)
				if g.name(b) < g.name(a) {
					a, b = b, a
				}
				g.leaders[b] = a
			}
		}
	}
}

// claimLists handles a quirk of qs: given both l[0] and l[0][a], it moves the later one
// to the end of l, so the order of everything in l counts. Each field of a group with
// different names becomes an owner of its list. It reports whether any did.
func (g *groups) claimLists() (claimed bool) {
	mixed := make([]bool, len(g.fields)) // by leader
	for i, f := range g.fields {
		if f.name != g.name(i) {
			mixed[g.leader(i)] = true
		}
	}
	for i, p := range g.places {
		if list, ok := p.list(); ok && mixed[g.leader(i)] {
			g.owners[list], claimed = i, true
		}
	}
	return claimed
}

// mayBeRows reports whether a field of another group stands between two uses of one
// name. In payee=A&tip=50&payee=B, only the tip's position says whose it is.
func (g *groups) mayBeRows() bool {
	lastUse := make(map[string]int, len(g.fields))
	runStart := 0 // the fields from here to i are in one group
	for i, f := range g.fields {
		if g.leader(i) != g.leader(runStart) {
			runStart = i
		}
		if last, used := lastUse[f.name]; used && last < runStart {
			return true
		}
		lastUse[f.name] = i
	}
	return false
}

// A place is where a server may store a field. Two names have the same path if any
// server confuses them: PHP reads a.b as a_b, qs can read it as a[b], ASP.NET ignores
// case, and grpc-gateway takes userId for user_id.
type place struct {
	path string
	ends []int // in path: where each parent ends, and then where path does
}

// list returns the outermost parent that is followed by an index.
func (p place) list() (path string, ok bool) {
	for _, end := range p.ends {
		if end < len(p.path) && isDigit(rune(p.path[end])) {
			return p.path[:end], true
		}
	}
	return "", false
}

// placeOf reports false for a name so odd that servers could put it anywhere.
func placeOf(name string) (place, bool) {
	if len(name) > maxNameBytes || !utf8.ValidString(name) || strings.ContainsFunc(name, endsNameEarly) {
		return place{}, false
	}
	root, rest := name, ""
	if i := strings.IndexByte(name, '['); i >= 0 {
		root, rest = name[:i], name[i:]
	}
	path, ends := appendSegment(make([]byte, 0, 64), nil, root)
	if len(path) == 0 || strings.Contains(root, "]") {
		return place{}, false
	}
	// PHP ignores whatever follows the brackets, so l[0].id is placed at l[0].
	for strings.HasPrefix(rest, "[") {
		segment, after, closed := strings.Cut(rest[1:], "]")
		if !closed || strings.Contains(segment, "[") {
			return place{}, false
		}
		before := len(path)
		if path, ends = appendSegment(path, ends, segment); len(path) == before {
			break // l[][id] goes wherever the fields before it have left the list l
		}
		rest = after
	}
	return place{string(path), ends}, true
}

// endsNameEarly reports whether servers disagree about where a name with r ends.
func endsNameEarly(r rune) bool { return r == '=' || unicode.IsControl(r) }

// appendSegment adds text to a path, without case, ASCII punctuation or the leading
// zeros of numbers. A dot ends a parent, and so does the end of text.
func appendSegment(path []byte, ends []int, text string) ([]byte, []int) {
	inNumber := false
	for i, r := range text {
		switch {
		case r == '0' && !inNumber && i+1 < len(text) && isDigit(rune(text[i+1])):
			continue
		case r == '.':
			ends = append(ends, len(path))
		case r >= utf8.RuneSelf || isDigit(r) || unicode.IsLetter(r):
			path = utf8.AppendRune(path, unicode.ToLower(unicode.ToUpper(r)))
		}
		inNumber = isDigit(r)
	}
	return path, append(ends, len(path))
}

func isDigit(r rune) bool { return '0' <= r && r <= '9' }
