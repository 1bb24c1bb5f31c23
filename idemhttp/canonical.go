package idemhttp

import (
	"crypto/sha256"
	"hash"
	"slices"
	"sync"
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
	// out is as long as the input, plus spare. What is written never gets more
	// than one byte ahead of what is read.
	out     []byte
	open    []container // outermost first
	members []member    // of the open objects
	folded  []byte      // for hasCaseTwins
	hash    hash.Hash
	scratch [maxInlineObject + spare]byte
}

// spare lets short pieces be copied in blocks of a fixed size.
const spare = 32

type container struct {
	closer      byte
	hasNonASCII bool // in a member's name
	start       int  // in out
	firstMember int
}

var canonicalisers = sync.Pool{New: func() any { return &canonicaliser{hash: sha256.New()} }}

// digestJSON returns the digest of body's canonical form, if it is one valid JSON
// value that has such a form.
func digestJSON(body []byte) (sum digest, ok bool) {
	c := canonicalisers.Get().(*canonicaliser)
	size := len(body) + 1 + spare
	c.out, c.open, c.members = slices.Grow(c.out[:0], size)[:size], c.open[:0], c.members[:0]
	n, ok := c.rewrite(body)
	if ok {
		sum = sha256.Sum256(c.out[:n])
	}
	if len(body) <= maxPooledBytes {
		canonicalisers.Put(c)
	}
	return sum, ok
}

// rewrite leaves the canonical form of in at c.out[:o]. Each turn of its loop reads
// one name or value, or opens a container.
func (c *canonicaliser) rewrite(in []byte) (o int, ok bool) {
	var (
		out    = c.out
		i      int
		next   byte // in[i]
		closer byte // of the innermost container
		isName bool
	)
	for {
		switch i, next = skipSpace(in, i); {
		case next == '"':
			start := o
			out[o] = '"'
			if n := copyPlain(out, in, o+1, i+1); i+1+n < len(in) && in[i+1+n] == '"' {
				i, o = i+n+2, o+n+2
			} else {
				written, read := unquote(out[o+1:], in[i:])
				if read == 0 {
					return 0, false
				}
				if isName && !isASCII(out[o+1:][:written]) {
					c.open[len(c.open)-1].hasNonASCII = true
				}
				i, o = i+read, o+written+2
			}
			out[o-1] = endOfString
			if isName {
				if i, next = skipSpace(in, i); next != ':' {
					return 0, false
				}
				c.addMember(start, len(in)-i)
				i, isName = i+1, false
				continue
			}
		case isName:
			return 0, false
		case next == '{' || next == '[':
			if len(c.open) == maxJSONDepth {
				return 0, false
			}
			closer = next + ('}' - '{') // and likewise for brackets
			c.open = append(c.open, container{closer: closer, start: o, firstMember: len(c.members)})
			out[o] = next
			o++
			if i, next = skipSpace(in, i+1); next != closer {
				isName = closer == '}'
				continue
			}
		default:
			n := scalarLength(in[i:])
			if n == 0 {
				return 0, false
			}
			copy(out[o:], in[i:i+n])
			out[o+n] = ','
			i, o = i+n, o+n+1
		}

		for i, next = skipSpace(in, i); next == closer && closer != 0; i, next = skipSpace(in, i+1) {
			if o, closer, ok = c.close(o); !ok {
				return 0, false
			}
		}
		if next != ',' || closer == 0 {
			return o, closer == 0 && i == len(in)
		}
		i, isName = i+1, closer == '}'
	}
}

// addMember notes the name at out[start:].
func (c *canonicaliser) addMember(start, inputLeft int) {
	// For a huge object, grow once to the most that can follow: append's many
	// steps would add up to several times the body.
	if len(c.members) == cap(c.members) && len(c.members) >= 1024 {
		c.members = slices.Grow(c.members, inputLeft/len(`,"":0`)+1)
	}
	c.members = append(c.members, member{start: uint32(start)})
}

// close ends the innermost container at out[end]. It returns the new end, and the
// closer of the container around it, if any.
func (c *canonicaliser) close(end int) (_ int, closer byte, ok bool) {
	inner := &c.open[len(c.open)-1]
	if c.open = c.open[:len(c.open)-1]; len(c.open) > 0 {
		closer = c.open[len(c.open)-1].closer
	}
	c.out[end] = inner.closer
	members := c.members[inner.firstMember:]
	if len(members) == 0 {
		return end + 1, closer, true
	}
	c.members = c.members[:inner.firstMember]
	for i, next := len(members)-1, uint32(end); i >= 0; i-- {
		members[i].end, next = next, members[i].start
	}
	if inner.hasNonASCII && len(members) > 1 {
		c.folded = slices.Grow(c.folded[:0], len(c.out))[:len(c.out)]
		if hasCaseTwins(c.out, c.folded, members) {
			return 0, 0, false
		}
	}
	sortMembers(c.out, members, nameOffset)
	if end-inner.start-1 > maxInlineObject {
		return c.replaceWithDigest(inner.start, members), closer, true
	}
	copy(c.out[inner.start+1:], c.gather(members))
	return end + 1, closer, true
}

// gather returns members side by side. They must fit in maxInlineObject.
func (c *canonicaliser) gather(members []member) []byte {
	n := 0
	for _, m := range members {
		if size := int(m.end - m.start); size <= spare {
			block := [spare]byte(c.out[m.start:])
			*(*[spare]byte)(c.scratch[n:]) = block
			n += size
		} else {
			n += copy(c.scratch[n:], c.out[m.start:m.end])
		}
	}
	return c.scratch[:n]
}

func (c *canonicaliser) replaceWithDigest(start int, members []member) (end int) {
	c.hash.Reset()
	for _, m := range members {
		c.hash.Write(c.out[m.start:m.end])
	}
	return len(c.hash.Sum(append(c.out[:start], '#')))
}
