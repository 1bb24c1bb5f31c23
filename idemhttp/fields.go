package idemhttp

import (
	"cmp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// These are part of the stored fingerprint.
const (
	// maxFields is where PHP and qs stop reading a form. In a longer one, the order
	// decides which fields they see.
	maxFields = 1000
	// maxNameBytes bounds the work of looking up each of a name's parents.
	maxNameBytes = 256
)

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

// claimLists makes fields that meet under different names the owners of the lists that
// they are in, and reports whether there were any. When l[0] meets l[0][a], qs moves the
// later one to the end of l, so the order of everything in l counts.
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

// A place is where a server may store a field. It is coarser than any one server's
// idea of it, so that names which some server confuses have the same path: PHP reads
// a.b as a_b, qs can read it as a[b], ASP.NET ignores case, and grpc-gateway takes
// userId for user_id.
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
