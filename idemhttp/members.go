package idemhttp

import (
	"cmp"
	"slices"
	"unicode"
	"unicode/utf8"
)

// A member of a JSON object is out[start:end]: a name as a canonical string, then a value.
type member struct{ start, end uint32 }

// sortMembers orders by name without regard to ASCII case. Equal names keep their
// order, since it decides which of them a decoder uses.
func sortMembers(out []byte, members []member) {
	slices.SortStableFunc(members, func(a, b member) int { return compareNames(out, a, b) })
}

func compareNames(out []byte, a, b member) int {
	for i := uint32(1); ; i++ { // from after the opening quote
		x, y := lowerASCII(out[a.start+i]), lowerASCII(out[b.start+i])
		if x != y || x == endOfString {
			return cmp.Compare(x, y)
		}
	}
}

func lowerASCII(b byte) byte {
	if 'A' <= b && b <= 'Z' {
		return b + 'a' - 'A'
	}
	return b
}

// hasCaseTwins reports whether two names are equal under Unicode case folding, as
// encoding/json matches fields. That folding grows with each Unicode version, so
// it only vetoes the order and never decides it.
//
// The folded names go to the same offsets in folded. They fit, since no rune folds to
// a longer one.
func hasCaseTwins(out, folded []byte, members []member) bool {
	for _, m := range members {
		name := folded[:m.start+1]
		for text := out[m.start+1:]; text[0] != endOfString; {
			r, size := utf8.DecodeRune(text)
			name, text = utf8.AppendRune(name, foldRune(r)), text[size:]
		}
		folded[len(name)] = endOfString
	}
	sortMembers(folded, members)
	for i := 1; i < len(members); i++ {
		if compareNames(folded, members[i-1], members[i]) == 0 {
			return true
		}
	}
	return false
}

// foldRune returns the least rune that differs from r only in case.
func foldRune(r rune) rune {
	if r < utf8.RuneSelf {
		return unicode.ToUpper(r)
	}
	least := r
	for other := unicode.SimpleFold(r); other != r; other = unicode.SimpleFold(other) {
		least = min(least, other)
	}
	return least
}
