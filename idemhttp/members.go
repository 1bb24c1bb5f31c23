package idemhttp

import (
	"cmp"
	"encoding/binary"
	"math/bits"
	"slices"
	"unicode"
	"unicode/utf8"
)

// A member of a JSON object is out[start:end]: a name as a canonical string, then a value.
type member struct{ start, end uint32 }

// nameOffset is where in a member its name's text starts.
const nameOffset = 1

// Names are compared a word at a time. Multiplied by a byte, eachByte repeats it across one.
const (
	wordSize = 8
	eachByte = 0x0101010101010101
	highBits = 0x80 * eachByte
)

// fewMembers is how many are sorted faster by insertion than by radix.
const fewMembers = 48

// sortMembers orders by name without regard to ASCII case. Equal names keep their
// order, since it decides which of them a decoder uses. The names are known to be
// equal before offset at. It sorts by radix, so that a huge object takes linear time.
func sortMembers(out []byte, members []member, at uint32) {
	for ; len(members) > fewMembers; at++ {
		// Only the lesser groups recurse, which bounds the stack.
		var largest []member
		for rest, ends := members, partition(out, members, at); len(rest) > 0; {
			b := nameByte(out, rest[0], at)
			group := rest[:int(ends[b])-(len(members)-len(rest))]
			rest = rest[len(group):]
			if b == endOfString {
				slices.SortFunc(group, func(a, b member) int { return cmp.Compare(a.start, b.start) })
				continue
			}
			if len(group) > len(largest) {
				group, largest = largest, group
			}
			if len(group) > 1 {
				sortMembers(out, group, at+1)
			}
		}
		members = largest
	}
	sortFewMembers(out, members, at)
}

// partition groups members by the byte at that offset, and returns where each group ends.
func partition(out []byte, members []member, at uint32) (ends [256]uint32) {
	for _, m := range members {
		ends[nameByte(out, m, at)]++
	}
	var free [256]uint32 // each group's first place that is not yet filled
	var total uint32
	for b, count := range &ends {
		free[b] = total
		total += count
		ends[b] = total
	}
	for group := range free {
		for free[group] < ends[group] {
			// Each swap fills one place. A pass does not follow what it swaps in, so
			// that no read has to wait for the one before.
			for i := free[group]; i < ends[group]; i++ {
				b := nameByte(out, members[i], at)
				members[i], members[free[b]] = members[free[b]], members[i]
				free[b]++
			}
		}
	}
	return ends
}

func sortFewMembers(out []byte, members []member, at uint32) {
	var heads [fewMembers]uint64
	for i, m := range members {
		head, _ := nameWord(out, m.start+at)
		for ; i > 0 && (head < heads[i-1] || head == heads[i-1] && precedes(out, m, members[i-1], at)); i-- {
			heads[i], members[i] = heads[i-1], members[i-1]
		}
		heads[i], members[i] = head, m
	}
}

func precedes(out []byte, a, b member, at uint32) bool {
	return cmp.Or(compareNames(out, a, b, at), cmp.Compare(a.start, b.start)) < 0
}

func compareNames(out []byte, a, b member, at uint32) int {
	for ; ; at += wordSize {
		x, last := nameWord(out, a.start+at)
		if y, _ := nameWord(out, b.start+at); x != y || last {
			return cmp.Compare(x, y)
		}
	}
}

// nameByte returns a byte of m's name, with ASCII in lower case.
func nameByte(out []byte, m member, at uint32) byte {
	b := out[m.start+at]
	if b-'A' < 26 {
		b += 'a' - 'A'
	}
	return b
}

// nameWord returns the bytes of a name from out[at] on as a number that sorts as they
// do, with ASCII in lower case and zeros after endOfString, and whether that is among them.
func nameWord(out []byte, at uint32) (word uint64, last bool) {
	word = binary.LittleEndian.Uint64(out[at:])
	low := word &^ highBits
	ends := (low + eachByte) & word & highBits
	upper := (low + (0x80-'A')*eachByte) &^ (low + (0x7f-'Z')*eachByte) &^ word & highBits
	return bits.ReverseBytes64((word | upper>>2) & (ends ^ (ends - 1))), ends != 0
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
	sortMembers(folded, members, nameOffset)
	for i := 1; i < len(members); i++ {
		if compareNames(folded, members[i-1], members[i], nameOffset) == 0 {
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
