package idemhttp

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json/jsontext"
	"errors"
	"hash"
	"io"
	"slices"
	"sync"
	"unicode"
	"unicode/utf8"
)

// These are part of the stored fingerprint.
const (
	// maxJSONDepth bounds the memory for nesting. Deeper bodies are compared as bytes.
	maxJSONDepth = 512
	// An object longer than maxInlineObject is replaced with its digest, so that
	// sorting the objects around it does not move its bytes again and again.
	maxInlineObject = 512
	// endOfString never occurs in UTF-8, so strings need no escapes.
	endOfString = 0xff
)

// A canonicaliser rewrites JSON so that only white space, string escapes and the
// order of members are lost. RFC 8785 will not do: it rounds numbers to float64,
// and reorders {"amount":1,"Amount":2}, which encoding/json reads as one field.
type canonicaliser struct {
	input   bytes.Buffer
	decoder jsontext.Decoder
	hash    hash.Hash
	out     []byte      // never longer than the input plus one
	open    []container // outermost first
	members []member    // of the open objects
	folded  []byte      // for hasCaseTwins
	scratch [maxInlineObject]byte
}

type container struct {
	isObject    bool
	hasNonASCII bool // in a member's name
	start       int  // in out
	firstMember int
}

// jsonCostFactor is how many times its input a canonicaliser can need, rounded up: once
// for out, once for folded, and 1.6 times for members.
const jsonCostFactor = 4

// An idle canonicaliser refers to its last body, so only those of tiny bodies are kept alive.
var (
	tinyCanonicalisers  sync.Pool
	otherCanonicalisers weakPool[canonicaliser]
)

func canonicaliserFor(body []byte) (c *canonicaliser) {
	if len(body) <= tinyBytes {
		c, _ = tinyCanonicalisers.Get().(*canonicaliser)
	} else {
		c = otherCanonicalisers.get()
	}
	if c == nil {
		c = &canonicaliser{hash: sha256.New()}
	}
	return c
}

// Repeated names keep their order, so the decoder need not remember names to refuse them.
var allowRepeatedNames = jsontext.AllowDuplicateNames(true)

// digestJSON returns the digest of body's canonical form, if it is one valid JSON
// value that has such a form.
func digestJSON(body []byte) (sum digest, ok bool) {
	c := canonicaliserFor(body)
	c.input = *bytes.NewBuffer(body) // which the decoder reads in place
	c.decoder.Reset(&c.input, allowRepeatedNames)
	c.out, c.open, c.members = slices.Grow(c.out[:0], len(body)+1), c.open[:0], c.members[:0]
	if ok = c.rewrite(body); ok {
		sum = sha256.Sum256(c.out)
	}
	if len(body) <= tinyBytes {
		tinyCanonicalisers.Put(c)
	} else if len(body) <= maxPooledBytes {
		otherCanonicalisers.put(c)
	}
	return sum, ok
}

func (c *canonicaliser) rewrite(body []byte) bool {
	for start := 0; ; {
		if _, err := c.decoder.ReadToken(); err != nil {
			return false
		}
		end := int(c.decoder.InputOffset())
		afterColon := false
		for ; body[start] <= ' ' || body[start] == ',' || body[start] == ':'; start++ {
			afterColon = afterColon || body[start] == ':'
		}
		token := body[start:end]
		start = end

		switch token[0] {
		case '{', '[':
			if len(c.open) == maxJSONDepth {
				return false
			}
			c.open = append(c.open, container{isObject: token[0] == '{', start: len(c.out), firstMember: len(c.members)})
			c.out = append(c.out, token[0])
		case ']':
			c.open, c.out = c.open[:len(c.open)-1], append(c.out, ']')
		case '}':
			if !c.closeObject() {
				return false
			}
		case '"':
			at := len(c.out)
			c.appendString(token)
			if !afterColon && len(c.open) > 0 && c.open[len(c.open)-1].isObject {
				c.beginMember(at, len(body)-end)
			}
		default:
			c.out = append(append(c.out, token...), ',')
		}
		if len(c.open) == 0 {
			_, err := c.decoder.ReadToken()
			return errors.Is(err, io.EOF)
		}
	}
}

func (c *canonicaliser) appendString(quoted []byte) {
	if bytes.IndexByte(quoted, '\\') < 0 {
		c.out = append(c.out, quoted...)
		c.out[len(c.out)-1] = endOfString
		return
	}
	c.out, _ = jsontext.AppendUnquote(append(c.out, '"'), quoted) // the decoder has checked it
	c.out = append(c.out, endOfString)
}

// beginMember notes the name that was just written at out[start:].
func (c *canonicaliser) beginMember(start, inputLeft int) {
	// For a huge object, grow once to the most that can follow: append's many
	// steps would add up to several times the body.
	if len(c.members) == cap(c.members) && len(c.members) >= 1024 {
		c.members = slices.Grow(c.members, inputLeft/len(`,"":0`)+1)
	}
	c.members = append(c.members, member{start: uint32(start)})
	if slices.ContainsFunc(c.out[start:len(c.out)-1], func(b byte) bool { return b >= utf8.RuneSelf }) {
		c.open[len(c.open)-1].hasNonASCII = true
	}
}

// closeObject puts the innermost object in order, unless that could change its meaning.
func (c *canonicaliser) closeObject() bool {
	object := c.open[len(c.open)-1]
	members := c.members[object.firstMember:]
	c.open, c.members = c.open[:len(c.open)-1], c.members[:object.firstMember]
	end := uint32(len(c.out))
	for i := len(members) - 1; i >= 0; i-- {
		members[i].end, end = end, members[i].start
	}
	if object.hasNonASCII && len(members) > 1 {
		c.folded = slices.Grow(c.folded[:0], cap(c.out))[:cap(c.out)]
		if hasCaseTwins(c.out, c.folded, members) {
			return false
		}
	}
	sortMembers(c.out, members)

	if len(c.out)-object.start-1 > maxInlineObject {
		c.hash.Reset()
		for _, m := range members {
			c.hash.Write(c.out[m.start:m.end])
		}
		c.out = c.hash.Sum(append(c.out[:object.start], '#'))
		return true
	}
	sorted := c.scratch[:0]
	for _, m := range members {
		sorted = append(sorted, c.out[m.start:m.end]...)
	}
	c.out = append(append(c.out[:object.start+1], sorted...), '}')
	return true
}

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
